//! Choosing the units of a model.

use std::collections::BTreeSet;
use std::sync::Arc;

use candle_core::{Result, Tensor};

use super::build::{ModelSpec, Role};
use super::config::{AutoWrap, Choice, ModuleInfo, Policy, Recompute};
use super::param::storage_address;
use super::unit::Unit;
use crate::error::refuse;

/// A model that says which of its [`Unit`]s gather their own weights.
///
/// ```
/// # use candle_fsdp::{FullyShard, Sharder, Unit};
/// # struct Block { attention: Unit<candle_nn::Linear> }
/// # struct Model { blocks: Vec<Unit<Block>> }
/// impl FullyShard for Model {
///     fn fully_shard(&self, sharder: &mut Sharder) -> candle_core::Result<()> {
///         for block in &self.blocks {
///             sharder.shard(&block.module().attention)?;
///             sharder.shard(block)?; // takes what its children left
///         }
///         Ok(()) // the root takes the rest
///     }
/// }
/// ```
pub trait FullyShard {
    /// Called once, after the constructor. It must make the same choices on every rank.
    fn fully_shard(&self, sharder: &mut Sharder) -> Result<()>;
}

/// For a model whose `&mut self` forward pass must keep its changes, where only `&self` is lent.
impl<M: FullyShard> FullyShard for std::cell::RefCell<M> {
    fn fully_shard(&self, sharder: &mut Sharder) -> Result<()> {
        self.try_borrow().map_err(candle_core::Error::msg)?.fully_shard(sharder)
    }
}

/// Collects the choices of [`FullyShard::fully_shard`].
pub struct Sharder<'a> {
    spec: &'a mut ModelSpec,
    /// The role of each of the spec's modules.
    roles: Vec<Role>,
}

impl<'a> Sharder<'a> {
    pub(super) fn new(spec: &'a mut ModelSpec) -> Self {
        let mut roles = vec![Role::default(); spec.modules.all.len()];
        roles[0].policy = Some(Policy::new());
        Self { spec, roles }
    }

    /// Makes `unit` gather its weights when it is called and free them afterwards, in the forward
    /// and in the backward pass. Its weights are those that its constructor asked for, less those of
    /// the sharded units inside it. The order of these calls does not matter.
    pub fn shard<M>(&mut self, unit: &Unit<M>) -> Result<()> {
        self.shard_with(unit, Policy::new())
    }

    /// [`shard`](Self::shard), with options that override those of the [`crate::ShardConfig`].
    pub fn shard_with<M>(&mut self, unit: &Unit<M>, policy: Policy) -> Result<()> {
        let module = self.find(unit)?;
        if self.roles[module].policy.replace(policy).is_some() {
            refuse!("unit `{}` is sharded twice", unit.name());
        }
        Ok(())
    }

    /// Shards what `rule` picks, among all that is not sharded yet.
    pub fn shard_by(&mut self, rule: &AutoWrap) -> Result<()> {
        let mut picked = 0;
        self.visit_children_first(|module, _, role| {
            if rule.picks(module) {
                role.policy.get_or_insert_default();
                picked += 1;
            }
        });
        if picked == 0 && matches!(rule.0, Choice::When(_)) {
            refuse!("the test of AutoWrap::when passes none of the model's units and layers");
        }
        Ok(())
    }

    /// Makes `unit` keep only its inputs, and run again in the backward pass, whatever the
    /// [`crate::ShardConfig`] says. It need not be sharded.
    pub fn checkpoint<M>(&mut self, unit: &Unit<M>) -> Result<()> {
        let module = self.find(unit)?;
        self.roles[module].checkpointed = true;
        Ok(())
    }

    /// Declares that `unit` also uses `weight`, which it got as a clone. A weight that it asks the
    /// `VarBuilder` for, or makes one of [`crate::nn`]'s linear or embedding layers of, needs no declaring.
    pub fn tie<M>(&mut self, weight: &Tensor, unit: &Unit<M>) -> Result<()> {
        self.tie_to(weight, self.find(unit)?)
    }

    /// Declares that the model's own forward pass also uses `weight`, which one of its units asked for.
    pub fn tie_to_root(&mut self, weight: &Tensor) -> Result<()> {
        self.tie_to(weight, 0)
    }

    fn tie_to(&mut self, weight: &Tensor, module: usize) -> Result<()> {
        let Some(weight) = self.spec.weight_of(weight) else {
            // An ignored weight is whole everywhere.
            if self
                .spec
                .buffers
                .values()
                .any(|buffer| storage_address(buffer) == storage_address(weight))
            {
                self.spec.modules.all[module].has_variable |= weight.track_op();
                return Ok(());
            }
            refuse!(
                "the tensor of shape {:?} to be tied is not a weight of this model",
                weight.shape()
            );
        };
        self.spec.modules.all[module].weights.push(weight);
        Ok(())
    }

    fn find<M>(&self, unit: &Unit<M>) -> Result<usize> {
        let modules = &self.spec.modules.all;
        match unit.place.filter(|at| {
            modules.get(*at).is_some_and(|module| Arc::ptr_eq(&module.binding, &unit.binding))
        }) {
            Some(module) => Ok(module),
            None => refuse!(
                "unit `{}` was not built from this model's VarBuilder, on the builder's thread",
                unit.name()
            ),
        }
    }

    /// Shows `visit` every module but the root, last to first, with whether it is a layer.
    fn visit_children_first(&mut self, mut visit: impl FnMut(&ModuleInfo, bool, &mut Role)) {
        let ModelSpec { modules, params, .. } = &*self.spec;
        let mut left_by_children = vec![0; modules.all.len()];
        for (at, module) in modules.all.iter().enumerate().skip(1).rev() {
            let weights: BTreeSet<&usize> = module.weights.iter().collect();
            let own =
                weights.into_iter().map(|weight| params[*weight].unsharded.elem_count()).sum();
            let unclaimed = own + left_by_children[at];
            visit(&module.info(own, unclaimed), module.is_layer, &mut self.roles[at]);
            if self.roles[at].policy.is_none() {
                left_by_children[module.parent] += unclaimed;
            }
        }
    }

    /// Marks the units that the config checkpoints, and returns each module's role.
    pub(super) fn finish(mut self) -> Result<Vec<Role>> {
        let Some(Recompute { when, every }) = self.spec.config.recompute.clone() else {
            return Ok(self.roles);
        };
        if every == 0 {
            refuse!("activation checkpointing cannot take every 0th unit");
        }
        let mut passes = Vec::new();
        match &when {
            Some(when) => {
                self.visit_children_first(|module, is_layer, _| {
                    passes.push(!is_layer && when.0(module))
                });
                passes.reverse();
            }
            None => passes = self.spec.blocks().split_off(1),
        }
        let roles = self.roles[1..].iter_mut().zip(passes);
        for (role, _) in roles.filter(|(_, passes)| *passes).step_by(every) {
            role.checkpointed = true;
        }
        if !self.roles.iter().any(|role| role.checkpointed) {
            let cause = if when.is_some() {
                "no unit passes its test"
            } else {
                "no unit has `Block` in its type's name, or has several layers and is numbered or repeated"
            };
            refuse!(
                "activation checkpointing is on, but {cause}; pick the units with \
                 ShardConfig::blocks, ShardConfig::activation_checkpointing_when or Sharder::checkpoint"
            );
        }
        Ok(self.roles)
    }
}
