//! Selective activation checkpointing: the results of attention pass from a unit's first run to its second.
//!
//! A body is plain model code, so they travel beside it, on its thread, in the order of the calls.

use std::cell::RefCell;
use std::sync::Arc;
use std::vec::IntoIter;

use candle_core::{DType, Result, Shape, Tensor};

use super::trace::fingerprint;
use crate::error::refuse;
use crate::memory::Buffer;

/// What one call of attention gave.
#[derive(Clone)]
pub(crate) struct Kept {
    pub output: Tensor,
    pub log_sums: Arc<Buffer>,
    operands: [(Shape, DType); 3],
    /// A reused output would hide changed operands from the comparison of the unit's outputs.
    fingerprint: Option<u64>,
}

/// Both parts are in use when a checkpointed unit first runs inside another's second run.
#[derive(Default)]
struct Running {
    keeping: Option<Keeping>,
    reusing: Option<IntoIter<Kept>>,
}

struct Keeping {
    results: Vec<Kept>,
    is_checked: bool,
}

thread_local! {
    static RUNNING: RefCell<Running> = RefCell::default();
}

/// Runs a body for the first time, and returns its results of attention too.
pub(super) fn keeping<T>(is_checked: bool, body: impl FnOnce() -> T) -> (T, Vec<Kept>) {
    let own = Keeping { results: Vec::new(), is_checked };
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

/// Runs a body for the second time, with what its first run kept, if that kept anything.
pub(super) fn reusing<T>(kept: Option<Vec<Kept>>, body: impl FnOnce() -> T) -> T {
    let outer = RUNNING.replace(Running { keeping: None, reusing: kept.map(Vec::into_iter) });
    let value = body();
    RUNNING.set(outer);
    value
}

impl Kept {
    /// In a second run, the result that the same call had in the first.
    pub fn reuse(operands: [&Tensor; 3]) -> Result<Option<Self>> {
        let next = RUNNING.with_borrow_mut(|running| running.reusing.as_mut().map(Iterator::next));
        match next {
            None => Ok(None),
            Some(Some(kept)) if kept.is_of(operands)? => Ok(Some(kept)),
            Some(_) => refuse!(
                "attention got other inputs when its checkpointed unit was run again, so the gradients \
                 would be wrong; the unit must draw no random numbers but those of \
                 candle_fsdp::nn::Dropout, and nothing that it reads may change between forward and backward"
            ),
        }
    }

    /// Keeps a result, if this is a first run that wants it.
    pub fn offer(operands: [&Tensor; 3], output: &Tensor, log_sums: &Arc<Buffer>) -> Result<()> {
        RUNNING.with_borrow_mut(|running| {
            if let Some(Keeping { results, is_checked }) = &mut running.keeping {
                results.push(Self {
                    output: output.detach(),
                    log_sums: log_sums.clone(),
                    operands: operands.map(outline),
                    fingerprint: is_checked.then(|| fingerprint(operands)).transpose()?,
                });
            }
            Ok(())
        })
    }

    fn is_of(&self, operands: [&Tensor; 3]) -> Result<bool> {
        Ok(self.operands == operands.map(outline)
            && (self.fingerprint.is_none() || self.fingerprint == Some(fingerprint(operands)?)))
    }
}

fn outline(tensor: &Tensor) -> (Shape, DType) {
    (tensor.shape().clone(), tensor.dtype())
}
