//! Gathering a unit's weights before it runs, and freeing them afterwards.
//!
//! Every decision here follows from the order of calls alone, which all ranks share, so all start the
//! same gathers.

use std::collections::HashSet;
use std::sync::Arc;

use candle_core::Result;
use candle_fsdp_kernels::memory::ledger::{Purpose, Scope};

use super::call_stack::Pass;
use super::gathered::{GatheredWeights, Origin};
use super::plan::ModelPlan;
use super::prefetch::Prefetcher;
use super::reducer::{GradMode, GradSync};
use super::store::ParamStore;
use crate::comm::{Gathering, TransferOptions, Weight};
use crate::shard::config::{BackwardPrefetch, KeepAfterBackward, Reshard, ResolvedPolicy};

/// By default, prefetch goes on past units that come to fewer bytes than this, such as a block's own norms.
const SMALL: usize = 4 << 20;
/// By default, at most this many units are gathered ahead.
const MAX_AHEAD: usize = 3;
/// Prefetch looks past at most this many units that need no gather.
const MAX_PASSED: usize = 16;

pub(crate) struct Unsharder {
    plan: Arc<ModelPlan>,
    store: Arc<ParamStore>,
    gathered: GatheredWeights,
    prefetcher: Prefetcher<Fetch>,
    counts: Counts,
}

/// One all-gather on its way.
struct Fetch {
    params: Vec<usize>,
    /// Whether it gathers the slices of `Reshard::ToGroupOf`, and not the shards.
    from_parts: bool,
    /// Whether other ranks take part.
    among_ranks: bool,
    gathering: Gathering,
}

/// The figures that `Stats` shows.
#[derive(Clone, Copy, Default)]
pub(crate) struct Counts {
    pub gathers: usize,
    pub prefetched: usize,
    pub bytes: usize,
    pub peak_bytes: usize,
}

/// What a unit has just done.
#[derive(Clone, Copy)]
pub(crate) enum After {
    Forward { backward_follows: bool },
    Backward,
}

impl Unsharder {
    pub fn new(plan: Arc<ModelPlan>, store: Arc<ParamStore>, budget: usize) -> Self {
        let gathered = GatheredWeights::new(&store.params, &plan.units, budget);
        Self { plan, store, gathered, prefetcher: Prefetcher::new(), counts: Counts::default() }
    }

    pub fn counts(&self) -> Counts {
        Counts { bytes: self.gathered.bytes, ..self.counts }
    }

    pub fn begin_pass(&mut self, pass: Pass) {
        self.prefetcher.begin(pass);
    }

    pub fn end_pass(&mut self, pass: Pass) {
        self.prefetcher.end(pass);
    }

    /// Marks the kept copies of trainable weights as stale, so that the next forward pass gathers them again.
    pub fn expire(&mut self) {
        self.gathered.epoch += 1;
    }

    /// Gives the unit's weights their data, until a matching [`Self::reshard`].
    pub fn unshard(&mut self, unit: usize, pass: Option<Pass>) -> Result<()> {
        let _scope = Scope::of(Purpose::Gathered);
        let policy = &self.plan.units[unit].policy;
        let ahead = match (pass, policy.backward_prefetch) {
            (Some(Pass::Backward(_)), BackwardPrefetch::Before) => None,
            (Some(Pass::Backward(_)), _) => Some(0),
            _ => policy.forward_prefetch,
        };
        self.fetch(unit, pass, ahead)?;
        for &at in &self.plan.units[unit].params {
            self.gathered.put_in_model(at, &self.store.params[at])?;
            self.gathered.weights[at].users += 1;
        }
        Ok(())
    }

    pub fn reshard(
        &mut self,
        unit: usize,
        after: After,
        pass: Option<Pass>,
        mode: GradMode,
    ) -> Result<()> {
        let _scope = Scope::of(Purpose::Gathered);
        let plan = &self.plan.units[unit];
        for &at in &plan.params {
            self.gathered.weights[at].users -= 1;
            let reshard = self.resharding(at, &plan.policy, after, mode);
            self.gathered.put_away(at, &self.store.params[at], reshard)?;
        }
        if matches!(after, After::Backward)
            && plan.policy.backward_prefetch == BackwardPrefetch::After
        {
            self.prefetch(HashSet::new(), pass, None)?;
        }
        Ok(())
    }

    /// Frees what was kept for a backward pass that has ended, or for more micro-batches that are not coming.
    /// Once gradients have been `handed_out` a step follows, so `Unit::unshard` then ends too.
    pub fn free_after_backward(&mut self, handed_out: bool, mode: GradMode) -> Result<()> {
        let after =
            if handed_out { After::Forward { backward_follows: false } } else { After::Backward };
        for (at, param) in self.store.params.iter().enumerate() {
            self.gathered.weights[at].pinned &= !(handed_out && param.is_trainable());
            let reshard = self.resharding(at, &param.policy, after, mode);
            self.gathered.put_away(at, param, reshard)?;
        }
        Ok(())
    }

    /// Gives a unit's weights their data, outside any pass, until [`Self::free`].
    pub fn pin(&mut self, unit: usize) -> Result<()> {
        for &at in &self.plan.units[unit].params {
            self.gathered.weights[at].pinned = true;
        }
        self.fetch(unit, None, Some(0))?;
        let mut params = self.plan.units[unit].params.iter();
        params.try_for_each(|at| self.gathered.put_in_model(*at, &self.store.params[*at]))
    }

