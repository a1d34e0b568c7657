//! The state that the units of one model share.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::thread::ThreadId;

use candle_core::{Result, Tensor, TensorId, Var};
use parking_lot::Mutex;

use super::backward::Progress;
use super::call::Scope;
use super::param::{Param, is_about_a_hollow_weight};
use super::plan::{UnitPlan, agree_on_plan, place_weights, plan_units};
use super::residency::Residency;
use super::sharder::Role;
use super::unit::Binding;
use super::usage::Usage;
use super::{Lora, ModelSpec};
use crate::autograd::Switch;
use crate::comm::Span;
use crate::error::{Error, refuse};
use crate::memory::{Accumulator, Float};
use crate::mesh::Mesh;

/// The name of a network that was given none.
const UNNAMED: &str = "model";

/// It is used from one thread at a time, and no lock is held while a unit's body runs.
pub(super) struct Engine {
    pub name: String,
    pub mesh: Mesh,
    pub params: Vec<Param>,
    pub buffers: BTreeMap<String, Tensor>,
    pub units: Vec<UnitPlan>,
    pub unit_names: Arc<[String]>,
    /// The ignored weights that train, each with this rank's gradient.
    pub ignored: Vec<(Var, Accumulator)>,
    pub lora: Option<Lora>,
    pub unfused: bool,
    /// On during the passes that give the weights gradients.
    pub gradients_wanted: Switch,
    /// Of the plan, which is the same on every rank.
    pub fingerprint: u64,
    pub param_by_id: HashMap<TensorId, usize>,
    pub buffer_ids: HashSet<TensorId>,
    /// The core that every outermost call depends on, so that its backward runs last. A model with
    /// nothing to train has none.
    pub anchor: OnceLock<Tensor>,
    /// The thread that is in a pass, and whether one has panicked there.
    pub caller: Mutex<Option<ThreadId>>,
    pub panicked: AtomicBool,
    /// The bodies that are running, outermost first.
    pub scopes: Mutex<Vec<Scope>>,
    pub residency: Mutex<Residency>,
    pub usage: Mutex<Usage>,
    pub progress: Mutex<Progress>,
}

impl Engine {
    pub fn new(spec: ModelSpec, roles: &[Role], origin: &str) -> crate::error::Result<Arc<Self>> {
        let (units, bindings) = plan_units(&spec, roles)?;
        let ModelSpec { config, mesh, drafts, buffers, variables, .. } = spec;
        let gradients_wanted = Switch::default();
        let params = place_weights(drafts, &units, &config, &mesh, &gradients_wanted)?;
        let ignored = variables.into_values().map(|var| {
            let sum = Accumulator::new(mesh.all().place(), Float::F32, var.elem_count());
            (var, sum)
        });
        let engine = Arc::new(Self {
            fingerprint: agree_on_plan(&mesh, &config, &params, &units, origin)?,
            unit_names: units.iter().map(|unit| unit.name.clone()).collect(),
            param_by_id: params
                .iter()
                .enumerate()
                .map(|(at, param)| (param.whole.id(), at))
                .collect(),
            buffer_ids: buffers.values().map(Tensor::id).collect(),
            ignored: ignored.collect(),
            anchor: OnceLock::new(),
            caller: Mutex::default(),
            panicked: AtomicBool::new(false),
            scopes: Mutex::default(),
            residency: Mutex::new(Residency::new(&params, &units, config.gathered_budget)),
            usage: Mutex::new(Usage::new(&params, &units, &config)),
            progress: Mutex::default(),
            name: config.name.unwrap_or(UNNAMED.into()),
            lora: config.lora,
            unfused: config.unfused,
            gradients_wanted,
            mesh,
            params,
            buffers,
            units,
        });
        if engine.units[0].trains {
            let anchor = engine.make_anchor()?;
            engine.anchor.get_or_init(|| anchor);
        }
        for (unit, binding) in bindings.iter().enumerate() {
            binding.get_or_init(|| Binding { engine: engine.clone(), unit });
        }
        Ok(engine)
    }

    /// The `items` that can travel in one collective, which are those of one `kind`, in their order.
    pub fn fused<T, K: PartialEq>(
        &self,
        items: impl Iterator<Item = T>,
        kind: impl Fn(&T) -> K,
    ) -> Vec<Vec<T>> {
        let mut batches: Vec<(K, Vec<T>)> = Vec::new();
        for item in items {
            let kind = kind(&item);
            match batches.iter_mut().find(|(other, _)| !self.unfused && *other == kind) {
                Some((_, batch)) => batch.push(item),
                None => batches.push((kind, vec![item])),
            }
        }
        batches.into_iter().map(|(_, batch)| batch).collect()
    }

    /// Names a collective of a unit, whose first weight is `param`.
    pub fn describe(&self, unit: usize, param: usize) -> String {
        match self.unfused {
            true => format!("`{}` in {}", self.params[param].name, self.unit_name(unit)),
            false => self.unit_name(unit),
        }
    }

    pub fn unit_name(&self, unit: usize) -> String {
        match &*self.name {
            UNNAMED => format!("unit `{}`", self.units[unit].name),
            network => format!("unit `{}` of `{network}`", self.units[unit].name),
        }
    }

    /// Marks what a unit does on this rank's timeline.
    pub fn span(&self, doing: &str, unit: usize) -> Span {
        self.mesh.all().span(|| match &*self.name {
            UNNAMED => format!("{doing} {}", self.units[unit].name),
            network => format!("{doing} {} of {network}", self.units[unit].name),
        })
    }

    /// candle lets two devices on one GPU mix, but the other one's stream would race with the gathers.
    pub fn check_device(&self, tensors: &[Tensor]) -> Result<()> {
        let own = self.mesh.all().device();
        if tensors
            .iter()
            .any(|tensor| !tensor.device().is_cpu() && !tensor.device().same_device(&own))
        {
            refuse!(
                "a tensor is on a device other than this rank's; make tensors on `world.device()`"
            );
        }
        Ok(())
    }

    pub fn fresh_core(&self) -> Result<Tensor> {
        crate::autograd::fresh_core(self.mesh.all().place())
    }

    /// Runs a part of a pass. The other ranks cannot go on without this one, so they are told at once why
    /// it cannot.
    pub fn ending_job_on_error<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _caller = self.enter()?;
        work().inspect_err(|error| self.mesh.all().abort(error))
    }

    /// Says which unit an error came from. `error` is returned as it is if an inner unit has done so.
    pub fn blame(&self, unit: usize, error: candle_core::Error) -> candle_core::Error {
        if self.mesh.all().check_not_failed().is_err() {
            return error;
        }
        let cure = match is_about_a_hollow_weight(&error) {
            true => {
                ", a weight was used that belongs to another unit and is not gathered; reach it through that \
                 unit's call, or declare it with Sharder::tie or Sharder::tie_to_root"
            }
            false => "",
        };
        Error::from(error).context(format!("in {}{cure}", self.unit_name(unit))).into()
    }
}
