//! What `nn`'s linear and embedding layers get from being built as part of a sharded model: each can be
//! a unit of its own, and a linear one can take an adapter.

use std::sync::OnceLock;

use candle_core::{Result, Tensor};
use candle_nn::Init;

use super::Blueprint;
use super::param::Draft;
use super::unit::{Slot, through};
use crate::memory::Float;

#[derive(Clone, Default)]
pub(crate) struct Layer(Option<Slot>);

/// The low-rank update of a linear layer: `scale · up · down`.
#[derive(Clone, Debug)]
pub(crate) struct Adapter {
    pub down: Tensor,
    pub up: Tensor,
    /// One f32 element, on the weights' device.
    pub scale: Tensor,
}

impl Layer {
    pub fn embedding(table: &Tensor) -> Self {
        let join = |blueprint: &mut Blueprint| {
            let table = blueprint.weight_of(table)?;
            blueprint.drafts[table].is_embedding = true;
            Some(blueprint.add_layer("Embedding", vec![table]))
        };
        Blueprint::with_current(join).flatten().unwrap_or_default()
    }

    pub fn linear(weight: &Tensor, bias: Option<&Tensor>) -> (Self, Option<Adapter>) {
        let join = |blueprint: &mut Blueprint| {
            let mut weights = vec![blueprint.weight_of(weight)?];
            weights.extend(bias.and_then(|bias| blueprint.weight_of(bias)));
            let adapter = blueprint.adapt(weight, &mut weights).unwrap_or_else(|error| {
                blueprint.error.get_or_insert(error);
                None
            });
            Some((blueprint.add_layer("Linear", weights), adapter))
        };
        Blueprint::with_current(join).flatten().unwrap_or_default()
    }

    pub fn call(&self, x: &Tensor, body: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        through(self.0.as_deref().and_then(OnceLock::get), x.clone(), |x| body(&x), None)
    }
}

impl std::fmt::Debug for Layer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Layer")
            .field("sharded", &self.0.as_deref().and_then(OnceLock::get).is_some())
            .finish()
    }
}

impl Blueprint {
    fn layer_name(&self, weight: usize) -> String {
        let name = &self.drafts[weight].name;
        name.strip_suffix(".weight").unwrap_or(name).into()
    }

    fn add_layer(&mut self, type_name: &'static str, weights: Vec<usize>) -> Layer {
        let name = self.layer_name(weights[0]);
        Layer(Some(self.modules.add_layer(name, type_name, weights).binding.clone()))
    }

    /// Makes the adapter of a linear layer, if it is to have one, and adds it to the layer's `weights`.
    fn adapt(&mut self, weight: &Tensor, weights: &mut Vec<usize>) -> Result<Option<Adapter>> {
        let (base, name) = (&self.drafts[weights[0]], self.layer_name(weights[0]));
        // An adapter is saved and merged as a change to one whole matrix, which no other kind of layer reads.
        let fits = !base.is_embedding
            && base.expert_dim.is_none()
            && weight.layout() == base.whole.layout()
            && base.name.ends_with(".weight");
        let (Some(lora), Ok((outputs, inputs)), true) = (&self.config.lora, weight.dims2(), fits)
        else {
            return Ok(None);
        };
        let is_target = lora
            .targets
            .as_ref()
            .map_or_else(|| self.modules.is_in_a_block(), |targets| targets.matches(&name));
        self.linears.push((name.clone(), is_target));
        if !is_target {
            return Ok(None);
        }
        let (rank, scale, bound) = (lora.rank, lora.scale() as f32, (inputs as f64).powf(-0.5));
        self.drafts[weights[0]].is_adapted = true;
        let mut matrix = |letter, shape: (usize, usize), init| {
            let name = format!("{name}.lora_{letter}.weight");
            let at = match self.weight_named(&name) {
                Some(at) => at,
                None => {
                    let trainable = !self.config.frozen.matches(&name);
                    let draft = Draft::new(
                        &name,
                        &shape.into(),
                        Float::F32,
                        init,
                        trainable,
                        self.mesh.all().place(),
                    )?;
                    self.add_draft(Draft { is_new: true, ..draft })
                }
            };
            weights.push(at);
            Result::Ok(self.drafts[at].whole.clone())
        };
        Ok(Some(Adapter {
            down: matrix('A', (rank, inputs), Init::Uniform { lo: -bound, up: bound })?,
            up: matrix('B', (outputs, rank), Init::Const(0.))?,
            scale: Tensor::new(&[scale], weight.device())?,
        }))
    }
}
