//! The way from a tensor back to whatever made it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, OnceLock};

use candle_core::{Result, Shape, Tensor, TensorId};
use parking_lot::Mutex;

use super::RecomputeFn;
use super::ops::{grad_hook, hang};
use crate::memory::{Accumulator, Buffer, Place, float_of};

/// The way for a gradient to reach a tensor. A node that depends on `token` runs its backward before the
/// tensor's maker does, and so in time to add to `sum`.
#[derive(Clone)]
pub(crate) struct Edge {
    pub token: Tensor,
    pub sum: Arc<Accumulator>,
}

/// The edges of the live tensors that we made. candle does not tell a tensor's op.
static EDGES: LazyLock<Mutex<HashMap<TensorId, Entry>>> = LazyLock::new(Mutex::default);

struct Entry {
    edge: Edge,
    /// While this is off, the edge is not followed.
    switch: Option<Switch>,
    recompute_fn: Option<RecomputeFn>,
}

/// While a switch is off, the tensors that were registered with it need no gradient.
#[derive(Clone, Default)]
pub(crate) struct Switch(Arc<AtomicBool>);

impl Switch {
    pub fn set(&self, on: bool) {
        self.0.store(on, Ordering::Relaxed);
    }

    pub fn is_on(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// Keeps a tensor's edge findable.
pub(crate) struct Registration(TensorId);

impl Drop for Registration {
    fn drop(&mut self) {
        // Dropped after the lock is released, since it may own other registrations.
        let edge = EDGES.lock().remove(&self.0);
        drop(edge);
    }
}

pub(crate) fn is_tracked(tensor: &Tensor) -> bool {
    tensor.track_op() && tensor.dtype().is_float()
}

impl Edge {
    /// `None` if `tensor` needs no gradient.
    pub fn to(tensor: &Tensor) -> Result<Option<Self>> {
        if !is_tracked(tensor) {
            return Ok(None);
        }
        if let Some(Entry { edge, switch, .. }) = EDGES.lock().get(&tensor.id()) {
            return Ok(switch.as_ref().is_none_or(Switch::is_on).then(|| edge.clone()));
        }
        let sum = Arc::new(Accumulator::new(
            &Place::of(tensor.device())?,
            float_of(tensor.dtype())?,
            tensor.elem_count(),
        ));
        let source = sum.clone();
        Ok(Some(Self { token: grad_hook(tensor, move || source.take())?, sum }))
    }

    pub fn register(self, tensor: &Tensor, switch: Option<&Switch>) -> Registration {
        EDGES
            .lock()
            .insert(tensor.id(), Entry { edge: self, switch: switch.cloned(), recompute_fn: None });
        Registration(tensor.id())
    }

    /// This has no effect on a tensor that needs no gradient, since nothing would keep the function's inputs.
    pub fn set_recompute_fn(tensor: &Tensor, recompute_fn: RecomputeFn) {
        // If the function is not wanted it is dropped after the lock is released, like an entry.
        let mut recompute_fn = Some(recompute_fn);
        if let Some(entry) = EDGES.lock().get_mut(&tensor.id()) {
            entry.recompute_fn = recompute_fn.take();
        }
    }

    pub fn recompute_fn_of(tensor: &Tensor) -> Option<RecomputeFn> {
        EDGES.lock().get(&tensor.id())?.recompute_fn.clone()
    }

    /// A tensor of `values` that depends on `token`, and the sum that its gradient will be in.
    pub fn hang(
        token: &Tensor,
        values: Buffer,
        shape: Shape,
    ) -> Result<(Tensor, Arc<Accumulator>)> {
        let sum = Arc::new(Accumulator::new(values.place(), values.float(), shape.elem_count()));
        let registration = Arc::new(OnceLock::new());
        // The op lives exactly as long as the tensor, so it is what owns the registration.
        let owned = (sum.clone(), registration.clone());
        let tensor = hang(token, values, shape, move |_, gradient| {
            let (sum, _registration) = &owned;
            sum.add(Buffer::take_from(gradient)?)?;
            Ok(None)
        })?;
        registration.get_or_init(|| {
            Self { token: token.clone(), sum: sum.clone() }.register(&tensor, None)
        });
        Ok((tensor, sum))
    }
}
