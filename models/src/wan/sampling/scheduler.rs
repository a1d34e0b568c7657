//! Which noise levels a sampling visits.

use candle_core::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::limits::{invalid, not_implemented};
use crate::wan::WanConfig;
use crate::wan::flow::TIMESTEPS;

/// How a step follows the predicted flow.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    /// diffusers' `UniPCMultistepScheduler`, of the second order.
    UniPc,
    /// diffusers' `FlowMatchEulerDiscreteScheduler`.
    Euler,
}

/// A method and its noise levels. It can be read from a pipeline's `scheduler_config.json`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Value")]
pub struct Scheduler {
    /// The method.
    pub method: Method,
    /// An evenly spaced level s becomes k·s / (1 + (k − 1)·s). Above 1, more of the steps are noisy ones.
    pub shift: f64,
}

/// A noise level, and the timestep that the model is told for it.
#[derive(Clone, Copy)]
pub(super) struct Level {
    pub sigma: f64,
    pub timestep: f32,
}

impl Scheduler {
    /// What Wan-AI's own code samples this model with.
    pub fn original(config: &WanConfig) -> Self {
        let shift =
            if config.expert().is_some() && config.conditioning_channels() == 0 { 12. } else { 5. };
        Self { method: Method::UniPc, shift }
    }

    /// The timestep of each of this many steps.
    pub fn timesteps(&self, steps: usize) -> Result<Vec<f32>> {
        Ok(self.levels(steps)?.iter().map(|level| level.timestep).collect())
    }

    /// The values are rounded where diffusers rounds them, since a timestep picks the expert.
    pub(super) fn levels(&self, steps: usize) -> Result<Vec<Level>> {
        let (shift, least) = (self.shift, 1. / TIMESTEPS);
        if !((1..=TIMESTEPS as usize).contains(&steps) && shift.is_finite() && shift > 0.) {
            return invalid(format!(
                "sampling needs from 1 to {TIMESTEPS} steps and a positive shift, not {steps} and {shift}"
            ));
        }
        let shifted = |level: f64| shift * level / (1. + (shift - 1.) * level);
        let level = |step: usize| match self.method {
            Method::UniPc => {
                let sigma = shifted(1. + step as f64 * ((least - 1.) / steps as f64));
                // The method takes the logarithm of 1 − σ.
                let sigma = if step == 0 { sigma - 1e-6 } else { sigma };
                Level {
                    sigma: f64::from(sigma as f32),
                    timestep: (sigma * TIMESTEPS).floor() as f32,
                }
            }
            Method::Euler => {
                // The last level is shifted twice.
                let last = f64::from(shifted(least) as f32);
                let sigma =
                    shifted(1. + step as f64 * (last - 1.) / (steps - 1).max(1) as f64) as f32;
                Level { sigma: sigma.into(), timestep: sigma * TIMESTEPS as f32 }
            }
        };
        let levels = Vec::from_iter((0..steps).map(level));
        if !levels.is_sorted_by(|a, b| a.sigma > b.sigma) {
            return invalid(format!("a shift of {shift} is too large for {steps} steps to differ"));
        }
        Ok(levels)
    }
}

impl TryFrom<Value> for Scheduler {
    type Error = String;

    fn try_from(mut config: Value) -> std::result::Result<Self, String> {
        let (method, shift, own) = match config["_class_name"].as_str() {
            Some("UniPCMultistepScheduler") => {
                // Where these two are left out, the scheduler is not one of flow matching.
                for (key, default) in
                    [("prediction_type", json!("epsilon")), ("use_flow_sigmas", json!(false))]
                {
                    config[key] = config.get(key).cloned().unwrap_or(default);
                }
                let own = json!({
                    "prediction_type": "flow_prediction", "use_flow_sigmas": true, "solver_order": 2,
                    "solver_type": "bh2", "predict_x0": true, "lower_order_final": true, "disable_corrector": [],
                    "thresholding": false, "final_sigmas_type": "zero", "solver_p": null,
                });
                (Method::UniPc, "flow_shift", own)
            }
            Some("FlowMatchEulerDiscreteScheduler") => (
                Method::Euler,
                "shift",
                json!({"invert_sigmas": false, "stochastic_sampling": false}),
            ),
            _ => return Err(not_implemented("_class_name", &config["_class_name"])),
        };
        let common = json!({
            "num_train_timesteps": 1000, "use_dynamic_shifting": false, "shift_terminal": null,
            "use_karras_sigmas": false, "use_exponential_sigmas": false, "use_beta_sigmas": false,
        });
        for (key, wanted) in [&own, &common].into_iter().filter_map(Value::as_object).flatten() {
            if let Some(value) = config.get(key).filter(|value| *value != wanted) {
                return Err(not_implemented(key, value));
            }
        }
        let value = config.get(shift).map_or(Some(1.), Value::as_f64);
        Ok(Self { method, shift: value.ok_or_else(|| format!("`{shift}` must be a number"))? })
    }
}
