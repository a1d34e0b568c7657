//! Pairs of a text and its target, as padded batches.

use std::path::Path;

use anyhow::{Context, Result};
use candle_core::{Device, Tensor};
use candle_fsdp::data::{Dataset, Draw};
use candle_fsdp::nn::loss::IGNORED;
use serde::Deserialize;

/// A line of the data. Its target is a text, or the name or the number of a class.
#[derive(Deserialize)]
pub struct Line {
    pub text: String,
    #[serde(alias = "label")]
    target: serde_json::Value,
}

impl Line {
    pub fn read_all(path: &Path) -> Result<Vec<Self>> {
        let read = || {
            let text = std::fs::read_to_string(path)?;
            let lines = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}'));
            anyhow::Ok(lines.into_iter().collect::<Result<_, _>>()?)
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn target(&self) -> String {
        self.target.as_str().map_or_else(|| self.target.to_string(), str::to_owned)
    }
}

/// Rows of ids, padded with zeros after their `lengths`. They stay on the CPU, whatever the model is on.
pub struct Padded {
    pub ids: Tensor,
    pub lengths: Vec<usize>,
}

impl Padded {
    fn of(rows: Vec<&Vec<u32>>) -> candle_core::Result<Self> {
        let lengths = Vec::from_iter(rows.iter().map(|row| row.len()));
        let longest = lengths.iter().copied().max().unwrap_or(0);
        let padded = |row: &&Vec<u32>| {
            Vec::from_iter((0..longest).map(|at| row.get(at).map_or(0, |id| i64::from(*id))))
        };
        Ok(Self {
            ids: Tensor::new(Vec::from_iter(rows.iter().map(padded)), &Device::Cpu)?,
            lengths,
        })
    }

    /// The ids, with the padding marked for the loss to ignore.
    pub fn labels(&self) -> candle_core::Result<Tensor> {
        let mut rows = self.ids.to_vec2::<i64>()?;
        rows.iter_mut().zip(&self.lengths).for_each(|(row, len)| row[*len..].fill(IGNORED));
        Tensor::new(rows, &Device::Cpu)
    }
}

/// The ids of each text and of its target. A class is a target of one id.
pub struct Pairs(pub Vec<[Vec<u32>; 2]>);

impl Dataset for Pairs {
    type MicroBatch = [Padded; 2];

    fn samples(&self) -> usize {
        self.0.len()
    }

    fn terms(&self, sample: usize) -> usize {
        self.0[sample][1].len()
    }

    fn load(&self, draws: &[Draw]) -> candle_core::Result<[Padded; 2]> {
        let side =
            |side: usize| Padded::of(draws.iter().map(|draw| &self.0[draw.sample][side]).collect());
        Ok([side(0)?, side(1)?])
    }
}
