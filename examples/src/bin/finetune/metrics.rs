//! The file of one JSON line a step.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use candle_fsdp::train::{Outcome, Step};
use serde_json::json;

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

    /// A number that is not finite becomes `null`.
    pub fn append(&mut self, step: &Step, took: Duration) -> Result<()> {
        let mut line = json!({
            "step": step.number,
            "loss": step.loss,
            "grad_norm": step.grad_norm,
            "seconds": took.as_secs_f64(),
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
