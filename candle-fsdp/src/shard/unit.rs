//! The boundary that a model draws round a module.

use std::sync::Arc;

use candle_core::{DType, Device, Module, ModuleT, Result, Tensor};
use candle_nn::VarBuilder;

use super::build::{ModelSpec, ROOT};
use super::runtime::{Binding, BindingSlot, Replay};
use super::tensors::{Tensors, emptied, flatten, refill};
use crate::error::refuse;
use crate::random::ForwardState;

/// A module that can be sharded: its weights then exist only during its calls.
///
/// In a model built from a plain `VarBuilder`, or if [`crate::FullyShard`] leaves it out, a call is
/// just a call.
///
/// Every rank must call the same sharded units in the same order, or [`skip`](Self::skip) them.
/// Tensors that need a gradient must go in as inputs; a body may capture any others. An error in a
/// call ends the job on every rank.
pub struct Unit<M> {
    pub(super) module: Arc<M>,
    name: String,
    /// The unit's index among the modules of the sharded model that it was built for.
    pub(super) place: Option<usize>,
    pub(super) binding: BindingSlot,
}

impl<M> Unit<M> {
    /// Builds the module, and notes which weights it asks for. The unit is named by `vb`'s prefix.
    pub fn new<'a>(
        vb: VarBuilder<'a>,
        build: impl FnOnce(VarBuilder<'a>) -> Result<M>,
    ) -> Result<Self> {
        let name = vb.prefix();
        let opened = ModelSpec::with_current(|spec| {
            let place = spec.modules.open::<M>(name.clone());
            (place, spec.modules.current().binding.clone())
        });
        let module = build(vb);
        ModelSpec::with_current(|spec| spec.modules.close());
        let (place, binding) = opened.unzip();
        Ok(Self { module: Arc::new(module?), name, place, binding: binding.unwrap_or_default() })
    }

    pub(super) fn root(module: M, binding: BindingSlot) -> Self {
        Self { module: Arc::new(module), name: ROOT.into(), place: None, binding }
    }

    /// The prefix of the unit's weights.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The module, to reach its settings and inner units. Its sharded weights have no data here.
    pub fn module(&self) -> &M {
        &self.module
    }

    /// [`module`](Self::module), to change its settings or clear its caches.
    pub fn module_mut(&mut self) -> Result<&mut M> {
        exclusive(&mut self.module, &self.name)
    }

    /// Runs `body` with the weights gathered.
    pub fn call<I: Tensors, O: Tensors>(
        &self,
        inputs: I,
        body: impl FnOnce(&M, I) -> Result<O>,
    ) -> Result<O> {
        call_through_engine(self.binding.get(), inputs, |inputs| body(&self.module, inputs), None)
    }

    /// [`call`](Self::call) for a method that takes `&mut self`.
    pub fn call_mut<I: Tensors, O: Tensors>(
        &mut self,
        inputs: I,
        body: impl FnOnce(&mut M, I) -> Result<O>,
    ) -> Result<O> {
        let module = exclusive(&mut self.module, &self.name)?;
        call_through_engine(self.binding.get(), inputs, |inputs| body(module, inputs), None)
    }

    /// [`call`](Self::call) for a unit that may be checkpointed: `body` owns what it needs, so that
    /// the backward pass can run it again. It must give the same outputs both times.
    pub fn call_replayable<I, O>(
        &self,
        inputs: I,
        body: impl Fn(&M, I) -> Result<O> + Send + Sync + 'static,
    ) -> Result<O>
    where
        M: Send + Sync + 'static,
        I: Tensors + Clone + Send + 'static,
        O: Tensors,
    {
        let (binding, body) = (self.binding.get(), Arc::new(body));
        let form = binding.filter(|binding| binding.plan().checkpointed).map(|_| inputs.clone());
        let replay = form.map(emptied).transpose()?.map(|form| -> Replay {
            let (module, body) = (self.module.clone(), body.clone());
            let state = ForwardState::current();
            Box::new(move |inputs| {
                Ok(flatten(&mut state.during(|| body(&module, refill(form, inputs)))?))
            })
        });
        call_through_engine(binding, inputs, |inputs| body(&self.module, inputs), replay)
    }

    /// A call of candle's `ModuleT`, which may be checkpointed.
    pub fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor>
    where
        M: ModuleT + Send + Sync + 'static,
    {
        self.call_replayable(x.clone(), move |module, x| module.forward_t(&x, train))
    }

    /// Stands in for a call that other ranks may be making, on a rank that has no data for it. The
    /// rank serves its shards to whatever they do inside, and adds nothing to the gradients.
    ///
    /// Returns a loss of zero. Where the skipped call is the whole model's, do with that loss what the
    /// other ranks do with theirs: `backward` or `accumulate`. Inside another unit it can be dropped.
    pub fn skip(&self) -> Result<Tensor> {
        match self.binding.get() {
            Some(binding) => binding.engine.skip(binding.unit),
            None => Tensor::zeros((), DType::F32, &Device::Cpu),
        }
    }
}

fn exclusive<'a, M>(module: &'a mut Arc<M>, name: &str) -> Result<&'a mut M> {
    match Arc::get_mut(module) {
        Some(module) => Ok(module),
        None => refuse!(
            "unit `{name}` cannot be changed while a call of it waits to be run again in backward"
        ),
    }
}

/// Runs `body` as a call of the unit that `binding` names or, with no binding, directly.
pub(super) fn call_through_engine<I: Tensors, O: Tensors>(
    binding: Option<&Binding>,
    mut inputs: I,
    body: impl FnOnce(I) -> Result<O>,
    replay: Option<Replay>,
) -> Result<O> {
    let Some(Binding { engine, unit }) = binding else {
        return body(inputs);
    };
    if engine.plan.units[*unit].experts.is_some() {
        refuse!(
            "the experts of {} are split over ranks, so it must be called with dispatch",
            engine.plan.unit_name(*unit)
        );
    }
    let (flat_inputs, mut outputs) = (flatten(&mut inputs), None);
    let inputs = emptied(inputs)?;
    let flat_body = Box::new(|flat| {
        let mut returned = body(refill(inputs, flat))?;
        let flat = flatten(&mut returned);
        outputs = Some(emptied(returned)?);
        Ok(flat)
    });
    let flat_outputs = engine.call(*unit, flat_inputs, flat_body, replay)?;
    Ok(refill(outputs.ok_or(candle_core::Error::UnwrapNone)?, flat_outputs))
}

impl<M: Module + Send + Sync + 'static> Module for Unit<M> {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.call_replayable(x.clone(), |module, x| module.forward(&x))
    }
}

/// The clone is the same unit, with the same weights, and a module of its own to change. So a `&mut self` method
/// can run on a clone wherever only `&self` is lent.
impl<M: Clone> Clone for Unit<M> {
    fn clone(&self) -> Self {
        let (module, name) = (Arc::new(M::clone(&self.module)), self.name.clone());
        Self { module, name, place: self.place, binding: self.binding.clone() }
    }
}

impl<M> std::fmt::Debug for Unit<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Unit")
            .field("name", &self.name)
            .field("sharded", &self.binding.get().is_some())
            .finish()
    }
}
