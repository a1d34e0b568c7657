//! The sizes of a VAE, under the keys of diffusers' config.

use candle_core::{Device, Tensor};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::statistics::WAN_2_1;
use crate::limits::{check_sizes, not_implemented};

pub(super) const CLASS: &str = "AutoencoderKLWan";
/// Both references cut a clip into runs of four frames, whatever the config says.
const TEMPORAL_FACTOR: usize = 4;
const MAX_LEVELS: usize = 8;

/// The sizes of a VAE. It deserializes from diffusers' `config.json`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Map<String, Value>")]
pub struct VaeConfig(pub(super) Keys);

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub(super) struct Keys {
    pub base_dim: usize,
    pub decoder_base_dim: usize,
    pub z_dim: usize,
    pub dim_mult: Vec<usize>,
    pub num_res_blocks: usize,
    /// Which of the encoder's levels halve the frames. The spelling is the references'.
    pub temperal_downsample: Vec<bool>,
    /// Whether each level has a shortcut round it, as in Wan 2.2.
    pub is_residual: bool,
    pub patch_size: usize,
    latents_mean: Vec<f32>,
    latents_std: Vec<f32>,
}

/// The blocks at one resolution, and the change of resolution after them.
#[derive(Clone, Copy)]
pub(super) struct Level {
    pub inputs: usize,
    pub width: usize,
    /// The factors by which the number of frames and each side change: 1 or 2.
    pub time: usize,
    pub space: usize,
}

impl Level {
    pub fn factor(self) -> usize {
        self.time * self.space * self.space
    }
}

impl VaeConfig {
    /// The channels of the latents: 16 in Wan 2.1, and 48 in Wan 2.2's 5B.
    pub fn latent_channels(&self) -> usize {
        self.0.z_dim
    }

    /// The pixels along each side of a latent pixel: 8 in Wan 2.1, and 16 in Wan 2.2's 5B.
    pub fn spatial_factor(&self) -> usize {
        self.0.patch_size << (self.0.dim_mult.len() - 1)
    }

    /// The frames in each latent frame but the first, which has one: 4.
    pub fn temporal_factor(&self) -> usize {
        TEMPORAL_FACTOR
    }

    /// The channels of a patch of pixels.
    pub(super) fn patch_channels(&self) -> usize {
        3 * self.0.patch_size.pow(2)
    }

    /// The mean and the standard deviation of each latent channel.
    pub(super) fn statistics(&self, device: &Device) -> candle_core::Result<[Tensor; 2]> {
        Ok([
            Tensor::new(&*self.0.latents_mean, device)?,
            Tensor::new(&*self.0.latents_std, device)?,
        ])
    }

    pub(super) fn encoder_levels(&self) -> Vec<Level> {
        let Keys { base_dim, dim_mult, temperal_downsample, .. } = &self.0;
        let widths = [1].iter().chain(dim_mult).map(|times| base_dim * times);
        levels(widths.collect(), temperal_downsample.iter())
    }

    pub(super) fn decoder_levels(&self) -> Vec<Level> {
        let Keys { decoder_base_dim, dim_mult, temperal_downsample, is_residual, .. } = &self.0;
        let widths =
            dim_mult.iter().chain(dim_mult.last()).rev().map(|times| decoder_base_dim * times);
        let mut levels = levels(widths.collect(), temperal_downsample.iter().rev());
        // Wan 2.1 halves the width as it doubles the sides.
        levels.iter_mut().skip(1).filter(|_| !is_residual).for_each(|level| level.inputs /= 2);
        levels
    }

