//! The rotary tables. Checkpoints do not hold them.

use std::f64::consts::TAU;

use candle_core::{Device, Result, Tensor};
use serde_json::{Map, Value};

use crate::limits::not_implemented;

const SECTIONS: [&str; 2] = ["rope_scaling", "rope_parameters"];

#[derive(Clone, Debug)]
pub(super) struct RopeConfig {
    theta: f64,
    llama3: Option<Llama3>,
}

/// Slows the long wavelengths by `factor`, and blends between those and the short ones.
#[derive(Clone, Copy, Debug)]
struct Llama3 {
    factor: f64,
    low_freq_factor: f64,
    high_freq_factor: f64,
    original_positions: f64,
}

impl RopeConfig {
    /// transformers 4 writes `rope_theta` and `rope_scaling`; transformers 5 puts both in `rope_parameters`.
    pub fn from_json(
        config: &Map<String, Value>,
        max_positions: usize,
    ) -> std::result::Result<Self, String> {
        if let Some(key) = SECTIONS.iter().find(|key| {
            config.get(**key).is_some_and(|value| !value.is_object() && !value.is_null())
        }) {
            return Err(format!("`{key}` is {}, not an object", config[*key]));
        }
        let section = SECTIONS
            .iter()
            .find_map(|key| config.get(*key)?.as_object().filter(|map| !map.is_empty()));
        let get = |key: &str| {
            section
                .and_then(|section| section.get(key))
                .or(config.get(key))
                .filter(|value| !value.is_null())
        };
        let positive = |key: &str, default: Option<f64>| {
            let number = get(key).map_or(default, Value::as_f64).filter(|number| *number > 0.);
            number.ok_or(format!("the rotary embedding needs a positive `{key}`"))
        };
        if let Some(factor) =
            get("partial_rotary_factor").filter(|factor| factor.as_f64() != Some(1.))
        {
            return Err(not_implemented("partial_rotary_factor", factor));
        }
        let llama3 = match get("rope_type").or(get("type")) {
            None => None,
            Some(kind) if kind == "default" => None,
            Some(kind) if kind == "llama3" => Some(Llama3 {
                factor: positive("factor", None)?,
                low_freq_factor: positive("low_freq_factor", None)?,
                high_freq_factor: positive("high_freq_factor", None)?,
                original_positions: positive(
                    "original_max_position_embeddings",
                    Some(max_positions as f64),
                )?,
            }),
            Some(kind) => return Err(not_implemented("rope_type", kind)),
        };
        Ok(Self { theta: positive("rope_theta", Some(10_000.))?, llama3 })
    }

    /// The angle by which each pair of channels turns from one position to the next, in radians.
    pub fn frequencies(&self, head_dim: usize, device: &Device) -> Result<Tensor> {
        let frequency = |pair: usize| {
            // Rounded where transformers rounds, since late positions multiply any difference.
            let exponent = (2 * pair) as f32 / head_dim as f32;
            let plain = 1. / self.theta.powf(exponent.into()) as f32;
            self.llama3.map_or(plain, |scaling| scaling.apply(plain.into()) as f32)
        };
        Tensor::from_iter((0..head_dim / 2).map(frequency), device)
    }
}

impl Llama3 {
    fn apply(self, frequency: f64) -> f64 {
        let turns = self.original_positions * frequency / TAU;
        let kept = match turns {
            _ if turns < self.low_freq_factor => 0.,
            _ if turns >= self.high_freq_factor => 1.,
            _ => (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor),
        };
        frequency * (kept + (1. - kept) / self.factor)
    }
}

/// The cosines and sines of the first `tokens` positions.
pub(super) fn tables(frequencies: &Tensor, tokens: usize) -> Result<(Tensor, Tensor)> {
    let positions = Tensor::arange(0., tokens as f32, frequencies.device())?;
    let angles = positions.unsqueeze(1)?.broadcast_mul(frequencies)?;
    Ok((angles.cos()?, angles.sin()?))
}
