//! The file of one JSON line a step.

use std::fs::File;
use std::io::Write;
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
    /// The tokens of all ranks' samples, without padding. It is 0 if samples have no tokens.
    pub tokens: usize,
}

impl Cost {
    pub fn tokens_per_second(&self) -> Option<f64> {
        (self.tokens > 0).then(|| self.tokens as f64 / self.time.as_secs_f64())
    }
}

pub struct Metrics {
    file: File,
    path: PathBuf,
    /// The folder of checkpoints, which tells this run's lines from those of others.
    run: Option<String>,
}

impl Metrics {
    pub fn open(path: &Path, checkpoints: Option<&Path>) -> Result<Self> {
        let file = std::fs::create_dir_all(path.parent().unwrap_or(path))
            .and_then(|()| File::options().create(true).append(true).open(path));
        let run = checkpoints.map(|folder| folder.components().as_path().to_string_lossy().into());
        Ok(Self { file: file.with_context(|| cannot_write(path))?, path: path.into(), run })
    }

    /// Drops from the end a line that a kill left unfinished, and this run's lines past `step`.
    pub fn drop_lines_past(&self, step: u64) -> Result<()> {
        let truncate = || {
            // A pipe or a terminal cannot take anything back.
            if !self.file.metadata()?.is_file() {
                return Ok(());
            }
            let text = std::fs::read(&self.path)?;
            let mut lines = text.split_inclusive(|byte| *byte == b'\n').rev().peekable();
            lines.next_if(|line| !line.ends_with(b"\n"));
            // Steps that do not count down are those of an earlier run in the same folder.
            let mut later = u64::MAX;
            let is_past = |line: &&[u8]| {
                let Some(number) = self.own_step(line) else { return false };
                step < number && number < std::mem::replace(&mut later, number)
            };
            self.file.set_len(lines.skip_while(is_past).map(|line| line.len() as u64).sum())
        };
        truncate().with_context(|| cannot_write(&self.path))
    }

    fn own_step(&self, line: &[u8]) -> Option<u64> {
        let line: Value = serde_json::from_slice(line).ok()?;
        line["step"].as_u64().filter(|_| self.is_own(line["run"].as_str()))
    }

    /// Whether a line's `run` is this run's checkpoint folder, in any spelling. A relative path that leads nowhere
    /// from the working directory is tried from the folder of the metrics file.
    fn is_own(&self, run: Option<&str>) -> bool {
        let Some((own, other)) = self.run.as_deref().zip(run) else {
            return self.run.as_deref() == run;
        };
        let real = || {
            Path::new(other)
                .canonicalize()
                .or_else(|_| self.path.with_file_name(other).canonicalize())
        };
        own == other
            || real().is_ok_and(|other| Path::new(own).canonicalize().is_ok_and(|own| own == other))
    }

    /// A number that is not finite becomes `null`.
    pub fn append(&mut self, step: &Step, cost: Cost, validation_loss: Option<f64>) -> Result<()> {
        let mut line = json!({
            "step": step.number,
            "loss": step.loss,
            "grad_norm": step.grad_norm,
            "seconds": cost.time.as_secs_f64(),
            "sent_bytes": cost.sent_bytes,
            "samples": step.samples,
            "lr": step.lr,
        });
        if cost.tokens > 0 {
            line["tokens"] = cost.tokens.into();
        }
        if let Some(loss) = validation_loss {
            line["validation_loss"] = loss.into();
        }
        if let Some(scale) = step.loss_scale {
            line["loss_scale"] = scale.into();
        }
        if step.outcome != Outcome::Applied {
            line["skipped"] = true.into();
        }
        if let Some(run) = &self.run {
            line["run"] = run.as_str().into();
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