    fn check(&self) -> Result<(), String> {
        let keys = &self.0;
        let mut sizes = vec![
            ("base_dim", keys.base_dim),
            ("decoder_base_dim", keys.decoder_base_dim),
            ("z_dim", keys.z_dim),
            ("patch_size", keys.patch_size),
        ];
        sizes.extend(keys.dim_mult.iter().map(|times| ("dim_mult", *times)));
        check_sizes(("num_res_blocks", keys.num_res_blocks), &sizes)?;
        let (count, halves) = (keys.dim_mult.len(), &keys.temperal_downsample);
        if count > MAX_LEVELS {
            return Err(format!("`dim_mult` has {count} levels, but may have up to {MAX_LEVELS}"));
        }
        if halves.len() + 1 != count
            || 1 << halves.iter().filter(|halves| **halves).count() != TEMPORAL_FACTOR
        {
            return Err(format!(
                "`temperal_downsample` is {halves:?}, but needs an entry for each level of `dim_mult` but the last, \
                 of which two are true"
            ));
        }
        for (key, values) in
            [("latents_mean", &keys.latents_mean), ("latents_std", &keys.latents_std)]
        {
            if values.len() != keys.z_dim || !values.iter().all(|value| value.is_finite()) {
                return Err(format!(
                    "`{key}` must have a finite number for each of the {} channels of `z_dim`",
                    keys.z_dim
                ));
            }
        }
        if keys.latents_std.contains(&0.) {
            return Err("`latents_std` has a zero, which latents cannot be divided by".into());
        }
        let shortcuts_fit = || {
            self.encoder_levels()
                .iter()
                .all(|at| (at.inputs * at.factor()).is_multiple_of(at.width))
                && self
                    .decoder_levels()
                    .iter()
                    .all(|at| at.space == 1 || (at.width * at.factor()).is_multiple_of(at.inputs))
        };
        if keys.is_residual && !shortcuts_fit() {
            return Err(format!(
                "`dim_mult` is {:?}, but the shortcuts of `is_residual` cannot join those widths",
                keys.dim_mult
            ));
        }
        Ok(())
    }
}

/// A level between each two `widths`. The last level keeps its resolution.
fn levels<'a>(widths: Vec<usize>, mut changes_time: impl Iterator<Item = &'a bool>) -> Vec<Level> {
    let level = |pair: &[usize]| {
        let (time, space) =
            changes_time.next().map_or((1, 1), |changes| (1 + usize::from(*changes), 2));
        Level { inputs: pair[0], width: pair[1], time, space }
    };
    widths.windows(2).map(level).collect()
}

/// The keys, with diffusers' default for each that is missing or null.
pub(super) fn with_defaults(mut keys: Map<String, Value>) -> Map<String, Value> {
    keys.retain(|_, value| !value.is_null());
    let base_dim = keys.get("base_dim").cloned().unwrap_or(json!(96));
    let defaults = [
        ("base_dim", base_dim.clone()),
        ("decoder_base_dim", base_dim),
        ("z_dim", json!(16)),
        ("dim_mult", json!([1, 2, 4, 4])),
        ("num_res_blocks", json!(2)),
        ("temperal_downsample", json!([false, true, true])),
        ("is_residual", json!(false)),
        ("patch_size", json!(1)),
        ("latents_mean", json!(WAN_2_1[0])),
        ("latents_std", json!(WAN_2_1[1])),
        ("in_channels", json!(3)),
        ("out_channels", json!(3)),
    ];
    for (key, value) in defaults {
        keys.entry(key).or_insert(value);
    }
    keys
}

impl TryFrom<Map<String, Value>> for VaeConfig {
    type Error = String;

    fn try_from(keys: Map<String, Value>) -> Result<Self, String> {
        let keys = Value::Object(with_defaults(keys));
        let config = Self(Keys::deserialize(&keys).map_err(|cause| cause.to_string())?);
        config.check()?;
        if let Some(scales) = keys.get("attn_scales").filter(|scales| **scales != json!([])) {
            return Err(not_implemented("attn_scales", scales));
        }
        let implied = [
            ("_class_name", json!(CLASS)),
            ("in_channels", json!(config.patch_channels())),
            ("out_channels", json!(config.patch_channels())),
            ("scale_factor_spatial", json!(config.spatial_factor())),
            ("scale_factor_temporal", json!(TEMPORAL_FACTOR)),
        ];
        match implied.iter().find(|(key, value)| keys.get(key).is_some_and(|given| given != value))
        {
            Some((key, value)) => {
                Err(format!("`{key}` is {}, but for this VAE it must be {value}", keys[key]))
            }
            None => Ok(config),
        }
    }
}
