//! The backward pass of a unit, and the end of the model's.

use std::collections::HashSet;
use std::sync::Arc;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var};

use super::call::Replay;
use super::engine::Engine;
use super::fingerprint::{Comparison, Fingerprint, first_difference};
use super::kept::{CURE, Kept, OTHER_INPUTS, reusing};
use super::prefetch::Pass;
use super::residency::After;
use super::scopes::Scopes;
use super::trace::{Trace, Tracked};
use crate::autograd::{self, InputGrads, set_grad};
use crate::comm::Pending;
use crate::error::refuse;
use crate::memory::Buffer;

const OTHER_OUTPUTS: &str = "the second run gave other outputs than the first";

/// A call that waits for its backward.
pub(super) struct Recorded {
    pub unit: usize,
    pub outermost: bool,
    /// Whether the weights get gradients from it.
    pub trains: bool,
    /// How many outermost calls there had been.
    pub serial: usize,
    pub still_gathered: bool,
    /// Which of the body's outputs are outputs of the call's node.
    pub differentiable: Vec<bool>,
    pub saved: Saved,
}

pub(super) enum Saved {
    Graph(Trace),
    Inputs {
        inputs: Vec<Tensor>,
        tracked: Vec<Tracked>,
        replay: Replay,
        first_run: Fingerprint,
        attention: Option<Vec<Kept>>,
    },
}

#[derive(Default)]
pub(super) struct Progress {
    /// Set from the first unit's backward until the anchor's.
    unfinished: bool,
    /// Whether the running backward leaves its gradients where they are.
    pub accumulating: bool,
    /// Whether a backward has left some, which have not been handed out yet.
    pub holds_gradients: bool,
    pub scopes: Scopes,
    /// The weights whose gradients have not been reduced over the whole mesh.
    pub deferred: HashSet<usize>,
    /// Outermost calls.
    pub calls: usize,
    pub reductions: usize,
    /// Backward passes that have come to the anchor.
    pub finished: usize,
    /// Of the units that the running backward has recomputed, each with what it would mean if it failed.
    comparisons: Vec<((usize, &'static str), Comparison)>,
}

/// How far a backward pass reduces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sync {
    Full,
    ShardGroup,
    None,
}

impl Progress {
    pub fn sync(&self) -> Sync {
        match (self.scopes.no_sync, self.scopes.defer_all_reduce) {
            (0, 0) => Sync::Full,
            (0, _) => Sync::ShardGroup,
            _ => Sync::None,
        }
    }

    /// Whether more micro-batches may follow the running backward.
    pub fn keeps_gradients(&self) -> bool {
        self.accumulating || self.sync() != Sync::Full
    }

    pub fn check_not_broken_off(&self) -> Result<()> {
        if self.unfinished {
            refuse!(
                "an earlier backward pass failed part of the way, so the gradients are incomplete"
            );
        }
        Ok(())
    }
}

impl Engine {
    pub fn backward(
        &self,
        call: Recorded,
        gradients: Vec<Option<Buffer>>,
        input_grads: &InputGrads,
    ) -> Result<()> {
        let Recorded { unit, outermost, trains, serial, still_gathered, differentiable, saved } =
            call;
        self.progress.lock().unfinished |= trains;
        let _span = self.span("backward", unit);
        let work = || {
            if outermost {
                self.check_order_of_calls(serial);
            }
            if !still_gathered {
                self.unshard(unit)?;
            }
            let mut trace = self.graph_of(unit, saved)?;
            let unused = std::mem::take(&mut trace.unused);
            trace.watched.iter().for_each(|weight| self.usage.lock().note_gradient(*weight));
            // Its inputs then get none either, but candle's ops before it are given zeros, which would hide that.
            let is_cut_off = gradients.iter().all(Option::is_none);
            self.usage
                .lock()
                .note_call(unit, if is_cut_off { trace.reach.cut_off() } else { trace.reach });
            let mut gradients = gradients.into_iter();
            let by_output = differentiable
                .iter()
                .map(|&has_one| has_one.then(|| gradients.next()).flatten().flatten());
            let (of_inputs, store) = trace
                .backpropagate(by_output.collect())
                .map_err(|error| self.blame(unit, error))?;
            for (input, gradient) in of_inputs.into_iter().enumerate() {
                gradient.into_iter().try_for_each(|gradient| input_grads.add(input, gradient))?;
            }
            if trains {
                self.collect(store)?;
                self.note_rows_left_out(unit, &unused)?;
            }
            self.reshard(unit, After::Backward)?;
            if trains {
                self.reduce(unit)?;
            }
            if outermost { self.compare_runs() } else { Ok(()) }
        };
        self.ending_job_on_error(|| {
            self.in_pass(outermost.then_some(Pass::Backward(unit)), trains, work)
        })
    }

    /// candle's walk of each rank's loss orders the outermost calls. For sums over ranks any order will do,
    /// but experts would send one call's gradients along another's routes.
    fn check_order_of_calls(&self, serial: usize) {
        if self.units.iter().any(|unit| unit.experts.is_some()) {
            let description = format!("the backward pass of call {serial} of `{}`", self.name);
            self.mesh
                .all()
                .start(move |link, members| link.all_gather_bytes(members, description, &[]));
        }
    }

