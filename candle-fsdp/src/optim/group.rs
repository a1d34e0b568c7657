//! Weights with a rate or a decay of their own.

use candle_core::Var;
use candle_nn::ParamsAdamW;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::pattern::covers;
use crate::shard::Layout;

/// The weights whose names a pattern covers, with `*` for any run of characters. What a group does
/// not set is the optimizer's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ParamGroup {
    pattern: String,
    lr: Option<f64>,
    weight_decay: Option<f64>,
}

impl ParamGroup {
    /// The weights that `pattern` matches, but for those of an earlier group.
    pub fn new(pattern: impl Into<String>) -> Self {
        Self { pattern: pattern.into(), lr: None, weight_decay: None }
    }

    /// Their learning rate, which a schedule scales like the others.
    pub fn lr(self, lr: f64) -> Self {
        Self { lr: Some(lr), ..self }
    }

    /// Their decoupled decay.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay: Some(weight_decay), ..self }
    }

    pub(super) fn over(&self, params: &ParamsAdamW) -> ParamsAdamW {
        ParamsAdamW {
            lr: self.lr.unwrap_or(params.lr),
            weight_decay: self.weight_decay.unwrap_or(params.weight_decay),
            ..*params
        }
    }
}

/// The first group that matches each variable. Variables that are no model's shards have no name, and so no group.
pub(super) fn assign(vars: &[Var], groups: &[ParamGroup]) -> Result<Vec<Option<usize>>> {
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
