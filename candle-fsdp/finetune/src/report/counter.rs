//! The progress of work that is not training.

use std::time::{Duration, Instant};

use candle_fsdp::{Group, say};
use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};

/// The least time between two lines of a log.
const QUIET: Duration = Duration::from_secs(5);

/// A bar on a terminal, and a line now and then in a log. Only rank 0 says anything.
pub struct Counter {
    /// What is counted, such as `step`.
    unit: &'static str,
    bar: Option<ProgressBar>,
    last_line: Option<Instant>,
}

impl Counter {
    pub fn new(unit: &'static str, total: usize, ranks: &Group) -> Self {
        let style = ProgressStyle::with_template("{wide_bar} {msg}")
            .unwrap_or(ProgressStyle::default_bar());
        let bar = || {
            ProgressBar::new(total as u64).with_style(style).with_finish(ProgressFinish::AndClear)
        };
        Self { unit, bar: (ranks.rank() == 0).then(bar), last_line: None }
    }

    pub fn say(&self, message: &str) {
        self.bar.iter().for_each(|bar| bar.suspend(|| say(message)));
    }

    /// Counts one more as done.
    pub fn advance(&mut self) {
        let Some(bar) = &self.bar else { return };
        bar.inc(1);
        let (done, total) = (bar.position(), bar.length().unwrap_or(0));
        let message = format!("{} {done}/{total}  {:#} left", self.unit, HumanDuration(bar.eta()));
        if bar.is_hidden()
            && (done == total || self.last_line.is_none_or(|last| last.elapsed() > QUIET))
        {
            self.last_line = Some(Instant::now());
            say(&message);
        }
        bar.set_message(message);
    }
}
