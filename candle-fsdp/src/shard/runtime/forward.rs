//! The forward pass of a unit: announce, unshard, run the body, reshard, and leave one node in the caller's graph.

use std::sync::Arc;

use candle_core::{DType, Result, Tensor};
use candle_fsdp_kernels as kernels;

use super::announce::{Intent, announce};
use super::backward::{Checkpointed, RecordedCall, Saved};
use super::call_stack::{Frame, Pass};
use super::engine::{Body, Engine, Replay};
use super::fingerprint::Fingerprint;
use super::kept_attention::keeping;
use super::trace::Tracked;
use super::unsharder::After;
use crate::autograd::{Node, grad_enabled, is_tracked, no_grad, record, set_grad};
use crate::error::refuse;
use crate::memory::{Buffer, Place, float_of};

impl Engine {
    /// A call of a unit, on a rank that has data for it.
    pub fn call(
        self: &Arc<Self>,
        unit: usize,
        inputs: Vec<Tensor>,
        body: Body,
        replay: Option<Replay>,
    ) -> Result<Vec<Tensor>> {
        self.ending_job_on_error(|| {
            self.state().calls.check_outside_tiles("a sharded unit")?;
            self.plan.check_device(&inputs).map_err(|error| self.plan.blame(unit, error))?;
            let (policy, grad) = (&self.plan.units[unit].policy, grad_enabled());
            let inputs = cast(inputs, policy.input_dtype)?;
            let tracked = inputs.iter().any(is_tracked);
            let joint = announce(&self.plan, Intent::Enter { unit, grad, tracked });
            // Whether a frozen unit needs a backward depends on its inputs, on any rank.
            let recorded = grad
                && (self.trains(unit)
                    || matches!(joint.wait()?, Intent::Enter { tracked: true, .. }));
            let (body, replay) = self.announcing_leave(unit, body, replay);
            cast(self.forward(unit, recorded, inputs, body, replay)?.0, policy.output_dtype)
        })
    }

    /// The work of a call, which a rank that skips it does too. Returns the outputs and, if the call is
    /// `recorded` for a backward pass, the token of its node.
    pub(super) fn forward(
        self: &Arc<Self>,
        unit: usize,
        recorded: bool,
        inputs: Vec<Tensor>,
        body: Body,
        replay: Option<Replay>,
    ) -> Result<(Vec<Tensor>, Option<Tensor>)> {
        let _span = self.plan.span("forward", unit);
        let outermost = self.state().calls.frames.is_empty();
        if outermost {
            let calls = &mut self.state().calls;
            calls.check_last_backward_finished()?;
            calls.outermost_calls += 1;
            // This may be another thread than the one that built the model.
            let members = self.plan.mesh.all().members();
            crate::random::set_rank(members.ranks[members.me]);
        }
        let pass = outermost.then_some(Pass::Forward { unit, recorded });
        self.in_pass(pass, self.trains(unit), || {
            self.unshard(unit)?;
            let (outputs, token) = if recorded {
                self.run_recorded(unit, inputs, body, replay)
                    .map(|(outputs, token)| (outputs, Some(token)))?
            } else {
                (self.run_unrecorded(unit, inputs, body)?, None)
            };
            if outermost {
                self.check_split()?;
            }
            Ok((outputs, token))
        })
    }

    /// Runs the body and reshards, for a call that has no backward.
    fn run_unrecorded(&self, unit: usize, inputs: Vec<Tensor>, body: Body) -> Result<Vec<Tensor>> {
        let inputs: Vec<Tensor> = inputs.iter().map(Tensor::detach).collect();
        let outputs = match grad_enabled() {
            true => self.run_frozen(unit, inputs, body)?,
            false => self.run_without_grad(unit, inputs, body)?,
        };
        let outputs =
            outputs.iter().map(|output| self.detached(unit, output)).collect::<Result<_>>()?;
        // A call without gradients inside a recorded one is part of a checkpointed unit, and will run again.
        let in_recorded =
            matches!(self.state().calls.pass(), Some(Pass::Forward { recorded: true, .. }));
        self.reshard(unit, After::Forward { backward_follows: in_recorded && !grad_enabled() })?;
        Ok(outputs)
    }

