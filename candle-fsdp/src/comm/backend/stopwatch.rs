//! How long a rank has waited for others.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::error::some_of;

/// Waiting ranks look at the time far more often than this, unless they are suspended.
const LONGEST_GAP: Duration = Duration::from_millis(200);
/// Ranks that have not all met by now are worth a warning, long before the timeout.
const LATE: Duration = Duration::from_secs(10);

/// A clock that leaves out the time in which this process was suspended, as by Ctrl-Z or a scheduler. The
/// other ranks were suspended too, and must not be blamed for that time.
pub(super) struct Stopwatch {
    last_look: Cell<Instant>,
    counted: Cell<Duration>,
    has_warned: Cell<bool>,
}

impl Stopwatch {
    pub fn start() -> Self {
        let (counted, has_warned) = Default::default();
        Self { last_look: Cell::new(Instant::now()), counted, has_warned }
    }

    pub fn elapsed(&self) -> Duration {
        let gap = self.last_look.replace(Instant::now()).elapsed();
        self.counted.update(|counted| counted + gap.min(LONGEST_GAP));
        self.counted.get()
    }

    /// Says once which ranks are late for the start of the job.
    pub fn warn_if_late(&self, rank: usize, missing: impl Iterator<Item = usize>) {
        if self.elapsed() > LATE && !self.has_warned.replace(true) {
            let missing = some_of(&Vec::from_iter(missing));
            crate::warn!("rank {rank} is still waiting for rank(s) [{missing}] to start");
        }
    }
}
