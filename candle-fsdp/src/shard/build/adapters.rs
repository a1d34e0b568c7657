//! Adding LoRA adapters to a model's linear layers, once its constructor has ended.

use candle_core::{Result, Tensor};
use candle_nn::Init;

use super::modules::{Adapter, LinearLayer};
use super::spec::ModelSpec;
use crate::error::{refuse, some_of};
use crate::memory::Float;
use crate::pattern::{Patterns, covers, covers_end};
use crate::shard::param::ParamSpec;

const ADAPTABLE: &str = "a `candle_fsdp::nn::Linear` whose weight is a whole matrix, or its transpose, and no embedding's";
/// What transformers calls a model's last layer, which PEFT leaves out of `all-linear`.
const HEADS: [&str; 3] = ["lm_head", "classifier", "score"];

/// Whether a target names a layer. A pattern that covers some layer's whole name means only such layers.
fn is_named(pattern: &str, layer: &str, is_whole: bool) -> bool {
    match pattern {
        "all-linear" => !HEADS.iter().any(|head| covers_end(head, layer)),
        _ if is_whole => covers(pattern, layer),
        _ => covers_end(pattern, layer),
    }
}

/// A sentence with the kinds of layer that a model has, each in the shortest spelling that a target can have.
fn listed(layers: &[&str]) -> String {
    let Some(first) = layers.first() else { return "The model has none".into() };
    let mut ends = Vec::new();
    for name in layers {
        let word = name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
        let end = &name[word.rfind('.').map_or(0, |dot| dot + 1)..];
        if !ends.contains(&end) {
            ends.push(end);
        }
    }
    format!("The names of the model's layers, such as `{first}`, end in {}", some_of(&ends))
}

impl ModelSpec {
    pub fn layer_name(&self, weight: usize) -> String {
        let name = &self.params[weight].name;
        name.strip_suffix(".weight").unwrap_or(name).into()
    }

    /// Whether a layer may get an adapter, as far as that is known while the constructor runs.
    pub fn may_be_target(&self, name: &str) -> bool {
        self.config.lora.as_ref().is_some_and(|lora| match &lora.targets {
            Some(all) => all.iter().any(|pattern| is_named(pattern, name, false)),
            None => self.modules.is_in_a_unit(),
        })
    }

    /// Gives each linear layer its adapter, if it is to have one.
    pub fn add_adapters(&mut self) -> Result<()> {
        let Some(lora) = self.config.lora.clone() else { return Ok(()) };
        let (blocks, mut layers) = (self.blocks(), Vec::new());
        for (at, module) in self.modules.all.iter().enumerate() {
            let Some(layer) = &module.linear else { continue };
            let base = &self.params[layer.weight];
            // Merging would change an embedding too, and no rank has the whole of a split matrix.
            if !base.is_embedding && base.expert_dim.is_none() {
                layers.push((at, self.layer_name(layer.weight), layer.clone()));
            }
        }
        let names = Vec::from_iter(layers.iter().map(|(_, name, _)| &**name));
        let mut targets = Vec::new();
        for pattern in lora.targets.iter().flat_map(Patterns::iter) {
            let is_whole = names.iter().any(|name| covers(pattern, name));
            if !names.iter().any(|name| is_named(pattern, name, is_whole)) {
                refuse!(
                    "the LoRA target `{pattern}` matches nothing; it must name {ADAPTABLE}. {}",
                    listed(&names)
                );
            }
            targets.push((pattern, is_whole));
        }
        for (at, name, layer) in &layers {
            let is_target = match lora.targets {
                Some(_) => targets.iter().any(|(pattern, whole)| is_named(pattern, name, *whole)),
                None => self.modules.lineage(*at).any(|at| blocks[at]),
            };
            if is_target && !lora.is_in_a_saved_module(&self.params[layer.weight].name) {
                let adapter = self.adapt(*at, name, layer)?;
                layer.adapter.get_or_init(|| adapter);
            }
        }
        if !self.params.iter().any(|param| param.is_adapted) {
            refuse!(
                "LoRA is on, but no block holds {ADAPTABLE}, outside the modules that train in full; name \
                 the layers with Lora::target. {}",
                listed(&names)
            );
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
        let dropout = lora.dropout;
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
            dropout,
        })
    }
}
