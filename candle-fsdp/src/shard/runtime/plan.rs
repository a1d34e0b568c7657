//! What is fixed about a sharded model once it is built: its units, and its names for them in messages.

use std::ops::Range;
use std::sync::{Arc, Weak};

use candle_core::{Result, Tensor};

use crate::autograd::fresh_token;
use crate::comm::Span;
use crate::error::{Error, refuse};
use crate::mesh::Mesh;
use crate::shard::config::{Lora, ResolvedPolicy};
use crate::shard::experts::Experts;
use crate::shard::param::{Param, is_about_a_hollow_weight};

/// The name of a network that was given none.
pub(crate) const UNNAMED: &str = "model";

pub(crate) struct ModelPlan {
    pub name: String,
    pub mesh: Mesh,
    /// The root comes first, and each unit is followed by the units inside it.
    pub units: Vec<UnitPlan>,
    /// The units' names, in a form that the thread of the collectives can hold.
    pub unit_names: Arc<[String]>,
    pub lora: Option<Lora>,
    /// For each weight that a config ties, its name and the other name that files may hold it under.
    pub ties: Vec<[String; 2]>,
    /// Whether each weight travels in a collective of its own, which is waited for at once.
    pub unfused: bool,
    /// Whether what checkpointed calls keep waits in host memory. On CPU ranks it is there anyway.
    pub offloads_activations: bool,
    /// The most tokens in a tile.
    pub token_tiles: Option<usize>,
    /// A hash of the sharding plan. Ranks compare it to check that they run the same model.
    pub fingerprint: u64,
}

/// A module that the engine runs, because it is sharded, checkpointed, or has experts that are split over ranks.
pub(crate) struct UnitPlan {
    pub name: String,
    /// The weights that it gathers, in the order of their names.
    pub params: Vec<usize>,
    /// All the weights that are used inside it.
    pub subtree: Vec<usize>,
    /// The indices of this unit and the units inside it.
    pub units: Range<usize>,
    /// Whether anything inside it is trainable.
    pub trains: bool,
    pub checkpointed: bool,
    /// Whether its second run reuses the attention of its first.
    pub keeps_attention: bool,
    pub may_ignore_inputs: bool,
    pub policy: ResolvedPolicy,
    /// The module, if it is experts that are split over several ranks.
    pub experts: Option<Weak<dyn Experts>>,
}

impl ModelPlan {
    /// Groups the `items` into batches that each travel in one collective. Items of one `kind` share a batch.
    pub fn fused<T, K: PartialEq>(
        &self,
        items: impl Iterator<Item = T>,
        kind: impl Fn(&T) -> K,
    ) -> Vec<Vec<T>> {
        let mut batches: Vec<(K, Vec<T>)> = Vec::new();
        for item in items {
            let kind = kind(&item);
            match batches.iter_mut().find(|(other, _)| !self.unfused && *other == kind) {
                Some((_, batch)) => batch.push(item),
                None => batches.push((kind, vec![item])),
            }
        }
        batches.into_iter().map(|(_, batch)| batch).collect()
    }

    /// Names one of a unit's collectives, whose first weight is `param`.
    pub fn describe(&self, unit: usize, param: &Param) -> String {
        match self.unfused {
            true => format!("`{}` in {}", param.name, self.unit_name(unit)),
            false => self.unit_name(unit),
        }
    }

    pub fn unit_name(&self, unit: usize) -> String {
        match &*self.name {
            UNNAMED => format!("unit `{}`", self.units[unit].name),
            network => format!("unit `{}` of `{network}`", self.units[unit].name),
        }
    }

    /// Marks what a unit does on this rank's timeline.
    pub fn span(&self, doing: &str, unit: usize) -> Span {
        self.mesh.all().span(|| match &*self.name {
            UNNAMED => format!("{doing} {}", self.units[unit].name),
            network => format!("{doing} {} of {network}", self.units[unit].name),
        })
    }

    /// Refuses tensors of another device. candle lets two devices on one GPU mix, but the other one's stream would race with the gathers.
    pub fn check_device(&self, tensors: &[Tensor]) -> Result<()> {
        let own = self.mesh.all().device();
        if tensors
            .iter()
            .any(|tensor| !tensor.device().is_cpu() && !tensor.device().same_device(&own))
        {
            refuse!(
                "a tensor is on a device other than this rank's; make tensors on `world.device()`"
            );
        }
        Ok(())
    }

    pub fn fresh_token(&self) -> Result<Tensor> {
        fresh_token(self.mesh.all().place())
    }

    /// Says which unit an error came from. `error` is returned as it is if an inner unit has done so.
    pub fn blame(&self, unit: usize, error: candle_core::Error) -> candle_core::Error {
        if self.mesh.all().check_not_failed().is_err() {
            return error;
        }
        let cure = match is_about_a_hollow_weight(&error) {
            true => {
                ", a weight was used that belongs to another unit and is not gathered; reach it through that \
                 unit's call, or declare it with Sharder::tie or Sharder::tie_to_root"
            }
            false => "",
        };
        Error::from(error).context(format!("in {}{cure}", self.unit_name(unit))).into()
    }
}
