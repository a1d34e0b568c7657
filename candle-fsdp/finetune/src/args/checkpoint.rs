//! The flags that let a run outlive its processes.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use candle_fsdp::checkpoint::{Change, Checkpoints, Resumed};
use candle_fsdp::{Group, Result};

use super::values::minutes;

const DEFAULT_INTERVAL: Duration = Duration::from_secs(15 * 60);
const DEFAULT_KEPT: usize = 3;

#[derive(clap::Args, Debug)]
#[command(next_help_heading = "Checkpoints")]
pub struct CheckpointArgs {
    /// Save the training state in this folder: every 15 minutes, at the end, and on a signal or a failure
    #[arg(long, value_name = "DIR")]
    pub checkpoint_dir: Option<PathBuf>,
    /// Save it every K steps, and not by the clock
    #[arg(long, value_name = "K", requires = "checkpoint_dir")]
    checkpoint_every: Option<NonZeroU64>,
    /// Save it after this many minutes [default: 15, unless --checkpoint-every is given]
    #[arg(long, value_name = "M", requires = "checkpoint_dir", value_parser = minutes)]
    checkpoint_minutes: Option<Duration>,
    /// Remove all but the last K checkpoints and the one with the lowest validation loss [default: 3, or as in the run that is resumed]
    #[arg(long, value_name = "K", requires = "checkpoint_dir")]
    keep_checkpoints: Option<NonZeroUsize>,
    /// Write checkpoints while training goes on, from a copy in the host's memory
    #[arg(long, requires = "checkpoint_dir")]
    pub async_checkpoints: bool,
    /// Go on from the newest whole checkpoint, or start if there has never been one
    #[arg(long, requires = "checkpoint_dir")]
    resume: bool,
    /// Resume with other data, without the average, or with other flags though no step is left
    #[arg(long, requires = "checkpoint_dir")]
    accept_changes: bool,
    /// Start a job that has failed again, up to N times; implies --resume
    #[arg(long, value_name = "N", default_value_t = 0, requires = "checkpoint_dir")]
    pub max_restarts: usize,
}

impl CheckpointArgs {
    /// With --max-restarts the first try resumes too. Otherwise it would refuse an earlier run's folder, and the
    /// restart would then take that run up.
    pub fn resumes(&self) -> bool {
        self.resume || self.max_restarts > 0
    }

    pub fn is_due(&self, step: u64) -> bool {
        self.checkpoint_every.is_some_and(|every| step % every == 0)
    }

    /// The time between two checkpoints, if they are saved by the clock.
    pub fn interval(&self) -> Option<Duration> {
        let by_default = self.checkpoint_dir.is_some() && self.checkpoint_every.is_none();
        self.checkpoint_minutes.or(by_default.then_some(DEFAULT_INTERVAL))
    }

    /// Refuses a checkpoint that is past the run's `steps`, or whose settings differ in a way that would mislead.
    pub fn accept(&self, resumed: &mut Resumed, steps: u64) -> anyhow::Result<()> {
        let step = resumed.step;
        ensure!(
            step <= steps,
            "the run is to end at step {steps}, but its newest checkpoint is of step {step}; raise --steps"
        );
        // Older checkpoints lack this checksum, which is no change.
        resumed.changes.retain(|change| change.name != "data-contents" || change.was.is_some());
        let is_serious = |change: &&Change| match &*change.name {
            "data" | "data-contents" => true,
            "ema-decay" if change.is.as_ref().is_none_or(|decay| decay.is_null()) => true,
            _ => step == steps,
        };
        let serious =
            Vec::from_iter(resumed.changes.iter().filter(is_serious).map(ToString::to_string));
        let left = if step == steps { ", and no step is left to train with them" } else { "" };
        ensure!(
            serious.is_empty() || self.accept_changes,
            "the settings differ from those of the checkpoint of step {step}{left}: {}. For a new run, \
             give another --checkpoint-dir; to go on with this one, add --accept-changes",
            serious.join(", ")
        );
        Ok(())
    }

    pub fn open(&self, ranks: &Group) -> Result<Option<Checkpoints>> {
        let Some(folder) = &self.checkpoint_dir else { return Ok(None) };
        let open = if self.resumes() { Checkpoints::open } else { Checkpoints::create };
        let checkpoints = open(folder, ranks)?.asynchronous(self.async_checkpoints);
        Ok(Some(match self.keep_checkpoints {
            Some(count) => checkpoints.keep(count.get())?,
            None => checkpoints.keep_by_default(DEFAULT_KEPT)?,
        }))
    }
}
