//! The one thread that may be in a model's pass.

use std::sync::atomic::Ordering;
use std::thread::ThreadId;

use candle_core::Result;

use super::engine::Engine;
use crate::error::refuse;

/// While it lives, the engine refuses other threads: it would take their calls as nested in this one's.
pub(super) struct Caller<'a> {
    engine: &'a Engine,
    outer: Option<ThreadId>,
}

impl Engine {
    /// A call that is refused here has done nothing, so the job goes on.
    pub fn enter(&self) -> Result<Caller<'_>> {
        let (mut caller, own) = (self.caller.lock(), std::thread::current().id());
        if caller.is_some_and(|other| other != own) {
            refuse!(
                "`{}` is called from one thread while another is in its forward or backward pass",
                self.name
            );
        }
        if self.panicked.load(Ordering::Relaxed) {
            refuse!("an earlier pass of `{}` panicked part of the way", self.name);
        }
        Ok(Caller { engine: self, outer: caller.replace(own) })
    }
}

impl Drop for Caller<'_> {
    fn drop(&mut self) {
        *self.engine.caller.lock() = self.outer;
        // A pass that a caught panic broke off would otherwise seem to be still running.
        if std::thread::panicking() && self.outer.is_none() {
            self.engine.panicked.store(true, Ordering::Relaxed);
        }
    }
}
