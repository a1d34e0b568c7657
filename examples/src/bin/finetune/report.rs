//! Progress on the terminal and in the metrics file. Only rank 0 has one.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use candle_fsdp::Sharded;
use candle_fsdp_examples::peak_memory;
use indicatif::{
    HumanBytes, HumanCount, HumanDuration, ProgressBar, ProgressFinish, ProgressStyle,
};
use serde::Serialize;

#[derive(Serialize)]
pub struct Step {
    pub step: usize,
    pub loss: f64,
    /// Before clipping.
    pub grad_norm: f64,
    pub seconds: f64,
    pub samples: usize,
}

pub struct Report {
    bar: ProgressBar,
    metrics: Option<(File, PathBuf)>,
    steps: usize,
    seconds: f64,
}

impl Report {
    pub fn new(metrics: Option<&Path>, steps: usize) -> Result<Self> {
        let open = |path: &Path| {
            let file = std::fs::create_dir_all(path.parent().unwrap_or(path))
                .and_then(|()| File::options().create(true).append(true).open(path));
            anyhow::Ok((
                file.with_context(|| format!("cannot write metrics to {}", path.display()))?,
                path.to_owned(),
            ))
        };
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}  {msg}")?;
        let bar =
            ProgressBar::new(steps as u64).with_style(style).with_finish(ProgressFinish::Abandon);
        Ok(Self { bar, metrics: metrics.map(open).transpose()?, steps, seconds: 0. })
    }

    pub fn start<M>(&self, model: &Sharded<M>, samples: usize) {
        let (stats, mesh) = (model.stats(), model.mesh());
        eprintln!(
            "{} parameters, sharded over {} of {} rank(s), {} of weights each; {} sample(s)",
            HumanCount(stats.parameters as u64),
            mesh.shard_group().size(),
            mesh.all().size(),
            HumanBytes(stats.shard_bytes as u64),
            HumanCount(samples as u64)
        );
        self.bar.tick();
    }

    pub fn step(&mut self, step: Step) -> Result<()> {
        if let Some((file, path)) = &mut self.metrics {
            // One write, so that a reader never sees half a line.
            let line = serde_json::to_string(&step)? + "\n";
            file.write_all(line.as_bytes())
                .with_context(|| format!("cannot write metrics to {}", path.display()))?;
        }
        self.seconds += step.seconds;
        let left = self.seconds / step.step as f64 * (self.steps - step.step) as f64;
        let message = format!(
            "loss {:.4}  {:.2} samples/s  {} of RAM a rank  {:#} left",
            step.loss,
            step.samples as f64 / step.seconds,
            HumanBytes(peak_memory().unwrap_or(0)),
            HumanDuration(std::time::Duration::from_secs_f64(left.min(u32::MAX.into())))
        );
        if self.bar.is_hidden() {
            eprintln!("step {}/{}  {message}", step.step, self.steps);
        }
        self.bar.set_message(message);
        self.bar.inc(1);
        Ok(())
    }
}