    /// Runs the body and reshards, and makes the node whose backward is the unit's.
    fn run_recorded(
        self: &Arc<Self>,
        unit: usize,
        inputs: Vec<Tensor>,
        body: Body,
        replay: Option<Replay>,
    ) -> Result<(Vec<Tensor>, Tensor)> {
        let _recording = set_grad(true);
        let checkpointed = self.plan.units[unit].checkpointed;
        let tracked = Vec::from_iter(inputs.iter().map(Tracked::of));
        let (trains, outermost, replaying, earlier) = {
            let calls = &self.state().calls;
            let (trains, caller) = (calls.gradients_are_wanted(), calls.frames.last());
            let earlier =
                caller.map(|frame| &frame.last).or(calls.root_token.as_ref().filter(|_| trains));
            (
                trains,
                caller.is_none(),
                caller.is_some_and(|frame| frame.replaying),
                earlier.cloned(),
            )
        };
        // Without the root token, a rank whose inputs need no gradient would have no node.
        let earlier = match earlier {
            None if !inputs.iter().any(is_tracked) => Some(self.plan.fresh_token()?),
            earlier => earlier,
        };
        let mut node = Node::new(&inputs, earlier)?;

        let ids = inputs.iter().map(Tensor::id).collect();
        // This lets go of the caller's tensors, so that one that is copied for the trace is not held twice.
        let inputs: Vec<Tensor> = inputs.into_iter().map(|input| input.detach()).collect();
        let (mut outputs, saved) = if checkpointed {
            let (outputs, mut saved) =
                self.run_checkpointed(unit, inputs, tracked, body, replay)?;
            // The backward of a call inside a recomputation follows at once.
            if self.plan.offloads_activations && !replaying {
                let (all, tensors) = (self.plan.mesh.all(), saved.tensors());
                saved.stash = Some(self.state().offloader.stash(all, ids, tensors)?);
            }
            (outputs, Saved::Checkpointed(saved))
        } else {
            let (outputs, trace) = self.trace(unit, inputs, &tracked, body, replaying)?;
            (outputs, Saved::Graph(trace))
        };

        // A checkpointed body has no graph yet that would tell which outputs need a gradient. The outermost call's
        // outputs need one even if the body's last op cut it, or backward would never come here to say so.
        let every_float = checkpointed || outermost;
        let differentiable: Vec<bool> = outputs
            .iter()
            .map(|output| is_tracked(output) || every_float && float_of(output.dtype()).is_ok())
            .collect();
        for (output, &differentiable) in outputs.iter_mut().zip(&differentiable) {
            *output = match differentiable {
                true => node.output(Buffer::copy_of(output)?, output.shape())?,
                false => self.detached(unit, output)?,
            };
        }
        if !replaying {
            self.reshard(unit, After::Forward { backward_follows: true })?;
        }

        let token = node.token().cloned().ok_or(candle_core::Error::UnwrapNone)?;
        self.state().calls.chain(token.clone());
        let (engine, serial, still_gathered) =
            (self.clone(), self.state().calls.outermost_calls, replaying);
        let call =
            RecordedCall { unit, outermost, trains, serial, still_gathered, differentiable, saved };
        node.on_backward(move |gradients, input_grads| {
            engine.backward(call, gradients, input_grads)
        });
        Ok((outputs, token))
    }

    /// The first run of a checkpointed unit makes no graph. It saves what the second run needs.
    fn run_checkpointed(
        &self,
        unit: usize,
        inputs: Vec<Tensor>,
        tracked: Vec<Tracked>,
        body: Body,
        replay: Option<Replay>,
    ) -> Result<(Vec<Tensor>, Checkpointed)> {
        let plan = &self.plan.units[unit];
        let Some(replay) = replay else {
            refuse!(
                "unit `{}` is checkpointed, so it must be called with call_replayable or forward",
                plan.name
            );
        };
        let is_checked = self.checks_recomputation(unit);
        let split = self.state().calls.split;
        let run = || self.run_without_grad(unit, inputs.clone(), body);
        let (outputs, attention) = if plan.keeps_attention {
            let (outputs, attention) = keeping(is_checked, run);
            (outputs?, Some(attention))
        } else {
            (run()?, None)
        };
        let first_run = Fingerprint::of(&outputs, is_checked)?;
        let stash = None;
        Ok((outputs, Checkpointed { inputs, tracked, replay, first_run, attention, split, stash }))
    }

