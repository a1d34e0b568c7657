//! Keeping what checkpointed calls have saved in host memory, until their backward pass.
//!
//! A call's tensors leave the GPU while the next call runs, and come back while the backward of that one runs.

use std::sync::{Arc, Weak};

use candle_core::{Result, Tensor, TensorId};
use parking_lot::Mutex;

use crate::comm::{Group, Offloaded, PinnedPool};
use crate::memory::{Place, float_of, placeholder};

type Away = Mutex<Vec<(usize, Offloaded)>>;

#[derive(Default)]
pub(crate) struct Offloader {
    pool: PinnedPool,
    /// What the last call has offloaded.
    last: Weak<Away>,
    /// The inputs of the last call. One that the next has too, such as a rotary table, is held by the caller anyway.
    last_inputs: Vec<TensorId>,
}

/// The tensors of one call that have been offloaded.
pub(crate) struct Stash {
    /// Each has its position among the call's tensors.
    away: Arc<Away>,
    /// Those of the call before, whose backward comes next.
    earlier: Weak<Away>,
}

impl Offloader {
    /// Offloads those of `tensors` that are worth it, and leaves empty ones in their place. The first of them
    /// are the call's inputs, which had the `ids`.
    pub fn stash<'a>(
        &mut self,
        group: &Group,
        ids: Vec<TensorId>,
        tensors: impl Iterator<Item = &'a mut Tensor>,
    ) -> Result<Stash> {
        if let Some(last) = self.last.upgrade() {
            last.lock().iter_mut().try_for_each(|(_, offloaded)| offloaded.release())?;
        }
        let mut away = Vec::new();
        for (at, tensor) in tensors.enumerate() {
            let is_shared = ids.get(at).is_some_and(|id| self.last_inputs.contains(id));
            let is_on_gpu = Place::holding(tensor)?.gpu().is_some();
            if is_on_gpu && !is_shared && float_of(tensor.dtype()).is_ok() {
                away.push((at, Offloaded::new(group, tensor, &mut self.pool)?));
                *tensor = placeholder()?;
            }
        }
        let away = Arc::new(Mutex::new(away));
        self.last_inputs = ids;
        Ok(Stash { earlier: std::mem::replace(&mut self.last, Arc::downgrade(&away)), away })
    }
}

impl Stash {
    /// Puts the tensors back among `tensors`. With `prefetch`, it also sends for those of the next backward.
    pub fn restore<'a>(
        self,
        tensors: impl Iterator<Item = &'a mut Tensor>,
        prefetch: bool,
    ) -> Result<()> {
        let (mut tensors, mut away) = (Vec::from_iter(tensors), self.away.lock());
        away.iter_mut().try_for_each(|(_, offloaded)| offloaded.prefetch())?;
        if let Some(earlier) = self.earlier.upgrade().filter(|_| prefetch) {
            earlier.lock().iter_mut().try_for_each(|(_, offloaded)| offloaded.prefetch())?;
        }
        for (at, offloaded) in away.drain(..) {
            *tensors[at] = offloaded.take()?;
        }
        Ok(())
    }
}
