//! The bound on how many reductions, and so how many unsharded gradients, a GPU has in flight.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::link::SideStreamWork;
use crate::error::Result;

/// A reduction stays in flight until later ones have this many bytes between them, so that it overlaps the
/// backward pass of a unit that is not tiny.
const OVERLAPPED: usize = 4 << 20;

/// The most later reductions that one stays in flight behind, however small they are.
const MAX_LATER: usize = 8;

/// The reductions that the compute stream has not waited for, oldest first.
#[derive(Default)]
pub(crate) struct Reductions(Mutex<VecDeque<InFlight>>);

struct InFlight {
    /// This field is dropped first, so the terms are freed only behind the side stream's work.
    under_way: SideStreamWork,
    /// The memory that `_terms` holds.
    bytes: usize,
    _terms: Arc<dyn Send + Sync>,
}

impl Reductions {
    /// Makes the compute stream wait until all reductions have ended, and frees their terms.
    pub fn finish(&self) -> Result<()> {
        self.0.lock().drain(..).try_for_each(|mut oldest| oldest.under_way.make_compute_wait())
    }

    /// Keeps `terms`, which hold `bytes` of memory, until the compute stream has waited for their reduction.
    pub fn push(
        &self,
        under_way: SideStreamWork,
        terms: Arc<dyn Send + Sync>,
        bytes: usize,
    ) -> Result<()> {
        let mut all = self.0.lock();
        all.push_back(InFlight { under_way, bytes, _terms: terms });
        while all.len() > MAX_LATER + 1
            || all.iter().skip(1).map(|later| later.bytes).sum::<usize>() >= OVERLAPPED
        {
            all.pop_front().map_or(Ok(()), |mut oldest| oldest.under_way.make_compute_wait())?;
        }
        Ok(())
    }
}
