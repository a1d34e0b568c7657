//! The engine's parts, the lock around them, and what the forward and the backward pass share.

use std::cell::RefCell;
use std::sync::{Arc, OnceLock};

use candle_core::{Result, Tensor};
use parking_lot::{Mutex, MutexGuard};

use super::audit::GradAudit;
use super::call_stack::{CallStack, Frame, Pass};
use super::offloader::Offloader;
use super::plan::{ModelPlan, UnitPlan};
use super::reducer::GradReducer;
use super::store::ParamStore;
use super::trace::{Trace, Tracer, Tracked};
use super::unsharder::{After, Unsharder};
use crate::autograd::Switch;
use crate::shard::config::ShardConfig;

/// The user's code inside a call of a unit, from flat inputs to flat outputs.
pub(crate) type Body<'a> = Box<dyn FnOnce(Vec<Tensor>) -> Result<Vec<Tensor>> + 'a>;
/// The same code again, for a checkpointed unit's backward pass to recompute with.
pub(crate) type Replay = Box<dyn FnOnce(Vec<Tensor>) -> Result<Vec<Tensor>> + Send>;

/// What the units of one model share. It serves one thread at a time.
pub(crate) struct Engine {
    pub plan: Arc<ModelPlan>,
    pub store: Arc<ParamStore>,
    state: Mutex<State>,
}

pub(crate) struct State {
    pub calls: CallStack,
    pub unsharder: Unsharder,
    pub reducer: GradReducer,
    pub offloader: Offloader,
    pub audit: GradAudit,
}

/// The way from a module to the engine that runs it.
pub(crate) struct Binding {
    pub engine: Arc<Engine>,
    pub unit: usize,
}

/// Filled when the model has been built, if the engine runs the module.
pub(crate) type BindingSlot = Arc<OnceLock<Binding>>;

impl Binding {
    pub fn plan(&self) -> &UnitPlan {
        &self.engine.plan.units[self.unit]
    }
}

/// Ends a thread's claim on the engine, also after a panic.
struct Release<'a>(&'a Engine);

impl Drop for Release<'_> {
    fn drop(&mut self) {
        self.0.state().calls.release();
    }
}

thread_local! {
    /// The engine whose pass this thread is in. A body is plain model code, so layers find their engine here.
    static RUNNING: RefCell<Option<Arc<Engine>>> = const { RefCell::new(None) };
}

/// Puts back the engine that the thread was running before, also after a panic.
struct Running(Option<Arc<Engine>>);

impl Drop for Running {
    fn drop(&mut self) {
        RUNNING.set(self.0.take());
    }
}

impl Engine {
    pub fn running() -> Option<Arc<Self>> {
        RUNNING.with_borrow(Clone::clone)
    }

    pub fn new(
        plan: ModelPlan,
        store: ParamStore,
        config: &ShardConfig,
        gradients_wanted: Switch,
    ) -> Self {
        let (plan, store) = (Arc::new(plan), Arc::new(store));
        let state = State {
            calls: CallStack::new(gradients_wanted),
            unsharder: Unsharder::new(plan.clone(), store.clone(), config.gathered_budget),
            reducer: GradReducer::new(plan.clone(), store.clone()),
            offloader: Offloader::default(),
            audit: GradAudit::new(plan.clone(), store.clone(), &config.possibly_unused),
        };
        Self { plan, store, state: Mutex::new(state) }
    }

