//! Adding LoRA adapters to a model's linear layers, once its constructor has ended.

use candle_core::{Result, Tensor};
use candle_nn::Init;

use super::modules::{Adapter, LinearLayer};
use super::spec::ModelSpec;
use crate::error::refuse;
use crate::memory::Float;
use crate::shard::param::ParamSpec;

impl ModelSpec {
    pub fn layer_name(&self, weight: usize) -> String {
        let name = &self.params[weight].name;
        name.strip_suffix(".weight").unwrap_or(name).into()
    }

    pub fn is_target(&self, name: &str, is_in_a_block: bool) -> bool {
        let lora = self.config.lora.as_ref();
        lora.is_some_and(|lora| {
            lora.targets.as_ref().map_or(is_in_a_block, |all| all.matches(name))
        })
    }

    /// Gives each linear layer its adapter, if it is to have one.
    pub fn add_adapters(&mut self) -> Result<()> {
        let blocks = self.modules.blocks(&self.params);
        for at in 0..blocks.len() {
            let Some(layer) = self.modules.all[at].linear.take() else { continue };
            let (base, name) = (&self.params[layer.weight], self.layer_name(layer.weight));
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
        let (base, view) = (&mut self.params[layer.weight], layer.view.layout());
        let is_plain = view == base.unsharded.layout();
        let is_transposed =
            !is_plain && base.unsharded.t().is_ok_and(|turned| view == turned.layout());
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
                    let param = ParamSpec::new(
                        &name,
                        &shape.into(),
                        Float::F32,
                        init,
                        trainable,
                        self.mesh.all().place(),
                    )?;
                    self.add_param(ParamSpec { is_new: true, ..param })
                }
            };
            self.modules.all[module].weights.push(at);
            Result::Ok(self.params[at].unsharded.clone())
        };
        Ok(Adapter {
            down: matrix('A', (rank, inputs), Init::Uniform { lo: -bound, up: bound })?,
            up: matrix('B', (outputs, rank), Init::Const(0.))?,
            scale: Tensor::new(&[scale], layer.view.device())?,
        })
    }
}
