//! Progress on the terminal and in the metrics, TensorBoard and timeline files. Only rank 0 says anything.

mod counter;
mod metrics;
mod tensorboard;
mod warnings;

use std::time::Duration;

use anyhow::{Context, Result};
use candle_fsdp::train::{Outcome, Step};
use candle_fsdp::{Group, Sharded, Timeline, say, warn};
use indicatif::{
    HumanBytes, HumanCount, HumanDuration, ProgressBar, ProgressFinish, ProgressStyle,
};

pub use self::counter::Counter;
pub use self::metrics::Cost;
use self::metrics::Metrics;
use self::tensorboard::Events;
pub use self::warnings::show_warnings;
use crate::args::{Args, ProgressArgs};
use crate::memory::peak_memory;

pub struct Report {
    is_rank_0: bool,
    bar: ProgressBar,
    metrics: Option<Metrics>,
    events: Option<Events>,
    /// The timeline, and how many more steps it is to record.
    timeline: Option<(Timeline, u64)>,
    steps: u64,
    /// How many steps this process has made, and in what time.
    timed: (u64, Duration),
}

impl Report {
    pub fn new(ranks: &Group, args: &Args, steps: u64) -> Result<Self> {
        let is_rank_0 = ranks.rank() == 0;
        let open = |path| Metrics::open(path, args.checkpoints.checkpoint_dir.as_deref());
        let metrics = args.output.metrics.as_deref().filter(|_| is_rank_0).map(open).transpose()?;
        let ProgressArgs { tensorboard, timeline, timeline_steps } = &args.progress;
        let events =
            tensorboard.as_deref().filter(|_| is_rank_0).map(Events::create).transpose()?;
        let timeline = timeline.as_ref().map(|path| Timeline::create(path, ranks));
        let timeline = timeline
            .transpose()
            .context("cannot write the timeline")?
            .zip(Some(timeline_steps.get()));
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}  {msg}")?;
        let bar = if is_rank_0 { ProgressBar::new(steps) } else { ProgressBar::hidden() };
        let bar = bar.with_style(style).with_finish(ProgressFinish::Abandon);
        Ok(Self { is_rank_0, bar, metrics, events, timeline, steps, timed: Default::default() })
    }

    pub fn start<M>(&self, model: &Sharded<M>, samples: usize) {
        let stats = model.stats();
        self.say(&format!(
            "{} parameters on {} rank(s), {} of weights each; {} sample(s)",
            HumanCount(stats.parameters as u64),
            model.mesh().all().size(),
            HumanBytes(stats.shard_bytes as u64),
            HumanCount(samples as u64)
        ));
        self.bar.tick();
    }

    pub fn resume(&self, step: u64) -> Result<()> {
        self.bar.set_position(step);
        self.metrics.iter().try_for_each(|metrics| metrics.drop_lines_past(step))
    }

    /// Call this just before the process's first step. Earlier processes of the run have made `steps`.
    pub fn before_steps(&mut self, steps: u64, validation_loss: Option<f64>) -> Result<()> {
        if let Some(loss) = validation_loss {
            self.say(&format!("validation loss {loss:.4} at the start"));
            write_or_drop(&mut self.events, self.is_rank_0, |events| {
                if steps == 0 { events.baseline(loss) } else { Ok(()) }
            });
        }
        Ok(self.timeline.iter_mut().try_for_each(|(timeline, _)| timeline.start())?)
    }

    pub fn say(&self, message: &str) {
        if self.is_rank_0 {
            self.bar.suspend(|| say(message));
        }
    }

    /// Whether [`picture`](Self::picture) has anywhere to write.
    pub fn takes_pictures(&self) -> bool {
        self.events.is_some()
    }

    /// Shows a PNG or a GIF of this width and height in TensorBoard.
    pub fn picture(&mut self, tag: &str, step: u64, size: [usize; 2], file: &[u8]) {
        write_or_drop(&mut self.events, true, |events| events.picture(tag, step, size, file));
    }

    pub fn finish(&mut self) {
        std::mem::replace(&mut self.bar, ProgressBar::hidden()).abandon();
    }

    pub fn step(&mut self, step: &Step, cost: Cost, validation_loss: Option<f64>) {
        write_or_drop(&mut self.timeline, self.is_rank_0, |(timeline, left)| {
            *left -= 1;
            timeline.write().context("cannot write the timeline")
        });
        self.timeline.take_if(|(_, left)| *left == 0);
        if !self.is_rank_0 {
            return;
        }
        write_or_drop(&mut self.metrics, true, |metrics| {
            metrics.append(step, cost, validation_loss)
        });
        write_or_drop(&mut self.events, true, |events| events.step(step, cost, validation_loss));
        self.timed = (self.timed.0 + 1, self.timed.1 + cost.time);
        let left =
            self.timed.1.as_secs_f64() / self.timed.0 as f64 * (self.steps - step.number) as f64;
        let speed = match cost.tokens_per_second() {
            Some(tokens) => format!("{} tokens/s", HumanCount(tokens.round() as u64)),
            None => format!("{:.2} samples/s", step.samples as f64 / cost.time.as_secs_f64()),
        };
        let message = format!(
            "loss {:.4}  grad norm {:.3}  lr {:.2e}  {speed}  {} of RAM a rank  {:#} left",
            step.loss,
            step.grad_norm,
            step.lr,
            HumanBytes(peak_memory().unwrap_or(0)),
            HumanDuration(Duration::from_secs_f64(left.min(u32::MAX.into())))
        );
        if self.bar.is_hidden() {
            say(format_args!("step {}/{}  {message}", step.number, self.steps));
        }
        if let Some(loss) = validation_loss {
            self.say(&format!("validation loss {loss:.4} after step {}", step.number));
        }
        if step.outcome != Outcome::Applied {
            let cause = match step.outcome {
                Outcome::Overflow => "its gradients overflowed f16, so the loss scale is halved",
                _ => "its loss or gradient is not finite",
            };
            self.say(&format!("step {} was skipped: {cause}", step.number));
        }
        self.bar.set_message(message);
        self.bar.inc(1);
    }
}

/// A log that cannot be written is dropped with a warning, since it is not worth ending the run for.
fn write_or_drop<T>(
    log: &mut Option<T>,
    is_rank_0: bool,
    write: impl FnOnce(&mut T) -> Result<()>,
) {
    if let Some(Err(cause)) = log.as_mut().map(write) {
        *log = None;
        if is_rank_0 {
            warn!("{cause:#}; training goes on without it");
        }
    }
}
