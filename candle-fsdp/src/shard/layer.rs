//! What `nn`'s linear and embedding layers get from being built as part of a sharded model: each can be
//! a unit of its own, and a linear one can take an adapter.

use std::sync::{Arc, OnceLock};

use candle_core::{Result, Tensor};
use candle_nn::Init;

use super::ModelSpec;
use super::param::ParamSpec;
use super::unit::{Slot, through};
use crate::error::refuse;
use crate::memory::Float;

#[derive(Clone, Default)]
pub(crate) struct Layer {
    binding: Option<Slot>,
    /// Filled once the constructor has ended, since only then is it known which units are blocks.
    adapter: Arc<OnceLock<Adapter>>,
}

/// A linear layer that may yet get an adapter.
pub(super) struct LinearLayer {
    /// Its weight, `[outputs, inputs]`, which may be a view.
    view: Tensor,
    weight: usize,
    adapter: Arc<OnceLock<Adapter>>,
}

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
        let join = |spec: &mut ModelSpec| {
            let table = spec.weight_of(table)?;
            spec.drafts[table].is_embedding = true;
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

    /// The `scale` of one of our norms. Those cut no gradient, so a frozen one need not be watched.
    pub fn scale_of_norm(scale: Tensor) -> Tensor {
        let trust = |spec: &mut ModelSpec| {
            let weight = spec.weight_of(&scale)?;
            let draft = &mut spec.drafts[weight];
            draft.is_watched = false;
            (!draft.trainable).then(|| scale.detach())
        };
        ModelSpec::with_current(trust).flatten().unwrap_or(scale)
    }

    pub fn adapter(&self) -> Option<&Adapter> {
        self.adapter.get()
    }

    pub fn call(&self, x: &Tensor, body: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        through(self.binding.as_deref().and_then(OnceLock::get), x.clone(), |x| body(&x), None)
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

impl ModelSpec {
    fn layer_name(&self, weight: usize) -> String {
        let name = &self.drafts[weight].name;
        name.strip_suffix(".weight").unwrap_or(name).into()
    }

    fn is_target(&self, name: &str, is_in_a_block: bool) -> bool {
        let lora = self.config.lora.as_ref();
        lora.is_some_and(|lora| {
            lora.targets.as_ref().map_or(is_in_a_block, |all| all.matches(name))
        })
    }

    /// Gives each linear layer its adapter, if it is to have one.
    pub(super) fn add_adapters(&mut self) -> Result<()> {
        let blocks = self.modules.blocks(&self.drafts);
        for at in 0..blocks.len() {
            let Some(layer) = self.modules.all[at].linear.take() else { continue };
            let (base, name) = (&self.drafts[layer.weight], self.layer_name(layer.weight));
            // Merging would change an embedding too, and no rank has the whole of a split matrix.
            if base.is_embedding || base.expert_dim.is_some() {
                continue;
            }
            let is_target = self.is_target(&name, self.modules.lineage(at).any(|at| blocks[at]));
            self.linears.push((name.clone(), is_target));
            if is_target {
                let adapter = self.adapt(at, &name, &layer)?;
                layer.adapter.get_or_init(|| adapter);
            }
        }
        Ok(())
    }

    fn adapt(&mut self, module: usize, name: &str, layer: &LinearLayer) -> Result<Adapter> {
        let (base, view) = (&mut self.drafts[layer.weight], layer.view.layout());
        let is_plain = view == base.whole.layout();
        let is_transposed = !is_plain && base.whole.t().is_ok_and(|turned| view == turned.layout());
        // An adapter is saved and merged as a change to one whole matrix, which all its layers read alike.
        let fits = (is_plain || is_transposed)
            && base.name.ends_with(".weight")
            && (!base.is_adapted || base.is_transposed == is_transposed);
        let (Some(lora), Ok((outputs, inputs)), true) =
            (&self.config.lora, layer.view.dims2(), fits)
        else {
            refuse!(
                "a linear layer made of `{}` cannot take an adapter, which needs the whole of a matrix \
                 called `weight`, or its transpose; name the other layers with Lora::target",
                base.name
            );
        };
        (base.is_adapted, base.is_transposed) = (true, is_transposed);
        let (rank, scale, bound) = (lora.rank, lora.scale() as f32, (inputs as f64).powf(-0.5));
        let mut matrix = |letter, shape: (usize, usize), init| {
            let name = format!("{name}.lora_{letter}.weight");
            let at = match self.weight_named(&name) {
                Some(at) => at,
                None => {
                    let trainable = !self.config.frozen.matches(&name);
                    let draft = ParamSpec::new(
                        &name,
                        &shape.into(),
                        Float::F32,
                        init,
                        trainable,
                        self.mesh.all().place(),
                    )?;
                    self.add_draft(ParamSpec { is_new: true, ..draft })
                }
            };
            self.modules.all[module].weights.push(at);
            Result::Ok(self.drafts[at].whole.clone())
        };
        Ok(Adapter {
            down: matrix('A', (rank, inputs), Init::Uniform { lo: -bound, up: bound })?,
            up: matrix('B', (outputs, rank), Init::Const(0.))?,
            scale: Tensor::new(&[scale], layer.view.device())?,
        })
    }
}
