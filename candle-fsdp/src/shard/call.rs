//! The forward pass of a unit: gather, run the body, reshard, and leave one node in the caller's graph.

use std::sync::Arc;

use candle_core::{DType, Result, Tensor};
use candle_fsdp_kernels as kernels;

use super::announce::Intent;
use super::backward::{Recorded, Saved};
use super::engine::Engine;
use super::fingerprint::Fingerprint;
use super::kept::keeping;
use super::prefetch::Pass;
use super::residency::After;
use super::trace::Tracked;
use crate::autograd::{Node, grad_enabled, is_tracked, no_grad, record, set_grad, zero_after};
use crate::error::refuse;
use crate::memory::{Buffer, Place, float_of};

pub(super) type Body<'a> = Box<dyn FnOnce(Vec<Tensor>) -> Result<Vec<Tensor>> + 'a>;
/// A second run of a body, for the backward pass.
pub(super) type Replay = Box<dyn FnOnce(Vec<Tensor>) -> Result<Vec<Tensor>> + Send>;

/// A body that is running.
pub(super) struct Scope {
    /// The core of the last call that the body made. Each call depends on the one before, and the
    /// body's backward on the last, so backward visits every call, in reverse, on every rank:
    /// whether or not its outputs were used, and however candle walks the rest of the graph.
    pub last: Tensor,
    /// Whether this is a second run, whose calls stay gathered for their imminent backward.
    pub replaying: bool,
}

impl Engine {
    pub fn call(
        self: &Arc<Self>,
        unit: usize,
        inputs: Vec<Tensor>,
        body: Body,
        replay: Option<Replay>,
    ) -> Result<Vec<Tensor>> {
        self.ending_job_on_error(|| {
            self.check_device(&inputs).map_err(|error| self.blame(unit, error))?;
            let (rules, grad) = (&self.units[unit].rules, grad_enabled());
            let inputs = cast(inputs, rules.input_dtype)?;
            let joint =
                self.announce(Intent::Enter { unit, grad, tracked: inputs.iter().any(is_tracked) });
            // Whether a frozen unit needs a backward depends on its inputs, on any rank.
            let recorded = grad
                && (self.trains(unit)
                    || matches!(joint.wait()?, Intent::Enter { tracked: true, .. }));
            let (body, replay) = self.led(unit, body, replay);
            cast(self.run(unit, recorded, inputs, body, replay)?.0, rules.output_dtype)
        })
    }

    /// Whether a call that is made now gives weights a gradient. The outermost call decides for all inside it.
    fn trains(&self, unit: usize) -> bool {
        let in_pass = self.residency.lock().pass.is_some();
        self.units[unit].trains
            && if in_pass {
                self.gradients_wanted.is_on()
            } else {
                self.progress.lock().scopes.frozen == 0
            }
    }

