//! Running a model's constructor on weights that have no data yet, and noting what it asks for.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, OnceLock};

use candle_core::{DType, Device, Result, Shape, Tensor, Var};
use candle_fsdp_kernels::Code;
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use parking_lot::Mutex;

use super::modules::Modules;
use super::token_rows::TokenRows;
use crate::error::refuse;
use crate::memory::{Float, float_of};
use crate::mesh::Mesh;
use crate::shard::config::ShardConfig;
use crate::shard::param::{ParamSpec, is_about_a_hollow_weight, storage_address};

/// Where a model's values come from.
pub(crate) trait WeightSource: Send + Sync {
    fn shape_of(&self, name: &str) -> Option<Shape>;

    /// The dtype that a weight is stored in, or why it cannot be supplied.
    fn check(&self, name: &str, shape: &Shape) -> Result<Float>;

    /// The form of a weight that is stored as codes, if those can be held as they are.
    fn code_of(&self, _name: &str, _shape: &Shape) -> Result<Option<Code>> {
        Ok(None)
    }

    /// Reads the whole of a buffer, on every rank.
    fn buffer(&self, name: &str, shape: &Shape, init: Init) -> Result<Tensor>;

    /// Takes `second` for another name of `first`, unless both are stored with different values. Returns
    /// whether it does.
    fn tie(&self, _first: &str, _second: &str) -> Result<bool> {
        Ok(true)
    }
}

/// All that a model's constructor asked for.
pub(crate) struct ModelSpec {
    pub(crate) config: ShardConfig,
    pub(crate) mesh: Mesh,
    pub(crate) weight_source: Arc<dyn WeightSource>,
    pub(crate) params: Vec<ParamSpec>,
    /// The tensors that are not sharded: buffers, and ignored weights.
    pub(crate) buffers: BTreeMap<String, Tensor>,
    /// The ignored weights that train.
    pub(crate) variables: BTreeMap<String, Var>,
    pub(crate) modules: Modules,
    /// For the weight of each embedding and linear layer, where its layers will find any rows that train.
    pub(crate) token_rows: HashMap<usize, Arc<OnceLock<TokenRows>>>,
    /// Whether anything that was asked for so far may train.
    pub(crate) trains_so_far: bool,
    /// For each weight that a config ties, its name and the other name that files may hold it under.
    pub(crate) ties: Vec<[String; 2]>,
    by_name: HashMap<String, usize>,
    by_storage: HashMap<usize, usize>,
}

thread_local! {
    /// A `VarBuilder` does not show its backend, so this is how units and layers find the model that they are part of.
    static BUILDING: RefCell<Option<Arc<Mutex<ModelSpec>>>> = const { RefCell::new(None) };
}

/// Puts back what the thread was building before, also after a panic.
struct Building(Option<Arc<Mutex<ModelSpec>>>);

impl Drop for Building {
    fn drop(&mut self) {
        BUILDING.set(self.0.take());
    }
}

impl ModelSpec {
    pub fn record<M>(
        mesh: &Mesh,
        config: &ShardConfig,
        weight_source: Arc<dyn WeightSource>,
        construct: impl FnOnce(VarBuilder) -> Result<M>,
    ) -> Result<(M, Self)> {
        float_of(config.precision.compute).map_err(|error| error.context("the compute dtype"))?;
        config.lora.iter().try_for_each(|lora| lora.check())?;
        let spec = Arc::new(Mutex::new(Self::new(mesh, config, weight_source.clone())));
        let backend = Backend { spec: &spec, weight_source: &*weight_source };
        let building = Building(BUILDING.replace(Some(spec.clone())));
        let model = construct(VarBuilder::from_backend(
            Box::new(backend),
            config.precision.compute,
            mesh.all().device(),
        ));
        drop(building);
        let model = model.map_err(|error| match is_about_a_hollow_weight(&error) {
            true => error.context(
                "the model's constructor computed with a sharded weight, which has no data yet; it may only \
                 take views (t, reshape, narrow). Do the cat, contiguous or cast in the forward pass, ask for \
                 another dtype with vb.to_dtype, or declare the tensor with ShardConfig::buffer",
            ),
            false => error,
        })?;
        let mut spec = Arc::into_inner(spec).ok_or(candle_core::Error::UnwrapNone)?.into_inner();
        spec.choose_base()?;
        spec.add_adapters()?;
        spec.add_token_rows()?;
        Ok((model, spec))
    }