    /// A frozen unit is traced all the same, to check that it captures nothing that needs a gradient.
    fn run_frozen(&self, unit: usize, inputs: Vec<Tensor>, body: Body) -> Result<Vec<Tensor>> {
        let untracked = vec![Tracked::No; inputs.len()];
        let (outputs, trace) = self.trace(unit, inputs, &untracked, body, false)?;
        if trace.uses_variables && self.state().calls.gradients_are_wanted() {
            refuse!(
                "{} is frozen, but uses a weight that trains, whose gradient would be lost; \
                 declare it with Sharder::tie",
                self.plan.unit_name(unit)
            );
        }
        Ok(outputs)
    }

    fn run_without_grad(
        &self,
        unit: usize,
        inputs: Vec<Tensor>,
        body: Body,
    ) -> Result<Vec<Tensor>> {
        let _not_recording = no_grad();
        let frame = Frame { unit, last: self.plan.fresh_token()?, replaying: false };
        Ok(self.in_frame(frame, || body(inputs))?.0)
    }

    /// Whether a call that is made now gives weights a gradient. The outermost call decides for all inside it.
    pub(super) fn trains(&self, unit: usize) -> bool {
        let state = self.state();
        self.plan.units[unit].trains
            && match state.calls.pass() {
                Some(_) => state.calls.gradients_are_wanted(),
                None => state.reducer.guards.frozen == 0,
            }
    }

    /// Wraps a unit's closures so that ranks without data learn when the unit has finished.
    pub(super) fn announcing_leave<'a>(
        self: &'a Arc<Self>,
        unit: usize,
        body: Body<'a>,
        replay: Option<Replay>,
    ) -> (Body<'a>, Option<Replay>) {
        let replay = replay.map(|replay| -> Replay {
            let engine = self.clone();
            Box::new(move |inputs| engine.run_and_announce(unit, || replay(inputs)))
        });
        (Box::new(move |inputs| self.run_and_announce(unit, || body(inputs))), replay)
    }

    fn run_and_announce(
        &self,
        unit: usize,
        body: impl FnOnce() -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        let outputs = body()
            .and_then(|outputs| self.plan.check_device(&outputs).map(|()| outputs))
            .map_err(|error| self.plan.blame(unit, error))?;
        announce(&self.plan, Intent::Leave { unit });
        Ok(outputs)
    }

    /// `output` without its graph, and copied if it is a view of a weight that is about to be freed.
    fn detached(&self, unit: usize, output: &Tensor) -> Result<Tensor> {
        let mut params = self.plan.units[unit].params.iter();
        match params.any(|at| self.store.params[*at].shares_memory_with(output)) {
            true => output.detach().force_contiguous(),
            false => Ok(output.detach()),
        }
    }
}

/// Casts the floats among `tensors`, if a policy names a dtype.
fn cast(tensors: Vec<Tensor>, dtype: Option<DType>) -> Result<Vec<Tensor>> {
    let Some(dtype) = dtype else { return Ok(tensors) };
    let cast = |tensor: Tensor| match (float_of(tensor.dtype()), float_of(dtype)) {
        // An expert may have no rows, and candle's cast would then launch a grid of no blocks, which CUDA refuses.
        (Ok(from), Ok(to)) if tensor.elem_count() == 0 && from != to => {
            let empty = Buffer::unfilled(&Place::of(tensor.device())?, to, 0)?;
            record([&tensor], empty, tensor.shape(), |dy, input_grads| {
                kernels::copy(dy.input(), input_grads.term(0)?.output())
            })
        }
        _ if tensor.dtype().is_float() => tensor.to_dtype(dtype),
        _ => Ok(tensor),
    };
    tensors.into_iter().map(cast).collect()
}
