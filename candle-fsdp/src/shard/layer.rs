//! What `nn`'s linear and embedding layers get from being built as part of a sharded model: each can be
//! a unit of its own, can have rows that train, and a linear one can take an adapter.

use std::sync::{Arc, OnceLock};

use candle_core::{Result, Tensor};

use super::build::{Adapter, LinearLayer, ModelSpec, TokenRows};
use super::config::Lora;
use super::runtime::BindingSlot;
use super::unit::call_through_engine;

/// A layer's link to the sharded model that it is part of, if there is one.
#[derive(Clone, Default)]
pub(crate) struct Layer {
    binding: Option<BindingSlot>,
    /// Filled once the constructor has ended, since only then is it known which units are blocks.
    adapter: Arc<OnceLock<Adapter>>,
    token_rows: Arc<OnceLock<TokenRows>>,
}

impl Layer {
    pub fn embedding(table: &Tensor) -> Self {
        let join = |spec: &mut ModelSpec| {
            let table = spec.weight_of(table)?;
            spec.params[table].is_embedding = true;
            spec.trains_so_far |= spec.config.lora.as_ref().is_some_and(Lora::trains_tokens);
            let (name, token_rows) =
                (spec.layer_name(table), spec.token_rows.entry(table).or_default().clone());
            let binding =
                Some(spec.modules.add_layer(name, "Embedding", vec![table]).binding.clone());
            Some(Self { binding, token_rows, ..Self::default() })
        };
        ModelSpec::with_current(join).flatten().unwrap_or_default()
    }

    pub fn linear(view: &Tensor, bias: Option<&Tensor>) -> Self {
        let join = |spec: &mut ModelSpec| {
            let (weight, adapter) = (spec.weight_of(view)?, Arc::new(OnceLock::new()));
            let (name, mut weights) = (spec.layer_name(weight), vec![weight]);
            weights.extend(bias.and_then(|bias| spec.weight_of(bias)));
            spec.trains_so_far |= spec.may_be_target(&name);
            let token_rows = spec.token_rows.entry(weight).or_default().clone();
            let module = spec.modules.add_layer(name, "Linear", weights);
            module.linear =
                Some(LinearLayer { view: view.clone(), weight, adapter: adapter.clone() });
            Some(Self { binding: Some(module.binding.clone()), adapter, token_rows })
        };
        ModelSpec::with_current(join).flatten().unwrap_or_default()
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

    pub fn token_rows(&self) -> Option<&TokenRows> {
        self.token_rows.get()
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
