//! Reaching a unit's whole weights outside its calls.

use std::collections::BTreeMap;

use candle_core::{Device, Tensor};

use super::Unit;
use super::runtime::{Engine, UnitPlan};
use crate::error::{Error, Result};

/// Every rank must make each of these calls, outside any call of the model.
impl<M> Unit<M> {
    /// Gathers this unit's own weights, and leaves them in [`module`](Self::module) for any number of
    /// calls. That lasts until [`reshard`](Self::reshard) or, for trainable weights, until their gradients
    /// are next handed out. A change to their shards meanwhile is not seen, and a use outside the
    /// unit's calls gives them no gradient.
    pub fn unshard(&self) -> Result<()> {
        self.if_sharded(|engine, plan| engine.pin(plan.units.clone().take(1)))
    }

    /// [`unshard`](Self::unshard), for the units inside it too.
    pub fn unshard_all(&self) -> Result<()> {
        self.if_sharded(|engine, plan| engine.pin(plan.units.clone()))
    }

    /// Frees what is gathered of this unit's own weights, whatever kept it.
    pub fn reshard(&self) -> Result<()> {
        self.if_sharded(|engine, plan| engine.free(plan.params.iter().copied()))
    }

    /// [`reshard`](Self::reshard), for the units inside it too.
    pub fn reshard_all(&self) -> Result<()> {
        self.if_sharded(|engine, plan| engine.free(plan.subtree.iter().copied()))
    }

    /// Shows `read` the whole master of every weight inside the unit, in f32 and by name. All are in
    /// memory at once; [`crate::Sharded::full_tensor`] fetches one.
    pub fn with_full_weights<T>(
        &self,
        read: impl FnOnce(&BTreeMap<String, Tensor>) -> Result<T>,
    ) -> Result<T> {
        let (engine, plan) = self.bound()?;
        read(&full_weights(engine, plan)?)
    }

    /// As [`with_full_weights`](Self::with_full_weights), but `edit` may replace the tensors, and rank 0's are written back to the shards. If it
    /// fails on any rank, nothing is written and all return an error.
    pub fn edit_full_weights<T>(
        &self,
        edit: impl FnOnce(&mut BTreeMap<String, Tensor>) -> Result<T>,
    ) -> Result<T> {
        let (engine, plan) = self.bound()?;
        let (mut weights, all) = (full_weights(engine, plan)?, engine.plan.mesh.all());
        let outcome =
            edit(&mut weights).and_then(|value| check_edit(engine, plan, &weights).map(|()| value));
        let failures = all
            .all_gather(&Tensor::new(u8::from(outcome.is_err()), &Device::Cpu)?)?
            .to_vec1::<u8>()?;
        let value = outcome?;
        if let Some(rank) = failures.iter().position(|failed| *failed != 0) {
            return Err(Error::Invalid(format!(
                "rank {rank} could not edit unit `{}`, so no weight was changed",
                plan.name
            )));
        }
        engine.free(plan.subtree.iter().copied())?;
        for param in plan.subtree.iter().map(|at| &engine.store.params[*at]) {
            let own = weights.remove(&param.name).filter(|_| all.rank() == 0);
            param.fill(0, &param.layout.own_region().cut(&all.broadcast(own.as_ref(), 0)?)?)?;
            param.mark_changed();
        }
        Ok(value)
    }

    /// Runs `work`, unless the model is not sharded: its weights are then always whole.
    fn if_sharded(
        &self,
        work: impl FnOnce(&Engine, &UnitPlan) -> candle_core::Result<()>,
    ) -> Result<()> {
        if self.place.is_none() && self.binding.get().is_none() {
            return Ok(());
        }
        let (engine, plan) = self.bound()?;
        Ok(work(engine, plan)?)
    }

    fn bound(&self) -> Result<(&Engine, &UnitPlan)> {
        match self.binding.get() {
            Some(binding) => Ok((&binding.engine, binding.plan())),
            None => Err(Error::Invalid(format!(
                "unit `{}` is not sharded, so it has no weights of its own to gather",
                self.name()
            ))),
        }
    }
}

fn full_weights(engine: &Engine, plan: &UnitPlan) -> Result<BTreeMap<String, Tensor>> {
    engine.state().calls.check_outside_calls("gather its master weights")?;
    let params = plan.subtree.iter().map(|at| &engine.store.params[*at]);
    params.map(|param| Ok((param.name.clone(), param.gather()?))).collect()
}

fn check_edit(engine: &Engine, plan: &UnitPlan, weights: &BTreeMap<String, Tensor>) -> Result<()> {
    let params = || plan.subtree.iter().map(|at| &engine.store.params[*at]);
    for param in params() {
        let found = weights.get(&param.name).map(|weight| (weight.shape(), weight.dtype()));
        if !found.is_some_and(|(shape, dtype)| {
            *shape == param.layout.shape && crate::memory::float_of(dtype).is_ok()
        }) {
            return Err(Error::Invalid(format!(
                "`{}` must stay floats of shape {:?}, but was left as {found:?}",
                param.name, param.layout.shape
            )));
        }
    }
    match weights.keys().find(|name| {
        weights.len() > plan.subtree.len() && !params().any(|param| param.name == **name)
    }) {
        Some(name) => Err(Error::Invalid(format!("unit `{}` has no weight `{name}`", plan.name))),
        None => Ok(()),
    }
}
