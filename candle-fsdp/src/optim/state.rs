//! What the optimizer and its helpers put in a checkpoint.

use candle_core::DType;
use candle_nn::ParamsAdamW;
use serde::{Deserialize, Serialize};

use super::{AdamW, Ema, LossScaler, ParamGroup, Schedule};
use crate::checkpoint::{Loader, Saver, State};
use crate::error::Result;

/// All of an [`AdamW`] but its moments.
#[derive(Serialize, Deserialize)]
pub(crate) struct Settings {
    #[serde(flatten, with = "Params")]
    params: ParamsAdamW,
    groups: Vec<ParamGroup>,
    rate_factor: f64,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ParamsAdamW")]
struct Params {
    lr: f64,
    beta1: f64,
    beta2: f64,
    eps: f64,
    weight_decay: f64,
}

impl AdamW {
    pub(crate) fn settings(&self) -> Settings {
        Settings {
            params: self.params.clone(),
            groups: self.groups.clone(),
            rate_factor: self.rate_factor,
        }
    }

    pub(crate) fn set_settings(&mut self, settings: Settings) -> Result<()> {
        self.set_rate_factor(settings.rate_factor);
        self.configure(settings.params, settings.groups)
    }
}

/// The moments and steps of each weight, under PyTorch's names. As there, loading also brings back the
/// rates and groups that were saved.
impl State for AdamW {
    fn save(&self, to: &mut Saver) -> Result<()> {
        for (var, state) in self.vars.iter().zip(&self.states) {
            to.shard(var, "exp_avg", &state.first)?;
            to.shard(var, "exp_avg_sq", &state.second)?;
            to.value_for(var, "step", &state.steps)?;
        }
        to.value("settings", &self.settings())
    }

    fn load(&mut self, from: &mut Loader) -> Result<()> {
        for (var, state) in self.vars.iter().zip(&mut self.states) {
            state.first = from.shard(var, "exp_avg")?.to_dtype(DType::F32)?;
            state.second = from.shard(var, "exp_avg_sq")?.to_dtype(DType::F32)?;
            state.steps = from.value_for(var, "step")?;
        }
        self.set_settings(from.value("settings")?)
    }
}

/// How far it has come. Its shape stays this run's, so that a run can be made longer.
impl State for Schedule {
    fn save(&self, to: &mut Saver) -> Result<()> {
        to.value("steps", &self.taken)
    }

    fn load(&mut self, from: &mut Loader) -> Result<()> {
        self.taken = from.value("steps")?;
        Ok(())
    }
}

impl State for LossScaler {
    fn save(&self, to: &mut Saver) -> Result<()> {
        to.value("scale", &self.scale)?;
        to.value("good_steps", &self.good_steps)
    }

    fn load(&mut self, from: &mut Loader) -> Result<()> {
        (self.scale, self.good_steps) = (from.value("scale")?, from.value("good_steps")?);
        Ok(())
    }
}

/// The averages, under the names of their weights. The decay stays this run's.
impl State for Ema {
    fn save(&self, to: &mut Saver) -> Result<()> {
        self.averages.iter().try_for_each(|(shard, average)| to.shard(shard, "", average))
    }

    fn load(&mut self, from: &mut Loader) -> Result<()> {
        self.averages
            .iter()
            .try_for_each(|(shard, average)| Ok(average.set(&from.shard(shard, "")?)?))
    }
}