    /// Drops any copy of a weight, whatever kept it.
    pub fn free(&mut self, at: usize) -> Result<()> {
        self.gathered.weights[at].pinned = false;
        self.gathered.put_away(at, &self.store.params[at], Reshard::Always)
    }

    /// How much of a weight is kept after its unit has run.
    fn resharding(
        &self,
        at: usize,
        policy: &ResolvedPolicy,
        after: After,
        mode: GradMode,
    ) -> Reshard {
        let budgeted = self.gathered.weights[at].budgeted;
        let stays = match after {
            _ if budgeted && !self.store.params[at].is_trainable() => true,
            After::Forward { backward_follows: true } if !budgeted => return policy.after_forward,
            After::Forward { backward_follows } => backward_follows,
            After::Backward => match policy.after_backward {
                _ if !mode.keeps_gradients() => false,
                KeepAfterBackward::WhileAccumulating => true,
                KeepAfterBackward::WithoutSync if mode.sync == GradSync::None => true,
                _ => budgeted,
            },
        };
        if stays { Reshard::Never } else { Reshard::Always }
    }

    /// Gathers what the unit lacks, and queues behind that the gathers of the next `ahead` units.
    fn fetch(&mut self, unit: usize, pass: Option<Pass>, ahead: Option<usize>) -> Result<()> {
        let in_use = HashSet::from_iter(self.plan.units[unit].params.iter().copied());
        if in_use.is_empty() {
            return Ok(());
        }
        let mut fetches = pass.map_or(Vec::new(), |_| self.prefetcher.arrive_at(unit));
        self.counts.prefetched += fetches.iter().filter(|fetch| fetch.among_ranks).count();
        let coming = fetches.iter().flat_map(|fetch| &fetch.params).copied().collect();
        fetches.extend(self.start_fetches(unit, pass, &coming)?);
        let arriving = self.prefetch(in_use, pass, ahead)?;
        let _span = (!fetches.is_empty()).then(|| self.plan.span("wait for the weights of", unit));
        for Fetch { params, from_parts, gathering, .. } in fetches {
            for (at, joined) in params.into_iter().zip(gathering.wait()?) {
                let param = &self.store.params[at];
                let unsharded =
                    if from_parts { joined } else { param.layout.local().whole_from(joined)? };
                self.gathered.receive(at, param, pass, unsharded);
            }
        }
        self.counts.peak_bytes = self.counts.peak_bytes.max(self.gathered.bytes + arriving);
        Ok(())
    }

    /// Sees to it that the next `ahead` units that need a gather have one started, and returns the bytes of those
    /// gathers. They leave out the weights that are `coming` already. With `None`, the units' sizes decide how many.
    fn prefetch(
        &mut self,
        mut coming: HashSet<usize>,
        pass: Option<Pass>,
        ahead: Option<usize>,
    ) -> Result<usize> {
        let (limit, enough) = ahead.map_or((MAX_AHEAD, SMALL), |units| (units, usize::MAX));
        let (mut started, mut bytes) = (0, 0);
        for at in 0..self.prefetcher.expected.len().min(limit.saturating_add(MAX_PASSED)) {
            let (unit, fetches) = &self.prefetcher.expected[at];
            if fetches.is_empty() && started < limit && bytes < enough {
                self.prefetcher.expected[at].1 = self.start_fetches(*unit, pass, &coming)?;
            }
            let fetches = &self.prefetcher.expected[at].1;
            started += usize::from(!fetches.is_empty());
            for &param in fetches.iter().flat_map(|fetch| &fetch.params) {
                coming.insert(param);
                bytes += self.store.params[param].unsharded_bytes();
            }
        }
        Ok(bytes)
    }

    /// Starts one gather for each group of ranks that holds some of what the unit lacks and is not `coming`.
    fn start_fetches(
        &mut self,
        unit: usize,
        pass: Option<Pass>,
        coming: &HashSet<usize>,
    ) -> Result<Vec<Fetch>> {
        let wanted = self.plan.units[unit].params.iter().filter(|at| !coming.contains(at));
        let lacking = wanted.filter_map(|&at| {
            let param = &self.store.params[at];
            let (layout, float) = (param.layout.local(), param.compute_dtype);
            Some(match self.gathered.origin(at, param, pass)? {
                Origin::Shards => {
                    let (shard, options) =
                        (param.shard.as_tensor(), param.policy.transfer_options());
                    let piece = layout.piece(shard.clone(), float, options);
                    (at, layout.mesh.shard_group(), false, Weight { code: param.code, ..piece })
                }
                Origin::Parts(part, group) => {
                    // Parts are on the device, and in fp8 they have been rounded once already.
                    let transfer_options = TransferOptions::default();
                    let len = param.unsharded.elem_count();
                    (
                        at,
                        group,
                        true,
                        Weight { shard: part.clone(), len, float, code: None, transfer_options },
                    )
                }
            })
        });
        let batches = self.plan.fused(lacking, |(_, group, from_parts, _)| {
            (group.members().ranks.clone(), *from_parts)
        });
        let mut fetches = Vec::new();
        for batch in batches {
            let (first, group, from_parts, _) = batch[0];
            let (params, weights) =
                batch.into_iter().map(|(at, _, _, weight)| (at, weight)).unzip();
            let gathering =
                group.start_gather(self.plan.describe(unit, &self.store.params[first]), weights)?;
            fetches.push(Fetch { params, from_parts, among_ranks: group.size() > 1, gathering });
        }
        self.counts.gathers += fetches.iter().filter(|fetch| fetch.among_ranks).count();
        Ok(fetches)
    }
}
