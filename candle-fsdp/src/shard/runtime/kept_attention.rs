//! Selective activation checkpointing: the results of attention pass from a unit's first run to its second.
//!
//! A body is plain model code, so the results travel beside it, on its thread, in the order of the calls.

use std::cell::RefCell;
use std::sync::Arc;
use std::vec::IntoIter;

use candle_core::{Result, Tensor};

use super::fingerprint::{Comparison, Fingerprint};
use crate::error::refuse;
use crate::memory::Buffer;

pub(crate) const OTHER_INPUTS: &str =
    "attention got other inputs in the second run than in the first";
pub(crate) const CURE: &str = "so the gradients would be wrong; the unit must draw no random numbers but \
    those of candle_fsdp::nn::Dropout, and nothing that it reads may change between forward and backward";

/// What one call of attention gave.
#[derive(Clone)]
pub(crate) struct Kept {
    pub output: Tensor,
    pub log_sums: Arc<Buffer>,
    /// The fingerprint of q, k, v and any bias. A reused output would hide a change in them from the comparison of the unit's outputs.
    pub operands: Fingerprint,
}

/// The runs that a thread is in. It both keeps and reuses when a checkpointed unit first runs inside another's second run.
#[derive(Default)]
struct Running {
    keeping: Option<Keeping>,
    reusing: Option<IntoIter<Kept>>,
    comparisons: Vec<Comparison>,
}

struct Keeping {
    results: Vec<Kept>,
    is_checked: bool,
}

thread_local! {
    static RUNNING: RefCell<Running> = RefCell::default();
}

/// Forgets what the thread was running if a body panics, since the thread may go on to other work.
struct ClearOnPanic;

impl Drop for ClearOnPanic {
    fn drop(&mut self) {
        if std::thread::panicking() {
            RUNNING.take();
        }
    }
}

/// Runs a body for the first time, and returns its results of attention too.
pub(crate) fn keeping<T>(is_checked: bool, body: impl FnOnce() -> T) -> (T, Vec<Kept>) {
    let (own, _clear) = (Keeping { results: Vec::new(), is_checked }, ClearOnPanic);
    let outer = RUNNING.with_borrow_mut(|running| running.keeping.replace(own));
    let value = body();
    RUNNING.with_borrow_mut(|running| {
        let own = std::mem::replace(&mut running.keeping, outer);
        let results = own.map_or(Vec::new(), |own| own.results);
        // The outer body will make these calls again as well.
        if let Some(outer) = &mut running.keeping {
            outer.results.extend_from_slice(&results);
        }
        (value, results)
    })
}

/// Runs a body for the second time, with what its first run kept, if that kept anything. Also returns the
/// comparisons of attention's operands.
pub(crate) fn reusing<T>(
    kept: Option<Vec<Kept>>,
    body: impl FnOnce() -> T,
) -> (T, Vec<Comparison>) {
    let own = Running { reusing: kept.map(Vec::into_iter), ..Running::default() };
    let (outer, _clear) = (RUNNING.replace(own), ClearOnPanic);
    let value = body();
    (value, RUNNING.replace(outer).comparisons)
}

impl Kept {
    /// In a second run, the result that the same call had in the first.
    pub fn reuse(operands: &[Tensor]) -> Result<Option<Self>> {
        RUNNING.with_borrow_mut(|running| {
            let Some(kept) = running.reusing.as_mut().map(Iterator::next) else { return Ok(None) };
            let comparisons = kept.as_ref().map(|kept| kept.operands.against(operands));
            let Some(comparisons) = comparisons.transpose()?.flatten() else {
                refuse!("{OTHER_INPUTS}, {CURE}");
            };
            running.comparisons.extend(comparisons);
            Ok(kept)
        })
    }

    /// Keeps a result, if this is a first run that wants it. One that was reused has its fingerprint already.
    pub fn offer(
        operands: &[Tensor],
        known: Option<Fingerprint>,
        output: &Tensor,
        log_sums: &Arc<Buffer>,
    ) -> Result<()> {
        RUNNING.with_borrow_mut(|running| {
            if let Some(Keeping { results, is_checked }) = &mut running.keeping {
                let operands = known.map_or_else(|| Fingerprint::of(operands, *is_checked), Ok)?;
                results.push(Self {
                    output: output.detach(),
                    log_sums: log_sums.clone(),
                    operands,
                });
            }
            Ok(())
        })
    }
}