    fn new(mesh: &Mesh, config: &ShardConfig, weight_source: Arc<dyn WeightSource>) -> Self {
        Self {
            weight_source,
            config: config.clone(),
            mesh: mesh.clone(),
            params: Vec::new(),
            buffers: BTreeMap::new(),
            variables: BTreeMap::new(),
            modules: Modules::new(),
            token_rows: HashMap::new(),
            trains_so_far: false,
            ties: Vec::new(),
            by_name: HashMap::new(),
            by_storage: HashMap::new(),
        }
    }

    /// Runs `change` on the spec of the sharded model that this thread is building, if there is one.
    pub(crate) fn with_current<T>(change: impl FnOnce(&mut Self) -> T) -> Option<T> {
        BUILDING.with_borrow(|building| building.as_ref().map(|spec| change(&mut spec.lock())))
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensor(name).is_some()
    }

    /// The name and shape of each weight and buffer, and whether it is an adapter's.
    pub fn tensors(&self) -> impl Iterator<Item = (&String, &Shape, bool)> {
        let weights = self.params.iter().map(|param| (&param.name, &param.shape, param.is_new));
        weights.chain(self.buffers.iter().map(|(name, buffer)| (name, buffer.shape(), false)))
    }

    pub(crate) fn weight_named(&self, name: &str) -> Option<usize> {
        self.by_name.get(name).copied()
    }

    /// The weight that `tensor` is, or is a view of.
    pub(crate) fn weight_of(&self, tensor: &Tensor) -> Option<usize> {
        self.by_storage.get(&storage_address(tensor)).copied()
    }

    pub(crate) fn add_param(&mut self, param: ParamSpec) -> usize {
        let at = self.params.len();
        self.by_name.insert(param.name.clone(), at);
        self.by_storage.insert(storage_address(&param.unsharded), at);
        self.params.push(param);
        at
    }

    fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.weight_named(name)
            .map(|at| &self.params[at].unsharded)
            .or_else(|| self.buffers.get(name))
    }

    fn shape_of(&self, name: &str) -> Option<&Shape> {
        self.weight_named(name)
            .map(|at| &self.params[at].shape)
            .or_else(|| self.buffers.get(name).map(Tensor::shape))
    }

    fn is_buffer(&self, name: &str, dtype: DType) -> bool {
        is_statistic(name) || dtype.is_int() || self.config.buffers.matches(name)
    }

    fn dtype_of(&self, name: &str, asked: DType) -> DType {
        if !self.is_buffer(name, asked) && self.config.ignored.matches(name) {
            return DType::F32;
        }
        self.config.compute_dtype_of(name).filter(|_| asked.is_float()).unwrap_or(asked)
    }

    fn add(&mut self, name: &str, shape: &Shape, init: Init, dtype: DType) -> Result<()> {
        let (config, weight_source) = (&self.config, self.weight_source.clone());
        let is_base = config.lora.as_ref().is_some_and(|lora| {
            let tied = self.ties.iter().filter(|[first, _]| first == name);
            let mut names = tied.map(|[_, second]| &**second).chain([name]);
            !lora.also_trained.matches(name) && !names.any(|name| lora.is_in_a_saved_module(name))
        });
        let (trainable, is_buffer) =
            (!is_base && !config.frozen.matches(name), self.is_buffer(name, dtype));
        if is_buffer || config.ignored.matches(name) {
            let mut tensor = weight_source
                .buffer(name, shape, init)?
                .to_dtype(dtype)?
                .to_device(&self.mesh.all().device())?;
            let trains = trainable && !is_buffer;
            // Batch norm updates a variable in place, but copies anything else, and we would then
            // save the statistics that it started with.
            if trains || is_statistic(name) {
                let variable = Var::from_tensor(&tensor)?;
                self.variables.extend(trains.then(|| (name.into(), variable.clone())));
                tensor = variable.into_inner();
            }
            self.buffers.insert(name.into(), tensor);
            return Ok(());
        }
        let float =
            float_of(dtype).map_err(|error| error.context(format!("the dtype of `{name}`")))?;
        let stored = weight_source.check(name, shape)?;
        let master = if trainable || config.is_average() && !is_base { Float::F32 } else { stored };
        let (part, expert_dim) = self.own_part(name, shape)?;
        // Nothing before the first weight that trains needs a gradient, and tracking it would cost a graph.
        let is_watched = !trainable
            && self.trains_so_far
            && is_scale_of_a_norm(name, shape)
            && !config.possibly_unused.matches(name);
        self.trains_so_far |= trainable;
        let tracked = trainable || is_watched;
        let param = ParamSpec::new(name, &part, float, init, tracked, self.mesh.all().place())?;
        let shape = shape.clone();
        self.add_param(ParamSpec {
            trainable,
            is_watched,
            stored,
            master,
            shape,
            expert_dim,
            ..param
        });
        Ok(())
    }

    /// The shape of what this rank computes with, and the dimension that the parallel plan splits.
    fn own_part(&self, name: &str, shape: &Shape) -> Result<(Shape, Option<usize>)> {
        let Some((pattern, dim)) = self.config.parallel_plan.rule_for(name) else {
            return Ok((shape.clone(), None));
        };
        let (mut dims, parts) = (shape.dims().to_vec(), self.mesh.expert_group().size());
        match dims.get_mut(*dim) {
            Some(size) if size.is_multiple_of(parts) => *size /= parts,
            _ => refuse!(
                "`{name}` is {shape:?}, so the plan's `{pattern}` cannot split its dimension {dim} equally among {parts} ranks"
            ),
        }
        Ok((dims.into(), Some(*dim)))
    }
}

