//! What a rank's two threads have been doing, for a [`Timeline`](crate::Timeline).

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use parking_lot::Mutex;

/// The most events that wait to be written: some tens of megabytes.
const CAPACITY: usize = 1 << 17;

#[derive(Default)]
pub(crate) struct Recorder {
    on: AtomicBool,
    log: Mutex<Log>,
}

#[derive(Default)]
pub(crate) struct Log {
    pub events: Vec<Event>,
    /// How many events were dropped for lack of room.
    pub dropped: usize,
}

pub(crate) struct Event {
    pub name: String,
    pub start: Instant,
    pub end: Instant,
    /// The bytes that a collective sent, or `None` for a span of computation.
    pub sent_bytes: Option<usize>,
}

impl Recorder {
    /// Turns recording on or off, and returns whether it was on.
    pub fn switch(&self, on: bool) -> bool {
        self.on.swap(on, Ordering::Relaxed)
    }

    /// A handle to this recorder, if it is on.
    pub fn if_on(self: &Arc<Self>) -> Option<Arc<Self>> {
        self.on.load(Ordering::Relaxed).then(|| self.clone())
    }

    pub fn take(&self) -> Log {
        std::mem::take(&mut self.log.lock())
    }

    /// Records an event that ends now.
    pub fn add(&self, name: String, start: Instant, sent_bytes: Option<usize>) {
        let (end, log) = (Instant::now(), &mut *self.log.lock());
        match log.events.len() < CAPACITY {
            true => log.events.push(Event { name, start, end, sent_bytes }),
            false => log.dropped += 1,
        }
    }
}

/// A stretch of a rank's own work on its [`Timeline`](crate::Timeline). It ends when it is dropped.
#[must_use = "the span ends when it is dropped"]
pub struct Span(Option<(Arc<Recorder>, String, Instant)>);

impl Span {
    /// Starts a span. `name` is called only if `recorder` is on.
    pub(crate) fn start(recorder: &Arc<Recorder>, name: impl FnOnce() -> String) -> Self {
        Self(recorder.if_on().map(|recorder| (recorder, name(), Instant::now())))
    }
}

impl Drop for Span {
    fn drop(&mut self) {
        if let Some((recorder, name, start)) = self.0.take() {
            recorder.add(name, start, None);
        }
    }
}

impl std::fmt::Debug for Span {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Span").field(&self.0.as_ref().map(|(_, name, _)| name)).finish()
    }
}
