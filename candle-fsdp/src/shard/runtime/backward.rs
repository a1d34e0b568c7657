//! The backward pass of a unit: unshard, recompute, backpropagate, reshard, and start the reduction.
//!
//! After the last unit comes the backward of the root token, which waits for the reductions and hands out the
//! shards' gradients.

use std::sync::Arc;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor};

use super::audit::CURE;
use super::call_stack::{Pass, Split};
use super::engine::{Engine, Replay, State};
use super::fingerprint::Fingerprint;
use super::kept_attention::{Kept, OTHER_INPUTS, reusing};
use super::offloader::Stash;
use super::reducer::{GradMode, GradSync};
use super::store::Variable;
use super::trace::{Trace, Tracked};
use super::unsharder::After;
use crate::autograd::{InputGrads, grad_hook, set_grad, token_after};
use crate::comm::Pending;
use crate::error::refuse;
use crate::memory::Buffer;
use crate::shard::config::BackwardPrefetch;

const OTHER_OUTPUTS: &str = "the second run gave other outputs than the first";

/// A call that waits for its backward.
pub(super) struct RecordedCall {
    pub unit: usize,
    pub outermost: bool,
    /// Whether the weights get gradients from this call.
    pub trains: bool,
    /// The number of the outermost call that this one was part of.
    pub serial: usize,
    /// Whether the call was part of a recomputation, and so did not reshard.
    pub still_gathered: bool,
    /// Which of the body's outputs are outputs of the call's node.
    pub differentiable: Vec<bool>,
    pub saved: Saved,
}

/// What a call keeps for its backward.
pub(super) enum Saved {
    Graph(Trace),
    Checkpointed(Checkpointed),
}

/// All that is needed to run a body again, and to check that it gives the same.
pub(super) struct Checkpointed {
    pub inputs: Vec<Tensor>,
    pub tracked: Vec<Tracked>,
    pub replay: Replay,
    pub first_run: Fingerprint,
    pub attention: Option<Vec<Kept>>,
    pub split: Option<Split>,
    /// Those of [`Self::tensors`] that wait in host memory.
    pub stash: Option<Stash>,
}

impl Checkpointed {
    /// The large tensors that are kept: the inputs, and then the outputs of attention.
    pub fn tensors(&mut self) -> impl Iterator<Item = &mut Tensor> {
        let attention = self.attention.iter_mut().flatten();
        self.inputs.iter_mut().chain(attention.map(|kept| &mut kept.output))
    }
}

impl Engine {
    /// The backward of a call's node, from the `gradients` of its outputs.
    pub(super) fn backward(
        self: &Arc<Self>,
        call: RecordedCall,
        gradients: Vec<Option<Buffer>>,
        input_grads: &InputGrads,
    ) -> Result<()> {
        let RecordedCall { unit, outermost, trains, serial, still_gathered, differentiable, saved } =
            call;
        self.state().calls.backward_is_unfinished |= trains;
        let _span = self.plan.span("backward", unit);
        let work = || {
            if outermost {
                self.check_order_of_calls(serial);
            }
            if !still_gathered {
                self.unshard(unit)?;
            }
            let mut trace = match saved {
                Saved::Graph(trace) => trace,
                Saved::Checkpointed(saved) => self.recompute(unit, saved)?,
            };

            // If no output has a gradient, no input gets one. candle gives the ops before zeros, which would hide that.
            let is_cut_off = gradients.iter().all(Option::is_none);
            let reach = if is_cut_off { trace.reach.cut_off() } else { trace.reach };
            self.state().audit.note_call(unit, reach, &trace.watched);
            let unused = std::mem::take(&mut trace.unused);

            let mut gradients = gradients.into_iter();
            let by_output = differentiable
                .iter()
                .map(|&has_one| has_one.then(|| gradients.next()).flatten().flatten());
            let (of_inputs, of_weights) = trace
                .backpropagate(by_output.collect())
                .map_err(|error| self.plan.blame(unit, error))?;
            for (input, gradient) in of_inputs.into_iter().enumerate() {
                gradient.into_iter().try_for_each(|gradient| input_grads.add(input, gradient))?;
            }
            if trains {
                self.store.add_gradients(of_weights)?;
                self.state().audit.note_gradients(unit, &unused)?;
            }

            self.reshard(unit, After::Backward)?;
            if trains {
                self.state().reducer.reduce(unit)?;
            }
            // This comes before the root token's backward, so no gradient of a wrong recomputation is handed out.
            if outermost { self.state().audit.check_recomputations() } else { Ok(()) }
        };
        self.ending_job_on_error(|| {
            self.in_pass(outermost.then_some(Pass::Backward(unit)), trains, work)
        })
    }

    /// candle's walk of each rank's loss orders the outermost calls. For sums over ranks any order will do,
    /// but an all-to-all would send one call's gradients along another's routes.
    fn check_order_of_calls(&self, serial: usize) {
        let has_experts = self.plan.units.iter().any(|unit| unit.experts.is_some());
        if has_experts || self.plan.mesh.sequence_group().size() > 1 {
            let description = format!("the backward pass of call {serial} of `{}`", self.plan.name);
            self.plan
                .mesh
                .all()
                .start(move |link, members| link.all_gather_bytes(members, description, &[]));
        }
    }