/// Whether the name is like `input_layernorm.weight`, `LayerNorm.weight` or `ln_1.weight`.
fn is_scale_of_a_norm(name: &str, shape: &Shape) -> bool {
    let module = name.strip_suffix(".weight").and_then(|module| module.rsplit('.').next());
    let module = module.unwrap_or_default().to_lowercase();
    let mut words = module.split(|c: char| !c.is_alphabetic());
    shape.rank() == 1 && (module.contains("norm") || words.any(|word| word == "ln"))
}

fn is_statistic(name: &str) -> bool {
    name.rsplit('.').next().is_some_and(|last| last.starts_with("running_"))
}

/// The back end of the constructor's `VarBuilder`. It hands out hollow weights, and notes each in the spec.
struct Backend<'a> {
    spec: &'a Mutex<ModelSpec>,
    weight_source: &'a dyn WeightSource,
}

impl SimpleBackend for Backend<'_> {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let spec = &mut *self.spec.lock();
        if !device.same_device(&spec.mesh.all().device()) {
            refuse!(
                "`{name}` is asked for on {:?}, which is not the device of this rank",
                device.location()
            );
        }
        let dtype = spec.dtype_of(name, dtype);
        if !spec.has(name) {
            spec.add(name, &shape, init, dtype)?;
        }
        let (weight, is_variable) = (spec.weight_named(name), spec.variables.contains_key(name));
        let module = spec.modules.current();
        module.weights.extend(weight);
        module.has_variable |= is_variable;
        let tensor = spec.tensor(name).ok_or(candle_core::Error::UnwrapNone)?;
        let first = (spec.shape_of(name).unwrap_or(&shape), tensor.dtype());
        if first != (&shape, dtype) {
            refuse!(
                "`{name}` is asked for as {:?}, but was first asked for as {first:?}",
                (&shape, dtype)
            );
        }
        Ok(tensor.clone())
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        let known = self.spec.lock().shape_of(name).cloned();
        match known.or_else(|| self.weight_source.shape_of(name)) {
            Some(shape) => self.get(shape, name, Init::default(), dtype, device),
            None => {
                refuse!("`{name}` is asked for without a shape, and no checkpoint gives it one")
            }
        }
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.weight_source.shape_of(name).is_some() || self.spec.lock().has(name)
    }
}
