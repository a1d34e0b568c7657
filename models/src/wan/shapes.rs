//! What the names and shapes in a Wan's files tell about it.

use std::collections::BTreeMap;

use candle_fsdp::Renaming;
use serde_json::{Map, Value, json};

use super::original;

/// The one tensor that has the same name in every layout.
const PATCHES: &str = "patch_embedding.weight";
/// What usually stands before every name. Any other prefix must be the only one.
const PREFIXES: [&str; 3] = ["", "model.diffusion_model.", "diffusion_model."];
/// The ends of the names of scales. Those of fp8 weights are part of their weights by now.
const SCALES: [&str; 2] = [".scale_weight", ".weight_scale"];

pub(super) struct Shapes {
    pub names: Renaming,
    /// The shape of each tensor, by diffusers' name for it.
    shapes: BTreeMap<String, Vec<usize>>,
}

impl Shapes {
    pub fn new(in_files: BTreeMap<String, Vec<usize>>) -> Result<Self, String> {
        let has = |prefix: &str, name: &str| in_files.contains_key(&format!("{prefix}{name}"));
        let mut wrapped = in_files
            .keys()
            .filter_map(|name| name.strip_suffix(PATCHES))
            .filter(|prefix| prefix.ends_with('.'));
        let only_other = wrapped.next().filter(|_| wrapped.next().is_none());
        let prefix = PREFIXES.into_iter().find(|prefix| has(prefix, PATCHES)).or(only_other).ok_or_else(|| {
            format!("it has no `{PATCHES}`, so it is no Wan transformer, and any other model needs a config.json")
        })?;
        let is_original = has(prefix, "blocks.0.modulation");
        let names =
            if is_original { original::names() } else { Renaming::default() }.prefix(prefix);
        let renamed =
            in_files.into_iter().filter_map(|(name, shape)| Some((names.in_model(&name)?, shape)));
        let shapes: BTreeMap<_, _> = renamed.collect();
        if let Some(scale) = shapes.keys().find(|name| SCALES.iter().any(|end| name.ends_with(end)))
        {
            return Err(format!(
                "it has `{}`, but that layer's weight is not in fp8, the one quantised form that is read; \
                 train from an fp8, bf16, fp16 or fp32 file of the same model",
                names.in_files(scale)
            ));
        }
        Ok(Self { names, shapes })
    }

    /// Refuses unknown tensors, which may be the only sign that the model is VACE, FLF2V or the like. The
    /// tensors of branches are known only if there is a config, which alone can describe them.
    pub fn check_all_are_known(&self, has_config: bool) -> Result<(), String> {
        let table = original::names();
        // Older conversions for diffusers have a `norm_added_q`, which diffusers ignores.
        let is_known = |name: &&String| {
            name.starts_with("patch_embedding.")
                || name.contains(".norm_added_q.")
                || (has_config && name.starts_with("mcp_"))
                || table.in_files(name) != **name
        };
        match self.shapes.keys().find(|name| !is_known(name)) {
            Some(name) => Err(format!(
                "it has `{}`, so it is a kind of Wan that is not implemented",
                self.names.in_files(name)
            )),
            None => Ok(()),
        }
    }

    /// Adds to an original config the sizes that it leaves out. Those that it has must agree.
    pub fn complete(&self, config: &mut Map<String, Value>) -> Result<(), String> {
        for (key, measured) in self.sizes()? {
            let given = config.entry(key).or_insert(measured.clone());
            if *given != measured {
                return Err(format!(
                    "`{key}` is {given} in its config.json, but {measured} in its weights"
                ));
            }
        }
        Ok(())
    }

    fn sizes(&self) -> Result<[(&'static str, Value); 10], String> {
        let [dim, in_dim, frames, height, width] = self.of(PATCHES)?;
        let patch = [frames, height, width];
        let [outputs, _] = self.of("proj_out.weight")?;
        let [_, text_dim] = self.of("condition_embedder.text_embedder.linear_1.weight")?;
        let [_, freq_dim] = self.of("condition_embedder.time_embedder.linear_1.weight")?;
        let [ffn_dim, _] = self.of("blocks.0.ffn.net.0.proj.weight")?;
        let image = self.shapes.get("condition_embedder.image_embedder.norm1.weight");
        let block =
            |name: &String| name.strip_prefix("blocks.")?.split('.').next()?.parse::<u32>().ok();
        let last_block = self.shapes.keys().filter_map(block).max().unwrap_or(0);
        Ok([
            ("dim", json!(dim)),
            ("in_dim", json!(in_dim)),
            ("patch_size", json!(patch)),
            ("out_dim", json!(patch.iter().fold(outputs, |left, size| left / size.max(&1)))),
            ("text_dim", json!(text_dim)),
            ("freq_dim", json!(freq_dim)),
            ("ffn_dim", json!(ffn_dim)),
            ("num_layers", json!(u64::from(last_block) + 1)),
            ("cross_attn_norm", json!(self.shapes.contains_key("blocks.0.norm2.weight"))),
            ("image_dim", json!(image.and_then(|shape| shape.first()))),
        ])
    }

    fn of<const N: usize>(&self, name: &str) -> Result<[usize; N], String> {
        let shape = self.shapes.get(name).and_then(|shape| shape[..].try_into().ok());
        shape.ok_or_else(|| format!("it has no `{}` of {N} dimensions", self.names.in_files(name)))
    }
}