    /// Bodies that tell the ranks that follow when they end.
    fn led<'a>(
        self: &'a Arc<Self>,
        unit: usize,
        body: Body<'a>,
        replay: Option<Replay>,
    ) -> (Body<'a>, Option<Replay>) {
        let replay = replay.map(|replay| -> Replay {
            let engine = self.clone();
            Box::new(move |inputs| engine.lead(unit, || replay(inputs)))
        });
        (Box::new(move |inputs| self.lead(unit, || body(inputs))), replay)
    }

    fn lead(&self, unit: usize, body: impl FnOnce() -> Result<Vec<Tensor>>) -> Result<Vec<Tensor>> {
        let outputs = body()
            .and_then(|outputs| self.check_device(&outputs).map(|()| outputs))
            .map_err(|error| self.blame(unit, error))?;
        self.announce(Intent::Leave { unit });
        Ok(outputs)
    }

    pub fn skip(self: &Arc<Self>, unit: usize) -> Result<Tensor> {
        self.ending_job_on_error(|| {
            let grad = grad_enabled();
            let core = self.serve(self.announce(Intent::Skip { unit, grad }).wait()?)?;
            // If every rank skips the model, backward must still hand out what has accumulated.
            let outermost = self.scopes.lock().is_empty();
            if outermost && core.is_none() {
                self.suspect_shards();
            }
            match core.or_else(|| {
                self.anchor.get().filter(|_| grad && outermost && self.trains(0)).cloned()
            }) {
                Some(core) => zero_after(&core),
                None => Tensor::zeros((), DType::F32, &self.mesh.all().device()),
            }
        })
    }

    /// Takes part in what the other ranks do, as a call with no inputs and no outputs.
    fn serve(self: &Arc<Self>, joint: Intent) -> Result<Option<Tensor>> {
        match joint {
            Intent::Enter { unit, grad, tracked } => {
                let follow = || -> Replay {
                    let engine = self.clone();
                    Box::new(move |_| engine.follow().map(|()| Vec::new()))
                };
                let recorded = grad && (self.trains(unit) || tracked);
                // Its experts still have to compute for the others' tokens.
                let (body, replay) = if self.units[unit].experts.is_some() {
                    let (body, replay) = self.expert_bodies(unit, None);
                    self.led(unit, body, Some(replay))
                } else {
                    (follow() as Body, Some(follow()))
                };
                return Ok(self.run(unit, recorded, Vec::new(), body, replay)?.1);
            }
            Intent::Skip { unit, grad: true } => self.usage.lock().excuse(&self.units[unit]),
            _ => {}
        }
        Ok(None)
    }

    fn follow(self: &Arc<Self>) -> Result<()> {
        loop {
            match self.announce(Intent::Follow).wait()? {
                Intent::Leave { .. } | Intent::Follow => return Ok(()),
                joint => self.serve(joint)?,
            };
        }
    }

    /// Returns the outputs and, if the call is `recorded` for a backward pass, its core.
    fn run(
        self: &Arc<Self>,
        unit: usize,
        recorded: bool,
        inputs: Vec<Tensor>,
        body: Body,
        replay: Option<Replay>,
    ) -> Result<(Vec<Tensor>, Option<Tensor>)> {
        let _span = self.span("forward", unit);
        let outermost = self.scopes.lock().is_empty();
        if outermost {
            let progress = &mut *self.progress.lock();
            progress.check_not_broken_off()?;
            progress.calls += 1;
            // This may be another thread than the one that built the model.
            let members = self.mesh.all().members();
            crate::random::set_rank(members.ranks[members.me]);
        }
        let pass = outermost.then_some(Pass::Forward { unit, recorded });
        self.in_pass(pass, self.trains(unit), || {
            self.unshard(unit)?;
            if !recorded {
                return Ok((self.run_unrecorded(unit, inputs, body)?, None));
            }
            self.record(unit, inputs, body, replay).map(|(outputs, core)| (outputs, Some(core)))
        })
    }

    fn run_unrecorded(&self, unit: usize, inputs: Vec<Tensor>, body: Body) -> Result<Vec<Tensor>> {
        let inputs: Vec<Tensor> = inputs.iter().map(Tensor::detach).collect();
        let outputs = match grad_enabled() {
            true => self.run_frozen(unit, inputs, body)?,
            false => self.evaluate(inputs, body)?,
        };
        let outputs =
            outputs.iter().map(|output| self.outlive(unit, output)).collect::<Result<_>>()?;
        // Without gradients inside a recorded call, it is part of a checkpointed unit and will run again.
        let in_recorded =
            matches!(self.residency.lock().pass, Some(Pass::Forward { recorded: true, .. }));
        self.reshard(unit, After::Forward { backward_follows: in_recorded && !grad_enabled() })?;
        Ok(outputs)
    }

    /// A frozen unit is traced all the same, to check that it captures nothing tracked.
    fn run_frozen(&self, unit: usize, inputs: Vec<Tensor>, body: Body) -> Result<Vec<Tensor>> {
        let untracked = vec![Tracked::No; inputs.len()];
        let (outputs, trace) = self.trace(unit, inputs, &untracked, body, false)?;
        if trace.uses_variables && self.gradients_wanted.is_on() {
            refuse!(
                "{} is frozen, but uses a weight that trains, whose gradient would be lost; \
                 declare it with Sharder::tie",
                self.unit_name(unit)
            );
        }
        Ok(outputs)
    }

    fn record(
        self: &Arc<Self>,
        unit: usize,
        inputs: Vec<Tensor>,
        body: Body,
        replay: Option<Replay>,
    ) -> Result<(Vec<Tensor>, Tensor)> {
        let _recording = set_grad(true);
        let (plan, tracked) =
            (&self.units[unit], inputs.iter().map(Tracked::of).collect::<Vec<_>>());
        let trains = self.gradients_wanted.is_on();
        let caller = self.scopes.lock().last().map(|scope| (scope.last.clone(), scope.replaying));
        let (outermost, replaying) = (caller.is_none(), matches!(caller, Some((_, true))));
        let earlier =
            caller.map(|(last, _)| last).or_else(|| self.anchor.get().filter(|_| trains).cloned());
        // Without an anchor, a rank whose inputs need no gradient would have no node.
        let earlier = if earlier.is_none() && !inputs.iter().any(is_tracked) {
            Some(self.fresh_core()?)
        } else {
            earlier
        };
        let mut node = Node::new(&inputs, earlier)?;

        let inputs: Vec<Tensor> = inputs.iter().map(Tensor::detach).collect();
        let (mut outputs, saved) = if plan.checkpointed {
            let Some(replay) = replay else {
                refuse!(
                    "unit `{}` is checkpointed, so it must be called with call_replayable or forward",
                    plan.name
                );
            };
            // Comparing values makes the host wait for a GPU, so there it ends with the unit's first backward.
            let is_checked = self.mesh.all().place().gpu().is_none()
                || !self.usage.lock().has_run_backward(unit);
            let run = || self.evaluate(inputs.clone(), body);
            let (outputs, attention) = if plan.keeps_attention {
                let (outputs, attention) = keeping(is_checked, run);
                (outputs?, Some(attention))
            } else {
                (run()?, None)
            };
            let first_run = Fingerprint::of(&outputs, is_checked)?;
            (outputs, Saved::Inputs { inputs, tracked, replay, first_run, attention })
        } else {
            let (outputs, trace) = self.trace(unit, inputs, &tracked, body, replaying)?;
            (outputs, Saved::Graph(trace))
        };
        // A checkpointed body has no graph yet to tell. The outermost call's outputs need one even if the
        // body's last op cut it, or backward would never come here to say so.
        let every_float = plan.checkpointed || outermost;
        let differentiable: Vec<bool> = outputs
            .iter()
            .map(|output| is_tracked(output) || every_float && float_of(output.dtype()).is_ok())
            .collect();
        for (output, &differentiable) in outputs.iter_mut().zip(&differentiable) {
            *output = match differentiable {
                true => node.output(Buffer::copy_of(output)?, output.shape())?,
                false => self.outlive(unit, output)?,
            };
        }
        if !replaying {
            self.reshard(unit, After::Forward { backward_follows: true })?;
        }
        let core = node.core().cloned().ok_or(candle_core::Error::UnwrapNone)?;
        if let Some(scope) = self.scopes.lock().last_mut() {
            scope.last = core.clone();
        }
        let (engine, call) = (
            self.clone(),
            Recorded {
                unit,
                outermost,
                trains,
                serial: self.progress.lock().calls,
                still_gathered: replaying,
                differentiable,
                saved,
            },
        );
        node.on_backward(move |gradients, input_grads| {
            engine.backward(call, gradients, input_grads)
        });
        Ok((outputs, core))
    }

    fn evaluate(&self, inputs: Vec<Tensor>, body: Body) -> Result<Vec<Tensor>> {
        let _not_recording = no_grad();
        let scope = Scope { last: self.fresh_core()?, replaying: false };
        Ok(self.in_scope(scope, || body(inputs))?.0)
    }

    pub fn in_scope(
        &self,
        scope: Scope,
        body: impl FnOnce() -> Result<Vec<Tensor>>,
    ) -> Result<(Vec<Tensor>, Scope)> {
        self.scopes.lock().push(scope);
        let outputs = body();
        let scope = self.scopes.lock().pop().ok_or(candle_core::Error::UnwrapNone)?;
        Ok((outputs?, scope))
    }

    /// `output` without its graph, and copied if it is a view of a weight that is about to be freed.
    fn outlive(&self, unit: usize, output: &Tensor) -> Result<Tensor> {
        match self.units[unit]
            .params
            .iter()
            .any(|param| self.params[*param].shares_memory_with(output))
        {
            true => output.detach().force_contiguous(),
            false => Ok(output.detach()),
        }
    }
}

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