    fn graph_of(&self, unit: usize, saved: Saved) -> Result<Trace> {
        let (inputs, tracked, replay, first_run, attention) = match saved {
            Saved::Graph(trace) => return Ok(trace),
            Saved::Inputs { inputs, tracked, replay, first_run, attention } => {
                (inputs, tracked, replay, first_run, attention)
            }
        };
        let (_recording, _span) = (set_grad(true), self.span("recompute", unit));
        let (traced, of_attention) =
            reusing(attention, || self.trace(unit, inputs, &tracked, replay, true));
        let (outputs, trace) = traced?;
        let Some(of_outputs) = first_run.against(&outputs)? else {
            return self.refuse_second_run(unit, OTHER_OUTPUTS);
        };
        let comparisons = &mut self.progress.lock().comparisons;
        for (what, more) in [(OTHER_INPUTS, of_attention), (OTHER_OUTPUTS, of_outputs)] {
            comparisons.extend(more.into_iter().map(|comparison| ((unit, what), comparison)));
        }
        Ok(trace)
    }

    /// It comes before the anchor's backward, so no gradient of a wrong second run is handed out.
    fn compare_runs(&self) -> Result<()> {
        let comparisons = std::mem::take(&mut self.progress.lock().comparisons);
        first_difference(comparisons)?
            .map_or(Ok(()), |(unit, what)| self.refuse_second_run(unit, what))
    }

    fn refuse_second_run<T>(&self, unit: usize, what: &str) -> Result<T> {
        refuse!("in checkpointed unit `{}`, {what}, {CURE}", self.units[unit].name);
    }

    /// Adds the weight gradients of candle's own ops to those that ours wrote directly.
    fn collect(&self, store: GradStore) -> Result<()> {
        for id in store.get_ids() {
            let sums =
                self.param_by_id.get(id).and_then(|param| self.params[*param].gradient.as_ref());
            if let Some((sums, gradient)) = sums.zip(store.get_id(*id)) {
                sums.whole.add(Buffer::take_from(gradient)?)?;
            }
        }
        for (var, sum) in &self.ignored {
            store
                .get(var)
                .into_iter()
                .try_for_each(|gradient| sum.add(Buffer::take_from(gradient)?))?;
        }
        Ok(())
    }

    /// A core that taps every shard. Its backward waits for the reductions, and the taps then put the
    /// shards' gradients in the caller's `GradStore`. It holds the engine weakly, since the engine holds it.
    pub fn make_anchor(self: &Arc<Self>) -> Result<Tensor> {
        let device = self.mesh.all().device();
        let taps = self.variables().map(|(variable, tensor)| {
            let engine = Arc::downgrade(self);
            let tap = autograd::tap(tensor, move || {
                let engine =
                    engine.upgrade().filter(|engine| !engine.progress.lock().holds_gradients);
                engine.map_or(Ok(None), |engine| engine.take_gradient(variable))
            });
            // An offloaded shard is on the CPU.
            tap?.to_device(&device)
        });
        let engine = Arc::downgrade(self);
        autograd::core_after(&taps.collect::<Result<Vec<_>>>()?, move || match engine.upgrade() {
            Some(engine) => engine.ending_job_on_error(|| engine.finish_backward()),
            None => refuse!("the sharded model was dropped before its backward pass"),
        })
    }

    fn finish_backward(&self) -> Result<()> {
        let _span = self.span("wait for the gradients of", 0);
        let sync = self.progress.lock().sync();
        if sync == Sync::Full {
            self.reduce_deferred()?;
        }
        let own = self.usage.lock().take_report();
        let description = format!(
            "the end of a backward pass{} (model {:016x})",
            match sync {
                Sync::Full if self.progress.lock().accumulating => " of accumulate",
                Sync::Full => "",
                Sync::ShardGroup => " under defer_all_reduce",
                Sync::None => " under no_sync",
            },
            self.fingerprint
        );
        let all = self.mesh.all();
        let reports = match all.size() {
            1 => Pending::ready(own),
            _ => all.start(move |link, members| link.all_gather_bytes(members, description, &own)),
        };
        let reports = reports.wait()?;
        all.finish_reductions()?;
        {
            let progress = &mut *self.progress.lock();
            (progress.unfinished, progress.finished) = (false, progress.finished + 1);
            progress.holds_gradients = progress.keeps_gradients();
        }
        self.free_after_backward()?;
        self.usage.lock().settle(&reports, &self.params, &self.units)
    }

    /// All that trains.
    pub fn variables(&self) -> impl Iterator<Item = (Variable, &Var)> {
        let shards = self.params.iter().enumerate().filter(|(_, param)| param.is_trainable());
        let ignored =
            self.ignored.iter().enumerate().map(|(at, (var, _))| (Variable::Ignored(at), var));
        shards.map(|(at, param)| (Variable::Shard(at), &param.shard)).chain(ignored)
    }

    /// Ends an accumulation: whatever was deferred is reduced, and whatever was kept is freed.
    pub fn finish_accumulating(&self) -> Result<()> {
        self.progress.lock().check_not_broken_off()?;
        if self.ending_job_on_error(|| self.reduce_deferred())? {
            self.mesh.all().finish_reductions()?;
        }
        self.progress.lock().holds_gradients = false;
        self.free_after_backward()
    }

    /// What has accumulated; `None`, not zeros, if no rank has used the weight.
    pub fn take_gradient(&self, variable: Variable) -> Result<Option<Buffer>> {
        match variable {
            Variable::Ignored(at) => self.ignored[at].1.take(),
            Variable::Shard(at) => {
                let Some(sums) = &self.params[at].gradient else { return Ok(None) };
                Ok(sums.shard.take()?.filter(|_| self.usage.lock().take_used(at)))
            }
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Variable {
    Shard(usize),
    Ignored(usize),
}
