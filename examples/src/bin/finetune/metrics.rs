//! The file of one JSON line a step.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use candle_fsdp::train::{Outcome, Step};
use serde_json::{Value, json};

/// What a step took on this rank.
#[derive(Clone, Copy)]
pub struct Cost {
    pub time: Duration,
    pub sent_bytes: u64,
}

pub struct Metrics {
    file: File,
    path: PathBuf,
}

impl Metrics {
    pub fn open(path: &Path) -> Result<Self> {
        let file = std::fs::create_dir_all(path.parent().unwrap_or(path))
            .and_then(|()| File::options().create(true).append(true).open(path));
        Ok(Self { file: file.with_context(|| cannot_write(path))?, path: path.into() })
    }

    /// Keeps the lines before the first that is past `step`, or that a killed run left unfinished.
    pub fn drop_lines_past(&self, step: u64) -> Result<()> {
        let truncate = || {
            // A pipe or a terminal cannot take anything back.
            if !self.file.metadata()?.is_file() {
                return Ok(());
            }
            let (mut lines, mut line, mut kept) =
                (BufReader::new(File::open(&self.path)?), Vec::new(), 0);
            while lines.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
                let number = serde_json::from_slice::<Value>(&line)
                    .ok()
                    .and_then(|line| line["step"].as_u64());
                if number.is_some_and(|number| number > step) {
                    break;
                }
                kept += line.len() as u64;
                line.clear();
            }
            self.file.set_len(kept)
        };
        truncate().with_context(|| cannot_write(&self.path))
    }

    /// A number that is not finite becomes `null`.
    pub fn append(&mut self, step: &Step, cost: Cost) -> Result<()> {
        let mut line = json!({
            "step": step.number,
            "loss": step.loss,
            "grad_norm": step.grad_norm,
            "seconds": cost.time.as_secs_f64(),
            "sent_bytes": cost.sent_bytes,
            "samples": step.samples,
            "lr": step.lr,
        });
        if let Some(scale) = step.loss_scale {
            line["loss_scale"] = scale.into();
        }
        if step.outcome != Outcome::Applied {
            line["skipped"] = true.into();
        }
        // One write, so that a reader never sees half a line.
        self.file
            .write_all(format!("{line}\n").as_bytes())
            .with_context(|| cannot_write(&self.path))
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write metrics to {}", path.display())
}
