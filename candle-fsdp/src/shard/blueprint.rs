//! Running a model's constructor on weights that have no data yet, and noting what it asks for.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Shape, Tensor, Var};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use parking_lot::Mutex;

use super::ShardConfig;
use super::param::{Param, is_about_a_hollow_weight};
use crate::Mesh;
use crate::error::refuse;
use crate::memory::{Float, float_of};

/// Where a model's values come from.
pub(crate) trait Supply: Sync {
    fn shape_of(&self, name: &str) -> Option<Shape>;

    /// The dtype that a weight is stored in, or why it cannot be supplied.
    fn check(&self, name: &str, shape: &Shape) -> Result<Float>;

    /// The whole of a buffer, on every rank.
    fn buffer(&self, name: &str, shape: &Shape, init: Init) -> Result<Tensor>;
}

/// What a constructor asked for.
#[derive(Default)]
pub(crate) struct Blueprint {
    pub params: Vec<Param>,
    pub buffers: BTreeMap<String, Tensor>,
    index: HashMap<String, usize>,
    pub(super) requests: Requests,
}

/// The weight that each request was for, in order. A weight that is asked for twice is tied.
#[derive(Clone, Default)]
pub(super) struct Requests(Arc<Mutex<Vec<usize>>>);

/// The requests that were made while one unit was built.
#[derive(Clone)]
pub(super) struct Span {
    pub of: Requests,
    pub range: Range<usize>,
}

thread_local! {
    /// A `VarBuilder` does not show its backend, so this is how a unit finds the one it is built from.
    static BUILDING: RefCell<Option<Requests>> = const { RefCell::new(None) };
}

impl Requests {
    pub fn params(&self) -> Vec<usize> {
        self.0.lock().clone()
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Runs `build`, and returns the requests that it made if a sharded model is being built.
    pub fn during<T>(build: impl FnOnce() -> T) -> (T, Option<Span>) {
        let Some(requests) = BUILDING.with_borrow(Clone::clone) else {
            return (build(), None);
        };
        let start = requests.0.lock().len();
        let built = build();
        let range = start..requests.0.lock().len();
        (built, Some(Span { of: requests, range }))
    }
}

impl Blueprint {
    pub fn record<M>(
        mesh: &Mesh,
        config: &ShardConfig,
        supply: &dyn Supply,
        construct: impl FnOnce(VarBuilder) -> Result<M>,
    ) -> Result<(M, Self)> {
        float_of(config.precision.compute).map_err(|error| error.context("the compute dtype"))?;
        let blueprint = Mutex::new(Self::default());
        let backend = Backend { blueprint: &blueprint, config, supply, mesh };
        let outer = BUILDING.replace(Some(blueprint.lock().requests.clone()));
        let model = construct(VarBuilder::from_backend(
            Box::new(backend),
            config.precision.compute,
            mesh.all().device(),
        ));
        BUILDING.set(outer);
        let model = model.map_err(|error| match is_about_a_hollow_weight(&error) {
            true => error.context(
                "the model's constructor computed with a sharded weight, which has no data yet; it may only \
                 take views (t, reshape, narrow). Do the cat, contiguous or cast in the forward pass, ask for \
                 another dtype with vb.to_dtype, or declare the tensor with ShardConfig::buffer",
            ),
            false => error,
        })?;
        Ok((model, blueprint.into_inner()))
    }

    pub fn has(&self, name: &str) -> bool {
        self.index.contains_key(name) || self.buffers.contains_key(name)
    }

    fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.index.get(name).map(|at| &self.params[*at].whole).or_else(|| self.buffers.get(name))
    }
}

struct Backend<'a> {
    blueprint: &'a Mutex<Blueprint>,
    config: &'a ShardConfig,
    supply: &'a dyn Supply,
    mesh: &'a Mesh,
}

impl Backend<'_> {
    fn add(
        &self,
        blueprint: &mut Blueprint,
        name: &str,
        shape: &Shape,
        init: Init,
        dtype: DType,
    ) -> Result<()> {
        let statistic = name.rsplit('.').next().is_some_and(|last| last.starts_with("running_"));
        if statistic || dtype.is_int() || self.config.buffers.matches(name) {
            let buffer = self
                .supply
                .buffer(name, shape, init)?
                .to_dtype(dtype)?
                .to_device(&self.mesh.all().device())?;
            // Batch norm updates a variable in place, but copies anything else, and we would then
            // save the statistics that it started with.
            let buffer = if statistic { Var::from_tensor(&buffer)?.into_inner() } else { buffer };
            blueprint.buffers.insert(name.into(), buffer);
            return Ok(());
        }
        let float =
            float_of(dtype).map_err(|error| error.context(format!("the dtype of `{name}`")))?;
        let (stored, trainable) =
            (self.supply.check(name, shape)?, !self.config.frozen.matches(name));
        blueprint.index.insert(name.into(), blueprint.params.len());
        blueprint.params.push(Param::new(
            name,
            shape.clone(),
            float,
            stored,
            init,
            self.mesh,
            trainable,
        )?);

        Ok(())
    }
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
        if !device.same_device(&self.mesh.all().device()) {
            refuse!(
                "`{name}` is asked for on {:?}, which is not the device of this rank",
                device.location()
            );
        }
        let dtype =
            if dtype.is_float() && self.config.kept_f32.matches(name) { DType::F32 } else { dtype };
        let blueprint = &mut *self.blueprint.lock();
        if !blueprint.has(name) {
            self.add(blueprint, name, &shape, init, dtype)?;
        }
        blueprint.requests.0.lock().extend(blueprint.index.get(name));
        let tensor = blueprint.tensor(name).ok_or(candle_core::Error::UnwrapNone)?;
        let first = (tensor.shape(), tensor.dtype());
        if first != (&shape, dtype) {
            refuse!(
                "`{name}` is asked for as {:?}, but was first asked for as {first:?}",
                (&shape, dtype)
            );
        }
        Ok(tensor.clone())
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        let known = self.blueprint.lock().tensor(name).map(|tensor| tensor.shape().clone());
        match known.or_else(|| self.supply.shape_of(name)) {
            Some(shape) => self.get(shape, name, Init::default(), dtype, device),
            None => {
                refuse!("`{name}` is asked for without a shape, and no checkpoint gives it one")
            }
        }
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.supply.shape_of(name).is_some() || self.blueprint.lock().has(name)
    }
}
