//! Whether gradients are wanted.

use std::cell::Cell;
use std::marker::PhantomData;

thread_local! {
    static ENABLED: Cell<bool> = const { Cell::new(true) };
}

/// Turns gradients off on this thread until the guard is dropped: for evaluation.
///
/// Sharded units then return plain tensors and keep nothing for a backward pass, and so do the
/// layers of [`crate::nn`]. candle's own ops take no notice, but what they record ends with their unit.
pub fn no_grad() -> NoGrad {
    set_grad(false)
}

/// The guard that [`no_grad`] returns.
#[derive(Debug)]
#[must_use = "gradients are off only while the guard lives"]
pub struct NoGrad {
    before: bool,
    this_thread: PhantomData<*const ()>,
}

impl Drop for NoGrad {
    fn drop(&mut self) {
        ENABLED.set(self.before);
    }
}

pub(crate) fn set_grad(enabled: bool) -> NoGrad {
    NoGrad { before: ENABLED.replace(enabled), this_thread: PhantomData }
}

pub(crate) fn grad_enabled() -> bool {
    ENABLED.get()
}
