//! Choosing the units of a model, and working out which weights each one gathers.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use candle_core::{Result, Tensor};

use super::blueprint::Blueprint;
use super::unit::Binding;
use super::{ShardConfig, Unit};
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

/// Collects the choices of [`FullyShard::fully_shard`].
pub struct Sharder<'a> {
    blueprint: &'a Blueprint,
    config: &'a ShardConfig,
    chosen: Vec<Chosen>,
    tied_to_root: BTreeSet<usize>,
}

struct Chosen {
    name: String,
    requests: Range<usize>,
    binding: Arc<OnceLock<Binding>>,
    checkpointed: bool,
    tied: Vec<usize>,
}

/// A unit as the engine sees it.
pub(super) struct UnitPlan {
    pub name: String,
    /// The weights that it gathers, in the order of their names.
    pub params: Vec<usize>,
    /// Those and the weights of the units inside it.
    pub subtree: Vec<usize>,
    /// Whether any of `subtree` is trainable.
    pub trains: bool,
    pub checkpointed: bool,
    pub may_ignore_inputs: bool,
}

impl<'a> Sharder<'a> {
    pub(super) fn new(blueprint: &'a Blueprint, config: &'a ShardConfig) -> Self {
        Self { blueprint, config, chosen: Vec::new(), tied_to_root: BTreeSet::new() }
    }

    /// Makes `unit` gather its weights when it is called and free them afterwards, in the forward
    /// and in the backward pass. Its weights are those that its constructor asked for, less those of
    /// the sharded units inside it. The order of these calls does not matter.
    pub fn shard<M>(&mut self, unit: &Unit<M>) -> Result<()> {
        let name = unit.name();
        let Some(span) = unit.span.as_ref().filter(|span| span.of.is(&self.blueprint.requests))
        else {
            refuse!(
                "unit `{name}` was not built from this model's VarBuilder, on the builder's thread"
            );
        };
        if self.find(unit).is_ok() {
            refuse!("unit `{name}` is sharded twice");
        }
        let path = std::any::type_name::<M>().split('<').next().unwrap_or_default();
        let is_block = path.rsplit("::").next().is_some_and(|name| name.contains("Block"));
        self.chosen.push(Chosen {
            name: name.into(),
            requests: span.range.clone(),
            binding: unit.binding.clone(),
            checkpointed: is_block && self.config.activation_checkpointing,
            tied: Vec::new(),
        });
        Ok(())
    }

    /// Makes a sharded `unit` keep only its inputs, and run again in the backward pass, whatever the
    /// [`ShardConfig`] says.
    pub fn checkpoint<M>(&mut self, unit: &Unit<M>) -> Result<()> {
        self.find(unit)?.checkpointed = true;
        Ok(())
    }

    /// Declares that a sharded `unit` also uses `weight`, which it got as a clone. A weight that both
    /// units ask the `VarBuilder` for by name needs no declaring.
    pub fn tie<M>(&mut self, weight: &Tensor, unit: &Unit<M>) -> Result<()> {
        let param = self.param_of(weight)?;
        self.find(unit)?.tied.push(param);
        Ok(())
    }

    /// Declares that the model's own forward pass also uses `weight`, which one of its units asked for.
    pub fn tie_to_root(&mut self, weight: &Tensor) -> Result<()> {
        self.tied_to_root.insert(self.param_of(weight)?);
        Ok(())
    }

    fn find<M>(&mut self, unit: &Unit<M>) -> Result<&mut Chosen> {
        match self.chosen.iter_mut().rfind(|chosen| Arc::ptr_eq(&chosen.binding, &unit.binding)) {
            Some(chosen) => Ok(chosen),
            None => refuse!("unit `{}` must be sharded first", unit.name()),
        }
    }

    fn param_of(&self, weight: &Tensor) -> Result<usize> {
        match self.blueprint.params.iter().position(|param| param.shares_memory_with(weight)) {
            Some(param) => Ok(param),
            None => refuse!(
                "the tensor of shape {:?} to be tied is not a weight of this model",
                weight.shape()
            ),
        }
    }

    /// The plan of every unit, and where its binding goes. The root comes last.
    pub(super) fn finish(
        mut self,
        root: Arc<OnceLock<Binding>>,
    ) -> Result<Vec<(UnitPlan, Arc<OnceLock<Binding>>)>> {
        if self.config.activation_checkpointing && !self.chosen.iter().any(|unit| unit.checkpointed)
        {
            refuse!(
                "activation checkpointing is on, but no sharded unit's type has `Block` in its name; \
                 pick the units with Sharder::checkpoint"
            );
        }
        let (params, requests) = (&self.blueprint.params, self.blueprint.requests.params());
        let tied = std::mem::take(&mut self.tied_to_root).into_iter().collect();
        self.chosen.push(Chosen {
            name: ROOT.into(),
            requests: 0..requests.len(),
            binding: root,
            checkpointed: false,
            tied,
        });
        self.check_patterns()?;

        // Spans nest, so going from the shortest gives each request to the innermost unit around it.
        let mut inside_out: Vec<usize> = (0..self.chosen.len()).collect();
        inside_out.sort_by_key(|unit| self.chosen[*unit].requests.len());
        let mut claimed = vec![false; requests.len()];
        let mut owned: Vec<Vec<usize>> = self.chosen.iter().map(|unit| unit.tied.clone()).collect();
        for unit in inside_out {
            let unclaimed = self.chosen[unit]
                .requests
                .clone()
                .filter(|at| !std::mem::replace(&mut claimed[*at], true));
            owned[unit].extend(unclaimed.map(|at| requests[at]));
        }
        let ties: Vec<_> = self
            .chosen
            .iter()
            .flat_map(|unit| unit.tied.iter().map(|param| (unit.requests.clone(), *param)))
            .collect();
        let plan = |(unit, mut own): (Chosen, Vec<usize>)| {
            own.sort_by_key(|param| &params[*param].name);
            own.dedup();
            let inner_ties = ties.iter().filter(|(span, _)| {
                unit.requests.start <= span.start && span.end <= unit.requests.end
            });
            let subtree: Vec<usize> = requests[unit.requests.clone()]
                .iter()
                .chain(inner_ties.map(|(_, param)| param))
                .copied()
                .collect();
            let plan = UnitPlan {
                trains: subtree.iter().any(|param| params[*param].is_trainable()),
                may_ignore_inputs: self.config.possibly_unused.matches(&unit.name),
                name: unit.name,
                params: own,
                subtree,
                checkpointed: unit.checkpointed,
            };
            (plan, unit.binding)
        };
        Ok(self.chosen.into_iter().zip(owned).map(plan).collect())
    }

    fn check_patterns(&self) -> Result<()> {
        let weights: Vec<&str> = self.blueprint.params.iter().map(|param| &*param.name).collect();
        let buffers: Vec<&str> = self.blueprint.buffers.keys().map(|name| &**name).collect();
        let units: Vec<&str> = self.chosen.iter().map(|unit| &*unit.name).collect();
        let options = [
            ("freeze", &self.config.frozen, weights.clone()),
            ("keep_f32", &self.config.kept_f32, [&*weights, &buffers].concat()),
            ("buffer", &self.config.buffers, buffers),
            ("possibly_unused", &self.config.possibly_unused, [weights, units].concat()),
        ];
        for (option, patterns, names) in options {
            if let Some(pattern) = patterns.idle(&names) {
                refuse!(
                    "the pattern `{pattern}` of ShardConfig::{option} matches nothing; it must cover a whole name"
                );
            }
        }
        Ok(())
    }
}

/// The name of the unit that is the whole model.
pub(super) const ROOT: &str = "root";
