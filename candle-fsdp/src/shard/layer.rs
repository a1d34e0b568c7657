//! What `nn`'s linear and embedding layers get from being built as part of a sharded model: each can be
//! a unit of its own, and a linear one can take an adapter.

use std::sync::{Arc, OnceLock};

use candle_core::{Result, Tensor};

use super::build::{Adapter, LinearLayer, ModelSpec};
use super::runtime::BindingSlot;
use super::unit::call_through_engine;

/// A layer's link to the sharded model that it is part of, if there is one.
#[derive(Clone, Default)]
pub(crate) struct Layer {
    binding: Option<BindingSlot>,
    /// Filled once the constructor has ended, since only then is it known which units are blocks.
    adapter: Arc<OnceLock<Adapter>>,
}

impl Layer {
    pub fn embedding(table: &Tensor) -> Self {
        let join = |spec: &mut ModelSpec| {
            let table = spec.weight_of(table)?;
            spec.params[table].is_embedding = true;
            let name = spec.layer_name(table);
            Some(spec.modules.add_layer(name, "Embedding", vec![table]).binding.clone())
        };
        Self { binding: ModelSpec::with_current(join).flatten(), ..Self::default() }
    }

    pub fn linear(view: &Tensor, bias: Option<&Tensor>) -> Self {
        let adapter = Arc::new(OnceLock::new());
        let join = |spec: &mut ModelSpec| {
            let weight = spec.weight_of(view)?;
            let (name, mut weights) = (spec.layer_name(weight), vec![weight]);
            weights.extend(bias.and_then(|bias| spec.weight_of(bias)));
            spec.trains_so_far |= spec.is_target(&name, spec.modules.is_in_a_unit());
            let module = spec.modules.add_layer(name, "Linear", weights);
            module.linear =
                Some(LinearLayer { view: view.clone(), weight, adapter: adapter.clone() });
            Some(module.binding.clone())
        };
        Self { binding: ModelSpec::with_current(join).flatten(), adapter }
    }

    /// Registers `scale` as the weight of one of our norms. Those cut no gradient, so a frozen one need not be watched.
    pub fn scale_of_norm(scale: Tensor) -> Tensor {
        let trust = |spec: &mut ModelSpec| {
            let weight = spec.weight_of(&scale)?;
            let param = &mut spec.params[weight];
            param.is_watched = false;
            (!param.trainable).then(|| scale.detach())
        };
        ModelSpec::with_current(trust).flatten().unwrap_or(scale)
    }

    pub fn adapter(&self) -> Option<&Adapter> {
        self.adapter.get()
    }

    pub fn call(&self, x: &Tensor, body: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        call_through_engine(
            self.binding.as_deref().and_then(OnceLock::get),
            x.clone(),
            |x| body(&x),
            None,
        )
    }
}

impl std::fmt::Debug for Layer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Layer")
            .field("sharded", &self.binding.as_deref().and_then(OnceLock::get).is_some())
            .field("adapter", &self.adapter())
            .finish()
    }
}
