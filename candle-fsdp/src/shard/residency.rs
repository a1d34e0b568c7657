//! Which weights are gathered now.
//!
//! Every decision here follows from the order of calls alone, which all ranks share, so all start the
//! same gathers. A weight that is kept for later is taken out of the model meanwhile, so a stray use of it
//! fails under every policy.

use candle_core::{Result, Tensor};
use candle_fsdp_kernels as kernels;
use candle_fsdp_kernels::memory::ledger::{Purpose, Scope};

use super::Param;
use super::backward::Sync;
use super::config::{BackwardPrefetch, Kept, Reshard, Rules};
use super::engine::Engine;
use super::plan::UnitPlan;
use super::prefetch::{Pass, Prefetcher};
use crate::comm::Group;
use crate::error::refuse;
use crate::memory::{Buffer, swap_storage};

#[derive(Default)]
pub(super) struct Residency {
    weights: Vec<State>,
    /// Goes up whenever a trainable shard may have changed. `Var::set` tells nobody, so that is before
    /// every outermost call, unless gradients are being accumulated.
    epoch: u64,
    pub pass: Option<Pass>,
    pub prefetcher: Prefetcher,
    pub counts: Counts,
}

#[derive(Default)]
struct State {
    copy: Copy,
    /// When the copy was made.
    epoch: u64,
    /// How many running units use it.
    users: u32,
    /// By `Unit::unshard`.
    pinned: bool,
    /// Within `ShardConfig::gathered_budget`.
    budgeted: bool,
}

/// What a rank has of a weight, beside its shard.
#[derive(Default)]
enum Copy {
    #[default]
    None,
    InModel,
    /// The model has the shard's own memory.
    Lent,
    Aside(Buffer),
    /// Its part, among a few ranks that hold one copy.
    Part(Tensor, Group),
}

#[derive(Clone, Copy, Default)]
pub(super) struct Counts {
    pub gathers: usize,
    pub prefetched: usize,
    pub bytes: usize,
    pub peak_bytes: usize,
}

/// What a unit has just done.
#[derive(Clone, Copy)]
pub(super) enum After {
    Forward { backward_follows: bool },
    Backward,
}

/// Where a weight must come from before it is used.
pub(super) enum Origin<'a> {
    Shards,
    Parts(&'a Tensor, &'a Group),
}

impl Residency {
    pub fn new(params: &[Param], units: &[UnitPlan], mut budget: usize) -> Self {
        let mut weights: Vec<State> = params.iter().map(|_| State::default()).collect();
        // Frozen weights save every gather, and trainable ones at most the second.
        for (trainable, unit) in
            [false, true].into_iter().flat_map(|kind| units.iter().map(move |unit| (kind, unit)))
        {
            let gains = |at: &usize| {
                params[*at].is_trainable() == trainable
                    && !params[*at].can_be_lent()
                    && !weights[*at].budgeted
            };
            let part: Vec<usize> = unit.params.iter().copied().filter(gains).collect();
            if let Some(left) =
                budget.checked_sub(part.iter().map(|at| params[*at].whole_bytes()).sum())
            {
                part.into_iter().for_each(|at| weights[at].budgeted = true);
                budget = left;
            }
        }
        Self { weights, ..Self::default() }
    }

