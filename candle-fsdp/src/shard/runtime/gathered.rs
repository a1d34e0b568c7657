//! What a rank holds of each weight besides its shard.
//!
//! A weight that is kept for later is taken out of the model meanwhile, so a stray use of it fails under
//! every policy.

use candle_core::{Result, Tensor};
use candle_fsdp_kernels as kernels;

use super::call_stack::Pass;
use super::plan::UnitPlan;
use crate::comm::Group;
use crate::memory::{Buffer, swap_storage};
use crate::shard::config::Reshard;
use crate::shard::param::Param;

pub(crate) struct GatheredWeights {
    pub weights: Vec<WeightState>,
    /// Goes up whenever a trainable shard may have changed, which makes older copies of it stale.
    pub epoch: u64,
    /// The memory of all the copies.
    pub bytes: usize,
}

#[derive(Default)]
pub(crate) struct WeightState {
    copy: GatherState,
    /// The epoch in which the copy was made.
    epoch: u64,
    /// How many running units use the weight.
    pub users: u32,
    /// Whether `Unit::unshard` keeps the weight in the model.
    pub pinned: bool,
    /// Whether `ShardConfig::gathered_budget` keeps the weight gathered.
    pub budgeted: bool,
}

#[derive(Default)]
enum GatherState {
    #[default]
    Sharded,
    /// The model's tensor has the gathered data.
    InModel,
    /// The model's tensor has the shard's own memory, since the shard is the full weight.
    Lent,
    /// The gathered data is kept for later, outside the model.
    Aside(Buffer),
    /// This rank's slice of the weight after `Reshard::ToGroupOf`, and the group that holds the other slices.
    Part(Tensor, Group),
}

/// What a weight must be gathered from before it is used.
pub(crate) enum Origin<'a> {
    Shards,
    Parts(&'a Tensor, &'a Group),
}

impl GatheredWeights {
    /// Spends `budget` bytes on the weights that are to stay gathered.
    pub fn new(params: &[Param], units: &[UnitPlan], mut budget: usize) -> Self {
        let mut weights: Vec<WeightState> = params.iter().map(|_| WeightState::default()).collect();
        // Frozen weights come first, as keeping one saves every gather. A trainable one saves at most the second.
        for trainable in [false, true] {
            for unit in units {
                let gains = |at: &usize| {
                    params[*at].is_trainable() == trainable
                        && !params[*at].can_be_lent()
                        && !weights[*at].budgeted
                };
                let part: Vec<usize> = unit.params.iter().copied().filter(gains).collect();
                let bytes = part.iter().map(|at| params[*at].unsharded_bytes()).sum();
                if let Some(left) = budget.checked_sub(bytes) {
                    part.into_iter().for_each(|at| weights[at].budgeted = true);
                    budget = left;
                }
            }
        }
        Self { weights, epoch: 0, bytes: 0 }
    }

    /// `None` if the weight needs no gather.
    pub fn origin(&self, at: usize, param: &Param, pass: Option<Pass>) -> Option<Origin<'_>> {
        let state = &self.weights[at];
        // A backward pass wants the weights that its forward pass had.
        let is_current = state.epoch == self.epoch
            || !param.is_trainable()
            || matches!(pass, Some(Pass::Backward(_)));
        match &state.copy {
            GatherState::InModel | GatherState::Lent => None,
            GatherState::Aside(_) if is_current => None,
            GatherState::Part(part, group) if is_current => Some(Origin::Parts(part, group)),
            _ if param.can_be_lent() && !state.pinned => None,
            _ => Some(Origin::Shards),
        }
    }

    /// Takes in a weight that has been gathered, unless it has a current copy by now.
    pub fn receive(&mut self, at: usize, param: &Param, pass: Option<Pass>, unsharded: Buffer) {
        if self.origin(at, param, pass).is_some() {
            self.weights[at].epoch = self.epoch;
            self.replace(at, param, GatherState::Aside(unsharded));
        }
    }

    /// Gives the model's tensor its data. The weight must need no gather.
    pub fn put_in_model(&mut self, at: usize, param: &Param) -> Result<()> {
        match self.replace(at, param, GatherState::InModel) {
            GatherState::InModel => return Ok(()),
            GatherState::Aside(unsharded) => return param.put_in(unsharded),
            GatherState::Lent => {}
            GatherState::Sharded | GatherState::Part(..) => {
                param.put_in(Buffer::take_from(&param.shard)?)?
            }
        }
        self.replace(at, param, GatherState::Lent);
        Ok(())
    }

    /// Takes a weight out of the model unless it is in use, and keeps as much of it as `reshard` says.
    pub fn put_away(&mut self, at: usize, param: &Param, reshard: Reshard) -> Result<()> {
        let state = &self.weights[at];
        if state.users > 0 || state.pinned && matches!(state.copy, GatherState::InModel) {
            return Ok(());
        }
        let (shards, unsharded) = match self.replace(at, param, GatherState::Sharded) {
            GatherState::Lent => {
                return swap_storage(&param.shard, param.take_out()?.into_storage()).map(drop);
            }
            GatherState::InModel => (param.layout.local().mesh.shard_group(), param.take_out()?),
            kept if reshard == Reshard::Never => {
                self.replace(at, param, kept);
                return Ok(());
            }
            _ => return Ok(()),
        };
        let copy = match reshard {
            _ if param.can_be_lent() => GatherState::Sharded,
            Reshard::Never => GatherState::Aside(unsharded),
            Reshard::ToGroupOf(size)
                if shards.size() > size && shards.size().is_multiple_of(size) =>
            {
                let group = shards.strided(shards.rank() - shards.rank() % size, 1, size);
                GatherState::Part(part_of(&unsharded, &group)?, group)
            }
            _ => GatherState::Sharded,
        };
        self.replace(at, param, copy);
        Ok(())
    }

    fn replace(&mut self, at: usize, param: &Param, copy: GatherState) -> GatherState {
        let bytes = |copy: &GatherState| match copy {
            GatherState::Sharded | GatherState::Lent => 0,
            GatherState::InModel | GatherState::Aside(_) => param.unsharded_bytes(),
            GatherState::Part(part, _) => part.elem_count() * param.compute_dtype.size(),
        };
        self.bytes = self.bytes + bytes(&copy) - bytes(&self.weights[at].copy);
        std::mem::replace(&mut self.weights[at].copy, copy)
    }
}

/// This member's equal part of a weight, padded with zeros.
fn part_of(whole: &Buffer, group: &Group) -> Result<Tensor> {
    let len = whole.len().div_ceil(group.size());
    let [start, end] = [group.rank(), group.rank() + 1].map(|member| whole.len().min(member * len));
    let part = Buffer::filled(whole.place(), whole.float(), len, |mut part| {
        kernels::clear(part.slice(end - start..len))?;
        kernels::copy(whole.input().slice(start..end), part.narrow(0..end - start))
    })?;
    Ok(part.into_tensor(len))
}
