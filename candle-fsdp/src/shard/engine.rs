//! The state that the units of one model share.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use candle_core::{Result, Tensor, TensorId};
use parking_lot::Mutex;

use super::ShardConfig;
use super::backward::Progress;
use super::blueprint::Blueprint;
use super::call::Scope;
use super::param::{Param, is_about_a_hollow_weight};
use super::residency::Residency;
use super::sharder::UnitPlan;
use super::usage::Usage;
use crate::error::refuse;
use crate::memory::{Float, float_of};
use crate::{Error, Mesh};

/// It is used from its rank's thread only, and no lock is held while a unit's body runs.
pub(super) struct Engine {
    pub name: String,
    pub mesh: Mesh,
    pub params: Vec<Param>,
    pub buffers: BTreeMap<String, Tensor>,
    pub units: Vec<UnitPlan>,
    pub unit_names: Arc<[String]>,
    pub wire: Float,
    /// Of the plan, which is the same on every rank.
    pub fingerprint: u64,
    pub param_by_id: HashMap<TensorId, usize>,
    pub buffer_ids: HashSet<TensorId>,
    /// The core that every outermost call depends on, so that its backward runs last. A model with
    /// nothing to train has none.
    pub anchor: OnceLock<Tensor>,
    /// The bodies that are running, outermost first.
    pub scopes: Mutex<Vec<Scope>>,
    pub residency: Mutex<Residency>,
    pub usage: Mutex<Usage>,
    pub progress: Mutex<Progress>,
}

impl Engine {
    pub fn new(
        mesh: &Mesh,
        config: &ShardConfig,
        blueprint: Blueprint,
        units: Vec<UnitPlan>,
        origin: &str,
    ) -> crate::Result<Arc<Self>> {
        let Blueprint { params, buffers, .. } = blueprint;
        let wire =
            float_of(config.precision.reduce).map_err(|error| error.context("the reduce dtype"))?;
        let engine = Arc::new(Self {
            fingerprint: agree_on_plan(mesh, &params, &units, origin)?,
            name: config.name.clone().unwrap_or("model".into()),
            mesh: mesh.clone(),
            wire,
            unit_names: units.iter().map(|unit| unit.name.clone()).collect(),
            param_by_id: params
                .iter()
                .enumerate()
                .map(|(at, param)| (param.whole.id(), at))
                .collect(),
            buffer_ids: buffers.values().map(Tensor::id).collect(),
            anchor: OnceLock::new(),
            scopes: Mutex::default(),
            residency: Mutex::new(Residency::new(params.len(), !config.no_prefetch)),
            usage: Mutex::new(Usage::new(&params, &units, config)),
            progress: Mutex::default(),
            params,
            buffers,
            units,
        });
        if engine.params.iter().any(Param::is_trainable) {
            let anchor = engine.make_anchor()?;
            engine.anchor.get_or_init(|| anchor);
        }
        Ok(engine)
    }

    /// candle lets two devices on one GPU mix, but the other one's stream would race with the gathers.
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

    pub fn fresh_core(&self) -> Result<Tensor> {
        crate::autograd::fresh_core(self.mesh.all().place())
    }

    /// The other ranks cannot go on without this one, so they are told at once why it cannot.
    pub fn ending_job_on_error<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        work().inspect_err(|error| self.mesh.all().abort(error))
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
        candle_core::Error::Msg(format!("in unit `{}`{cure}: {error}", self.units[unit].name))
    }
}

/// Fails unless every rank has built the same model, and returns a hash of it.
fn agree_on_plan(
    mesh: &Mesh,
    params: &[Param],
    units: &[UnitPlan],
    origin: &str,
) -> crate::Result<u64> {
    let mut lines = vec![origin.into(), format!("a shard size of {}", mesh.shard_group().size())];
    for unit in units {
        lines.push(format!(
            "unit `{}`{}",
            unit.name,
            if unit.checkpointed { ", checkpointed" } else { "" }
        ));
        lines.extend(unit.params.iter().map(|&at| {
            let Param { name, whole, .. } = &params[at];
            let frozen = if params[at].is_trainable() { "" } else { ", frozen" };
            format!("weight {at}, `{name}` {:?} {:?}{frozen}", whole.shape(), whole.dtype())
        }));
    }
    lines.push("the end of the model".into());
    let (all, plan) = (mesh.all(), lines.join("\n"));
    let first =
        all.broadcast_unsized("the plan of a sharded model", 0, false, plan.clone().into_bytes())?;
    if let Some((ours, theirs)) =
        plan.lines().zip(String::from_utf8_lossy(&first).lines()).find(|(a, b)| a != b)
    {
        let error =
            Error::Mismatch { rank: all.rank(), ours: ours.into(), peer: 0, theirs: theirs.into() };
        all.abort(&error);
        return Err(error);
    }
    all.barrier()?;
    Ok(crate::hash::stable_hash(first))
}