    /// `None` if it needs no gather.
    pub fn origin(&self, at: usize, param: &Param) -> Option<Origin<'_>> {
        let state = &self.weights[at];
        // A backward pass wants the weights that its forward pass had.
        let is_current = state.epoch == self.epoch
            || !param.is_trainable()
            || matches!(self.pass, Some(Pass::Backward(_)));
        match &state.copy {
            Copy::InModel | Copy::Lent => None,
            Copy::Aside(_) if is_current => None,
            Copy::Part(part, group) if is_current => Some(Origin::Parts(part, group)),
            _ if param.can_be_lent() && !state.pinned => None,
            _ => Some(Origin::Shards),
        }
    }

    /// Takes in a weight that has arrived.
    pub fn receive(&mut self, at: usize, param: &Param, whole: Buffer) {
        if self.origin(at, param).is_some() {
            self.weights[at].epoch = self.epoch;
            self.replace(at, param, Copy::Aside(whole));
        }
    }

    fn replace(&mut self, at: usize, param: &Param, copy: Copy) -> Copy {
        let bytes = |copy: &Copy| match copy {
            Copy::None | Copy::Lent => 0,
            Copy::InModel | Copy::Aside(_) => param.whole_bytes(),
            Copy::Part(part, _) => part.elem_count() * param.compute_dtype.size(),
        };
        self.counts.bytes = self.counts.bytes + bytes(&copy) - bytes(&self.weights[at].copy);
        std::mem::replace(&mut self.weights[at].copy, copy)
    }

    fn put_in_model(&mut self, at: usize, param: &Param) -> Result<()> {
        match self.replace(at, param, Copy::InModel) {
            Copy::InModel => return Ok(()),
            Copy::Aside(whole) => return param.put_in(whole),
            Copy::Lent => {}
            Copy::None | Copy::Part(..) => param.put_in(Buffer::take_from(&param.shard)?)?,
        }
        self.replace(at, param, Copy::Lent);
        Ok(())
    }

    /// Keeps as much of a weight as `reshard` says, unless it is in use.
    fn put_away(&mut self, at: usize, param: &Param, reshard: Reshard) -> Result<()> {
        let state = &self.weights[at];
        if state.users > 0 || state.pinned && matches!(state.copy, Copy::InModel) {
            return Ok(());
        }
        let (shards, whole) = match self.replace(at, param, Copy::None) {
            Copy::Lent => {
                return swap_storage(&param.shard, param.take_out()?.into_storage()).map(drop);
            }
            Copy::InModel => (param.layout.local().mesh.shard_group(), param.take_out()?),
            kept if reshard == Reshard::Never => {
                self.replace(at, param, kept);
                return Ok(());
            }
            _ => return Ok(()),
        };
        let copy = match reshard {
            _ if param.can_be_lent() => Copy::None,
            Reshard::Never => Copy::Aside(whole),
            Reshard::ToGroupOf(size)
                if shards.size() > size && shards.size().is_multiple_of(size) =>
            {
                let group = shards.strided(shards.rank() - shards.rank() % size, 1, size);
                Copy::Part(part_of(&whole, &group)?, group)
            }
            _ => Copy::None,
        };
        self.replace(at, param, copy);
        Ok(())
    }
}

/// This member's equal part, padded with zeros.
fn part_of(whole: &Buffer, group: &Group) -> Result<Tensor> {
    let len = whole.len().div_ceil(group.size());
    let [start, end] = [group.rank(), group.rank() + 1].map(|member| whole.len().min(member * len));
    let part = Buffer::filled(whole.place(), whole.float(), len, |mut part| {
        kernels::clear(part.slice(end - start..len))?;
        kernels::copy(whole.input().slice(start..end), part.narrow(0..end - start))
    })?;
    Ok(part.into_tensor(len))
}

impl Engine {
    /// Runs the forward or the backward of an outermost call.
    pub fn in_pass<T>(
        &self,
        pass: Option<Pass>,
        trains: bool,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let Some(pass) = pass else { return work() };
        if let Pass::Forward { .. } = pass {
            self.suspect_shards();
        }
        {
            let residency = &mut *self.residency.lock();
            residency.pass = Some(pass);
            residency.prefetcher.begin(pass);
        }
        self.gradients_wanted.set(trains);
        let result = work();
        self.gradients_wanted.set(false);
        let residency = &mut *self.residency.lock();
        residency.pass = None;
        residency.prefetcher.end(pass);
        result
    }

    pub fn suspect_shards(&self) {
        let is_accumulating = self.progress.lock().holds_gradients;
        self.residency.lock().epoch += u64::from(!is_accumulating);
    }

