//! What the names and shapes in a VAE's files tell about it.

use std::collections::BTreeMap;

use candle_fsdp::Renaming;
use serde_json::{Map, Value, json};

use super::original;
use super::statistics::{WAN_2_1, WAN_2_2};

/// A tensor that only this kind of VAE has, under diffusers' name and under Wan-AI's.
const MARKS: [&str; 2] = ["decoder.norm_out.gamma", "decoder.head.0.gamma"];
/// More levels, or blocks in a level, than any config may have.
const TOO_MANY: usize = 1 << 13;

pub(super) struct Shapes {
    pub names: Renaming,
    /// The shape of each tensor, by diffusers' name for it.
    shapes: BTreeMap<String, Vec<usize>>,
}

impl Shapes {
    pub fn new(in_files: BTreeMap<String, Vec<usize>>) -> Result<Self, String> {
        // A file that has a whole pipeline puts a prefix such as `vae.` before each name.
        let marked = |mark| in_files.keys().find_map(|name| name.strip_suffix(mark));
        let names = match MARKS.map(marked) {
            [Some(prefix), _] => Renaming::default().prefix(prefix),
            [_, Some(prefix)] => {
                original::names(|name| in_files.contains_key(&format!("{prefix}{name}")))
                    .prefix(prefix)
            }
            _ => {
                return Err(format!(
                    "it has neither `{}` nor `{}`, so it is no VAE of Wan",
                    MARKS[0], MARKS[1]
                ));
            }
        };
        let shapes = in_files
            .into_iter()
            .filter_map(|(name, shape)| Some((names.in_model(&name)?, shape)))
            .collect();
        Ok(Self { names, shapes })
    }

    /// The keys of diffusers' config that the shapes fix.
    pub fn sizes(&self) -> Result<Map<String, Value>, String> {
        let count = |name: &dyn Fn(usize) -> String| {
            (0..TOO_MANY).take_while(|at| self.has(&name(*at))).count()
        };
        let levels = count(&|level| format!("decoder.up_blocks.{level}.resnets.0.conv1"));
        let blocks =
            count(&|block| format!("decoder.up_blocks.0.resnets.{block}.conv1")).saturating_sub(1);
        let is_residual = self.has("encoder.down_blocks.0.resnets.0.conv1");
        let in_encoder = |level: usize, place: usize, name: &str| match is_residual {
            true => format!("encoder.down_blocks.{level}.{name}"),
            false => format!("encoder.down_blocks.{}", level * (blocks + 1) + place),
        };
        let [base_dim, channels] = self.widths("encoder.conv_in")?;
        let times = |level| {
            Ok(self.widths(&(in_encoder(level, 0, "resnets.0") + ".conv1"))?[0] / base_dim.max(1))
        };
        let dim_mult = (0..levels.max(1)).map(times).collect::<Result<Vec<_>, String>>()?;
        let halves_time =
            |level| self.has(&(in_encoder(level - 1, blocks, "downsampler") + ".time_conv"));
        let [outputs, last_width] = self.widths("decoder.conv_out")?;
        let sizes = [
            ("base_dim", json!(base_dim)),
            ("decoder_base_dim", json!(last_width / dim_mult[0].max(1))),
            ("z_dim", json!(self.widths("post_quant_conv")?[0])),
            ("dim_mult", json!(dim_mult)),
            ("num_res_blocks", json!(blocks)),
            ("temperal_downsample", (1..levels).map(halves_time).collect()),
            ("is_residual", json!(is_residual)),
            ("patch_size", json!((channels / 3).isqrt())),
            ("in_channels", json!(channels)),
            ("out_channels", json!(outputs)),
        ];
        Ok(sizes.into_iter().map(|(key, value)| (key.into(), value)).collect())
    }

    /// The [`Self::sizes`], with the statistics of the released VAE that has those latents.
    pub fn config(&self) -> Result<Map<String, Value>, String> {
        let mut keys = self.sizes()?;
        let [mean, deviation] = match (keys["z_dim"].as_u64(), keys["is_residual"] == true) {
            (Some(16), false) => WAN_2_1.map(|values| json!(values)),
            (Some(48), true) => WAN_2_2.map(|values| json!(values[..])),
            _ => {
                return Err(format!(
                    "with {} latent channels it is like no released VAE, so their statistics are not known: put diffusers' \
                     config.json beside it, with `latents_mean` and `latents_std`",
                    keys["z_dim"]
                ));
            }
        };
        keys.extend([("latents_mean".into(), mean), ("latents_std".into(), deviation)]);
        Ok(keys)
    }

    fn has(&self, convolution: &str) -> bool {
        self.shapes.contains_key(&format!("{convolution}.weight"))
    }

    /// The outputs and the inputs of a convolution.
    fn widths(&self, convolution: &str) -> Result<[usize; 2], String> {
        let name = format!("{convolution}.weight");
        let widths = self.shapes.get(&name).and_then(|shape| shape.first_chunk().copied());
        widths.ok_or_else(|| format!("it has no convolution `{}`", self.names.in_files(&name)))
    }
}