    /// The second run of a checkpointed unit, which makes the graph.
    fn recompute(&self, unit: usize, mut saved: Checkpointed) -> Result<Trace> {
        if let Some(stash) = saved.stash.take() {
            let prefetch = self.plan.units[unit].policy.backward_prefetch != BackwardPrefetch::Off;
            stash.restore(saved.tensors(), prefetch)?;
        }
        let Checkpointed { inputs, tracked, replay, first_run, attention, split, .. } = saved;
        self.state().calls.split = split;
        let (_recording, _span) = (set_grad(true), self.plan.span("recompute", unit));
        let (traced, of_attention) =
            reusing(attention, || self.trace(unit, inputs, &tracked, replay, true));
        let (outputs, trace) = traced?;
        let of_outputs = first_run.against(&outputs)?;
        let audit = &mut self.state().audit;
        let Some(of_outputs) = of_outputs else {
            return audit.refuse_recomputation(unit, OTHER_OUTPUTS);
        };
        audit.compare_later(unit, OTHER_INPUTS, of_attention);
        audit.compare_later(unit, OTHER_OUTPUTS, of_outputs);
        Ok(trace)
    }

    /// Makes the token that every outermost call will depend on, if the model has anything to train.
    ///
    /// It depends on a gradient hook on each shard. So its backward, [`Self::finish_backward`], runs after every
    /// unit's, and then the hooks put the shards' gradients in the caller's `GradStore`.
    pub fn make_root_token(self: &Arc<Self>) -> Result<()> {
        if !self.plan.units[0].trains {
            return Ok(());
        }
        // The engine holds the token, so the token holds the engine weakly.
        let (device, weak) = (self.plan.mesh.all().device(), Arc::downgrade(self));
        let hooks = self.store.variables().map(|(variable, tensor)| {
            let engine = weak.clone();
            let hook = grad_hook(tensor, move || {
                let engine =
                    engine.upgrade().filter(|engine| !engine.state().reducer.holds_gradients);
                engine.map_or(Ok(None), |engine| engine.take_gradient(variable))
            });
            // An offloaded shard is on the CPU.
            hook?.to_device(&device)
        });
        let token =
            token_after(&hooks.collect::<Result<Vec<_>>>()?, move || match weak.upgrade() {
                Some(engine) => engine.ending_job_on_error(|| engine.finish_backward()),
                None => refuse!("the sharded model was dropped before its backward pass"),
            })?;
        self.state().calls.root_token = Some(token);
        Ok(())
    }

    fn finish_backward(&self) -> Result<()> {
        let _span = self.plan.span("wait for the gradients of", 0);
        let State { calls, unsharder, reducer, audit, .. } = &mut *self.state();
        let (mode, all) = (reducer.mode(), self.plan.mesh.all());
        if mode.sync == GradSync::Full {
            reducer.reduce_deferred()?;
        }
        let (own, description) = (audit.take_report(), describe_end(mode, self.plan.fingerprint));
        let reports = match all.size() {
            1 => Pending::ready(own),
            _ => all.start(move |link, members| link.all_gather_bytes(members, description, &own)),
        };
        let reports = reports.wait()?;
        all.finish_reductions()?;
        calls.backward_is_unfinished = false;
        calls.finished_backwards += 1;
        reducer.holds_gradients = mode.keeps_gradients();
        unsharder.free_after_backward(!reducer.holds_gradients, mode)?;
        audit.settle(&reports)
    }

    /// A backward pass that leaves the gradients in the model. Returns those of any variables that are not the model's.
    pub fn accumulate(&self, loss: &Tensor) -> Result<GradStore> {
        self.ending_job_on_error(|| {
            let before = self.state().calls.finished_backwards;
            self.state().reducer.accumulating = true;
            let others = loss.backward();
            let State { calls, reducer, .. } = &mut *self.state();
            reducer.accumulating = false;
            if others.is_ok() && calls.finished_backwards == before && calls.root_token.is_some() {
                refuse!(
                    "no gradient reached the model from this loss. {CURE}; and a rank with no data must call `skip`"
                );
            }
            others
        })
    }

    /// Ends an accumulation: whatever was deferred is reduced, and whatever was kept is freed.
    pub fn finish_accumulating(&self) -> Result<()> {
        self.state().calls.check_last_backward_finished()?;
        if self.ending_job_on_error(|| self.state().reducer.reduce_deferred())? {
            self.plan.mesh.all().finish_reductions()?;
        }
        let State { unsharder, reducer, .. } = &mut *self.state();
        reducer.holds_gradients = false;
        unsharder.free_after_backward(true, reducer.mode())
    }

    /// The gradient that has accumulated. It is `None`, not zeros, if no rank has used the weight.
    pub fn take_gradient(&self, variable: Variable) -> Result<Option<Buffer>> {
        match variable {
            Variable::Ignored(at) => self.store.ignored[at].1.take(),
            Variable::Shard(at) => {
                let Some(sums) = &self.store.params[at].gradient else { return Ok(None) };
                Ok(sums.shard.take()?.filter(|_| self.state().audit.take_used(at)))
            }
        }
    }
}

/// Ranks compare this, so any that end a backward pass in different modes get an error.
fn describe_end(mode: GradMode, fingerprint: u64) -> String {
    let how = match mode.sync {
        GradSync::Full if mode.accumulating => " of accumulate",
        GradSync::Full => "",
        GradSync::ShardGroup => " under defer_all_reduce",
        GradSync::None => " under no_sync",
    };
    format!("the end of a backward pass{how} (model {fingerprint:016x})")
}
