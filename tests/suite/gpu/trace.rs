//! Reading what the stand-ins saw a rank do.

use std::path::Path;

use serde::Deserialize;

/// A line of a trace. docs/stand-ins.md describes them.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Event {
    pub kind: String,
    pub name: String,
    pub thread: String,
    pub number: u64,
    pub stream: usize,
    pub clock: Vec<u64>,
    pub bytes: u64,
}

impl Event {
    /// Whether it cannot start until `earlier` has ended.
    pub fn follows(&self, earlier: &Self) -> bool {
        self.clock.get(earlier.stream).is_some_and(|tick| *tick >= earlier.clock[earlier.stream])
    }

    pub fn may_overlap(&self, other: &Self) -> bool {
        !self.follows(other) && !other.follows(self)
    }

    pub fn is_launch(&self) -> bool {
        ["kernel", "product", "attention", "copy", "fill"].contains(&&*self.kind)
    }
}

/// In the order in which the host queued them.
pub fn read(folder: &Path, rank: usize) -> Vec<Event> {
    let text = std::fs::read_to_string(folder.join(format!("rank-{rank}.jsonl")));
    let text = text.expect("run this test with .ci/on-stand-in");
    let mut events: Vec<Event> =
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    events.sort_by_key(|event| event.number);
    events
}
