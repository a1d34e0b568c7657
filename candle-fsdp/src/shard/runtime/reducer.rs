//! From a rank's full gradients to shards of their mean over the ranks.

use std::collections::HashSet;
use std::sync::Arc;

use candle_core::Result;
use candle_fsdp_kernels as kernels;
use candle_fsdp_kernels::memory::ledger::{self, Purpose, Scope};

use super::plan::ModelPlan;
use super::store::ParamStore;
use crate::comm::Gradient;
use crate::memory::Buffer;
use crate::shard::param::{Gradients, Param};

pub(crate) struct GradReducer {
    plan: Arc<ModelPlan>,
    store: Arc<ParamStore>,
    pub guards: GuardCounts,
    /// Whether the running backward is that of `Sharded::accumulate`.
    pub accumulating: bool,
    /// Whether a backward has left gradients that have not been handed out yet.
    pub holds_gradients: bool,
    /// How many reductions have been started with other ranks.
    pub reductions: usize,
    /// The weights whose gradients have not been reduced over the whole mesh.
    deferred: HashSet<usize>,
}

/// How many guards of each kind are alive. Counting lets them be dropped in any order.
#[derive(Default)]
pub(crate) struct GuardCounts {
    pub no_sync: u32,
    pub defer_all_reduce: u32,
    pub frozen: u32,
}

/// How far a backward pass reduces its gradients.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GradSync {
    Full,
    /// The reduce-scatter runs, and the all-reduce between replicas is deferred.
    ShardGroup,
    None,
}

/// What the running backward pass does with its gradients.
#[derive(Clone, Copy)]
pub(crate) struct GradMode {
    pub sync: GradSync,
    pub accumulating: bool,
}

impl GradMode {
    /// Whether the gradients stay in the model, as more micro-batches may follow.
    pub fn keeps_gradients(self) -> bool {
        self.accumulating || self.sync != GradSync::Full
    }
}

impl GradReducer {
    pub fn new(plan: Arc<ModelPlan>, store: Arc<ParamStore>) -> Self {
        let (guards, deferred) = Default::default();
        Self {
            plan,
            store,
            guards,
            accumulating: false,
            holds_gradients: false,
            reductions: 0,
            deferred,
        }
    }

    pub fn mode(&self) -> GradMode {
        let sync = match (self.guards.no_sync, self.guards.defer_all_reduce) {
            (0, 0) => GradSync::Full,
            (0, _) => GradSync::ShardGroup,
            _ => GradSync::None,
        };
        GradMode { sync, accumulating: self.accumulating }
    }

    /// After a unit's backward, starts as much of its reduction as is not deferred.
    pub fn reduce(&mut self, unit: usize) -> Result<()> {
        let params = self.plan.units[unit].params.iter().copied();
        let trainable = params.filter(|at| self.store.params[*at].is_trainable()).collect();
        self.start(unit, trainable, self.mode().sync)
    }

    /// Starts what was deferred, for the units that have had no backward since. Returns whether there was any.
    pub fn reduce_deferred(&mut self) -> Result<bool> {
        if self.deferred.is_empty() {
            return Ok(false);
        }
        for unit in 0..self.plan.units.len() {
            let params = self.plan.units[unit].params.iter().copied();
            let deferred = params.filter(|at| self.deferred.contains(at)).collect();
            self.start(unit, deferred, GradSync::Full)?;
        }
        Ok(true)
    }

    /// Each of `params` takes part whether or not this rank used it, so that all ranks send the same sizes.
    fn start(&mut self, unit: usize, params: Vec<usize>, sync: GradSync) -> Result<()> {
        let _scope = Scope::of_reduction();
        for at in &params {
            match sync {
                GradSync::Full => self.deferred.remove(at),
                _ => self.deferred.insert(*at),
            };
        }
        if sync == GradSync::None {
            return Ok(());
        }
        let policy = &self.plan.units[unit].policy;
        let ranks = |param: &&Param| {
            let mesh = &param.layout.local().mesh;
            [mesh.shard_group(), mesh.all()].map(|group| group.members().ranks.clone())
        };
        for batch in self.plan.fused(params.into_iter().map(|at| &self.store.params[at]), ranks) {
            let mesh = &batch[0].layout.local().mesh;
            let (mesh, divisor) = match sync {
                GradSync::Full => (mesh.clone(), policy.divisor),
                _ => (mesh.without_replicas(), 1.),
            };
            let terms =
                batch.iter().filter_map(|param| Some(term(param, param.gradient.as_ref()?, sync)));
            let (name, terms) = (self.plan.describe(unit, batch[0]), terms.collect::<Result<_>>()?);
            mesh.start_reduce(&name, policy.reduce_dtype, divisor, terms)?;
            self.reductions += usize::from(mesh.all().size() > 1);
            if self.plan.unfused {
                mesh.all().finish_reductions()?;
            }
        }
        Ok(())
    }
}

/// This rank's term of a reduction, and where its share of the sum goes.
fn term(param: &Param, sums: &Gradients, sync: GradSync) -> Result<Gradient> {
    let whole =
        sums.unsharded.take()?.inspect(|whole| ledger::rebook(whole.input(), Purpose::Gradients));
    let mut whole = whole.map(|whole| param.layout.local().joined_from(whole)).transpose()?;
    let transfer_options = param.policy.transfer_options();
    if sync != GradSync::Full {
        return Ok(Gradient { unsharded: whole, shard: sums.partial.clone(), transfer_options });
    }
    // What the shard group has summed so far rides along in this rank's own part of its term.
    if let Some(partial) = sums.partial.take()? {
        let partial = partial.uploaded_to(sums.unsharded.place())?;
        let (len, member) =
            (param.layout.local().joined_len(), param.layout.local().mesh.shard_group().rank());
        let own = len.min(member * partial.len())..len.min((member + 1) * partial.len());
        let mut joined = whole.map_or_else(|| Buffer::zeros(partial.place(), len), Ok)?;
        kernels::copy(partial.input().slice(0..own.len()), joined.output(true).narrow(own))?;
        whole = Some(joined);
    }
    Ok(Gradient { unsharded: whole, shard: sums.shard.clone(), transfer_options })
}