    /// Gives the unit's weights their data, until a matching [`Self::reshard`].
    pub fn unshard(&self, unit: usize) -> Result<()> {
        let _scope = Scope::of(Purpose::Gathered);
        let (residency, plan) = (&mut *self.residency.lock(), &self.units[unit]);
        let ahead = match (residency.pass, plan.rules.backward_prefetch) {
            (Some(Pass::Backward(_)), BackwardPrefetch::Before) => None,
            (Some(Pass::Backward(_)), _) => Some(0),
            _ => plan.rules.forward_prefetch,
        };
        self.fetch(residency, unit, ahead)?;
        for &at in &plan.params {
            residency.put_in_model(at, &self.params[at])?;
            residency.weights[at].users += 1;
        }
        Ok(())
    }

    pub fn reshard(&self, unit: usize, after: After) -> Result<()> {
        let _scope = Scope::of(Purpose::Gathered);
        let (residency, plan) = (&mut *self.residency.lock(), &self.units[unit]);
        for &at in &plan.params {
            residency.weights[at].users -= 1;
            let reshard =
                self.resharding(&residency.weights[at], &self.params[at], &plan.rules, after);
            residency.put_away(at, &self.params[at], reshard)?;
        }
        if matches!(after, After::Backward)
            && plan.rules.backward_prefetch == BackwardPrefetch::After
        {
            self.prefetch(residency, &[], None)?;
        }
        Ok(())
    }

    fn resharding(&self, state: &State, param: &Param, rules: &Rules, after: After) -> Reshard {
        let progress = self.progress.lock();
        let stays = match after {
            _ if state.budgeted && !param.is_trainable() => true,
            After::Forward { backward_follows: true } if !state.budgeted => {
                return rules.after_forward;
            }
            After::Forward { backward_follows } => backward_follows,
            After::Backward => match rules.after_backward {
                _ if !progress.keeps_gradients() => false,
                Kept::WhileAccumulating => true,
                Kept::WithoutSync if progress.sync() == Sync::None => true,
                _ => state.budgeted,
            },
        };
        if stays { Reshard::Never } else { Reshard::Always }
    }

    /// Frees what was kept for a backward pass that has ended, or for more micro-batches that are not coming.
    /// Once gradients have been handed out a step follows, so `Unit::unshard` then ends too.
    pub fn free_after_backward(&self) -> Result<()> {
        let (residency, handed_out) =
            (&mut *self.residency.lock(), !self.progress.lock().holds_gradients);
        for (at, param) in self.params.iter().enumerate() {
            let state = &mut residency.weights[at];
            state.pinned &= !(handed_out && param.is_trainable());
            let after = if handed_out {
                After::Forward { backward_follows: false }
            } else {
                After::Backward
            };
            let reshard = self.resharding(state, param, &param.rules, after);
            residency.put_away(at, param, reshard)?;
        }
        Ok(())
    }

    /// Gives the units' weights their data until [`Self::free`].
    pub fn pin(&self, units: impl Iterator<Item = usize>) -> Result<()> {
        self.check_outside_calls("unshard")?;
        self.suspect_shards();
        let residency = &mut *self.residency.lock();
        for unit in units {
            let params = &self.units[unit].params;
            params.iter().for_each(|at| residency.weights[*at].pinned = true);
            self.fetch(residency, unit, Some(0))?;
            params.iter().try_for_each(|at| residency.put_in_model(*at, &self.params[*at]))?;
        }
        Ok(())
    }

    /// Drops every copy of these weights, whatever kept it.
    pub fn free(&self, mut params: impl Iterator<Item = usize>) -> Result<()> {
        self.check_outside_calls("reshard or change weights")?;
        let residency = &mut *self.residency.lock();
        params.try_for_each(|at| {
            residency.weights[at].pinned = false;
            residency.put_away(at, &self.params[at], Reshard::Always)
        })
    }

    pub fn check_outside_calls(&self, what: &str) -> Result<()> {
        if self.residency.lock().pass.is_some() {
            refuse!("a model cannot {what} while one of its units is running");
        }
        Ok(())
    }
}