    /// The engine's one lock. It must not be held while a body or candle's backward runs, as those call back in.
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Runs a part of a pass. The other ranks cannot go on without this one, so an error is sent to them at once.
    pub fn ending_job_on_error<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        // A call that is refused here has done nothing, so the job goes on.
        let is_outermost = self.state().calls.claim(&self.plan.name)?;
        let _release = is_outermost.then(|| Release(self));
        work().inspect_err(|error| self.plan.mesh.all().abort(error))
    }

    /// Runs `work` as `pass`. A call inside another has no pass of its own.
    pub fn in_pass<T>(
        self: &Arc<Self>,
        pass: Option<Pass>,
        gradients_wanted: bool,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let outer = Running(RUNNING.replace(Some(self.clone())));
        let Some(pass) = pass else { return work() };
        if let Pass::Forward { .. } = pass {
            self.expire_gathered();
            let is_split =
                |outer: &Arc<Self>| outer.state().calls.split.is_some_and(|split| !split.is_joined);
            let is_in_a_split = outer.0.as_ref().is_some_and(is_split);
            self.state().calls.is_in_anothers_split = is_in_a_split;
        }
        let mut state = self.state();
        state.calls.begin_pass(pass, gradients_wanted);
        state.unsharder.begin_pass(pass);
        drop(state);
        let result = work();
        let mut state = self.state();
        state.calls.end_pass();
        state.unsharder.end_pass(pass);
        result
    }

    /// Runs a body in `frame`, and also returns the token of the last call that it made.
    pub fn in_frame(
        &self,
        frame: Frame,
        body: impl FnOnce() -> Result<Vec<Tensor>>,
    ) -> Result<(Vec<Tensor>, Tensor)> {
        self.state().calls.frames.push(frame);
        let outputs = body();
        let frame = self.state().calls.frames.pop().ok_or(candle_core::Error::UnwrapNone)?;
        Ok((outputs?, frame.last))
    }

    /// Runs a body in a graph of its own, which is returned with the outputs.
    pub fn trace(
        &self,
        unit: usize,
        mut inputs: Vec<Tensor>,
        tracked: &[Tracked],
        body: Body,
        replaying: bool,
    ) -> Result<(Vec<Tensor>, Trace)> {
        let tracer = Tracer::start(&self.plan, &mut inputs, tracked)?;
        let frame = Frame { unit, last: tracer.first_token(), replaying };
        let (outputs, last_call) = self.in_frame(frame, || body(inputs))?;
        let is_first = !self.state().audit.has_run_backward(unit);
        let name = &self.plan.units[unit].name;
        let trace = tracer.finish(name, &self.store, &outputs, last_call, is_first)?;
        Ok((outputs, trace))
    }

    /// Whether the values of a recomputation are compared with the first run's. That makes the host wait for a
    /// GPU, so there only a unit's first backward does it.
    pub fn checks_recomputation(&self, unit: usize) -> bool {
        self.plan.mesh.all().place().gpu().is_none() || !self.state().audit.has_run_backward(unit)
    }

    /// Gives the unit's weights their data, until a matching [`Self::reshard`].
    pub fn unshard(&self, unit: usize) -> Result<()> {
        let State { calls, unsharder, .. } = &mut *self.state();
        unsharder.unshard(unit, calls.pass())
    }

    pub fn reshard(&self, unit: usize, after: After) -> Result<()> {
        let State { calls, unsharder, reducer, .. } = &mut *self.state();
        unsharder.reshard(unit, after, calls.pass(), reducer.mode())
    }

    /// Assumes that an optimizer has changed the shards, since `Var::set` tells nobody. None does so while
    /// gradients accumulate.
    pub fn expire_gathered(&self) {
        let State { unsharder, reducer, .. } = &mut *self.state();
        if !reducer.holds_gradients {
            unsharder.expire();
        }
    }

    /// Gives the units' weights their data until [`Self::free`].
    pub fn pin(&self, mut units: impl Iterator<Item = usize>) -> Result<()> {
        self.state().calls.check_outside_calls("unshard")?;
        self.expire_gathered();
        units.try_for_each(|unit| self.state().unsharder.pin(unit))
    }

    /// Drops every copy of these weights, whatever kept it.
    pub fn free(&self, mut params: impl Iterator<Item = usize>) -> Result<()> {
        let State { calls, unsharder, .. } = &mut *self.state();
        calls.check_outside_calls("reshard or change weights")?;
        params.try_for_each(|at| unsharder.free(at))
    }
}
