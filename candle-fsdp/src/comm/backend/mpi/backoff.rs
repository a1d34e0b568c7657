//! Waiting for MPI. MPI's own waits spin, on a core that the rank needs for computing, but MPI moves data
//! only while it is being called. So a rank polls, and sleeps longer the longer nothing has happened.

use std::time::Duration;

use crate::comm::backend::stopwatch::Stopwatch;

const SHORTEST_SLEEP: Duration = Duration::from_micros(20);
const LONGEST_SLEEP: Duration = Duration::from_millis(2);
/// Sleeping adds at most one part in this many to a wait.
const PARTS: u32 = 32;
/// How many polls come between two sleeps. One poll may move only one fragment of a message.
const POLLS_A_SLEEP: u32 = 4;

pub(super) struct Backoff {
    since: Stopwatch,
    polls: u32,
}

impl Backoff {
    pub fn new() -> Self {
        Self { since: Stopwatch::start(), polls: 0 }
    }

    pub fn waited(&self) -> Duration {
        self.since.elapsed()
    }

    /// Call this between polls.
    pub fn pause(&mut self) {
        self.polls = (self.polls + 1) % POLLS_A_SLEEP;
        if self.polls == 0 {
            std::thread::sleep((self.waited() / PARTS).clamp(SHORTEST_SLEEP, LONGEST_SLEEP));
        }
    }
}
