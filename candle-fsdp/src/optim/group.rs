//! Weights with a rate or a decay of their own.

use candle_core::Var;
use candle_nn::ParamsAdamW;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::pattern::covers;
use crate::shard::Layout;

/// The weights whose names a pattern covers, with `*` for any run of characters. A setting that the
/// group leaves out comes from the optimizer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ParamGroup {
    pattern: String,
    lr: Option<f64>,
    weight_decay: Option<f64>,
}

impl ParamGroup {
    /// The weights that `pattern` matches, except those in an earlier group.
    pub fn new(pattern: impl Into<String>) -> Self {
        Self { pattern: pattern.into(), lr: None, weight_decay: None }
    }

    /// Sets the group's learning rate, which a schedule scales like the others.
    pub fn lr(self, lr: f64) -> Self {
        Self { lr: Some(lr), ..self }
    }

    /// Sets the group's decoupled weight decay.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay: Some(weight_decay), ..self }
    }

    /// The group's learning rate, or `default` if it sets none.
    pub fn lr_or(&self, default: f64) -> f64 {
        self.lr.unwrap_or(default)
    }

    /// The group's decay, or `default` if it sets none.
    pub fn weight_decay_or(&self, default: f64) -> f64 {
        self.weight_decay.unwrap_or(default)
    }

    /// For each variable, the index of the first group that matches it. A group that gets no variable is an
    /// error. A variable that is no model's shard has no name, and so no group.
    pub fn assign(groups: &[Self], vars: &[Var]) -> Result<Vec<Option<usize>>> {
        let group_of = |var: &Var| {
            let layout = Layout::of(var)?;
            groups.iter().position(|group| covers(&group.pattern, &layout.name))
        };
        let assigned: Vec<_> = vars.iter().map(group_of).collect();
        match (0..groups.len()).find(|at| !assigned.contains(&Some(*at))) {
            Some(idle) => Err(Error::Invalid(format!(
                "the parameter group `{}` matches no trainable weight{}",
                groups[idle].pattern,
                if idle > 0 { " that is not in an earlier group" } else { "" }
            ))),
            None => Ok(assigned),
        }
    }

    pub(super) fn over(&self, params: &ParamsAdamW) -> ParamsAdamW {
        ParamsAdamW {
            lr: self.lr_or(params.lr),
            weight_decay: self.weight_decay_or(params.weight_decay),
            ..*params
        }
    }
}
