//! Building a sharded model from its constructor, with weights from files, from memory or from a seed.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, PoisonError};

use candle_core::{Shape, Tensor};
use candle_nn::{VarBuilder, VarMap};
use serde::de::DeserializeOwned;

use super::catalog::Catalog;
use super::loader::Loader;
use super::options::Options;
use super::{Initial, ModelFiles, Source, Strictness};
use crate::error::{Error, Result};
use crate::mesh::Mesh;
use crate::shard::{
    FullyShard, LoadReport, ModelSpec, ShardConfig, Sharded, Sharder, start_token_rows,
};

/// Builds a model so that no rank ever holds more than its share of the weights.
///
/// The constructor gets an ordinary `VarBuilder`, whose weights have their shapes but no data. Then
/// [`FullyShard`] picks the units, and then the shards are filled. Every rank must do all this alike.
///
/// This type is not `candle_nn::var_builder::ShardedVarBuilder`, which loads for tensor parallelism.
///
/// ```
/// use candle_core::{DType, Device, Module, Tensor};
/// use candle_fsdp::{FullyShard, Mesh, ShardConfig, ShardedVarBuilder, Sharder, Unit, World};
///
/// struct Model(Unit<candle_nn::Linear>);
///
/// impl FullyShard for Model {
///     fn fully_shard(&self, sharder: &mut Sharder) -> candle_core::Result<()> {
///         sharder.shard(&self.0)
///     }
/// }
///
/// World::threads(2, |world| {
///     let model = ShardedVarBuilder::from_seed(0, &Mesh::sharded(world)?, ShardConfig::new())
///         .build(|vb| Unit::new(vb.pp("layer"), |vb| candle_nn::linear(4, 3, vb)).map(Model))?;
///     assert_eq!(model.var_map().data().lock().unwrap()["layer.weight"].dims(), [6]);
///
///     let x = Tensor::ones((1, 4), DType::F32, &Device::Cpu)?;
///     let gradients = model.run(|model| model.0.forward(&x))?.sum_all()?.backward()?;
///     assert!(model.vars().iter().all(|shard| gradients.get(shard).is_some()));
///     candle_fsdp::Result::Ok(())
/// })?;
/// # candle_fsdp::Result::Ok(())
/// ```
#[derive(Debug)]
pub struct ShardedVarBuilder {
    origin: WeightOrigin,
    mesh: Mesh,
    config: ShardConfig,
    options: Options,
}

enum WeightOrigin {
    Files(Box<ModelFiles>),
    Memory(HashMap<String, Tensor>),
    Seed,
}

impl ShardedVarBuilder {
    /// Weights from the Hub, which needs the default feature `hub`. For a revision, a subfolder or
    /// a token, give [`from_files`](Self::from_files) a [`Source`].
    pub fn from_hub(id: &str, mesh: &Mesh, config: ShardConfig) -> Result<Self> {
        Ok(Self::from_files(&ModelFiles::open(Source::hub(id), mesh.all())?, mesh, config))
    }

    /// Weights from a folder on rank 0's disk.
    pub fn from_folder(path: impl Into<PathBuf>, mesh: &Mesh, config: ShardConfig) -> Result<Self> {
        Ok(Self::from_files(&ModelFiles::open(Source::folder(path), mesh.all())?, mesh, config))
    }

    /// Weights from safetensors, or else from PyTorch's `.bin` files, in one file or indexed, in f32, bf16,
    /// f16 or fp8. Rank 0 reads them piece by piece and sends each rank its slices.
    pub fn from_files(files: &ModelFiles, mesh: &Mesh, config: ShardConfig) -> Self {
        Self::new(WeightOrigin::Files(files.clone().into()), mesh, config)
    }

    /// Weights and buffers from rank 0's `tensors`, which may be on any device and are copied. The
    /// other ranks' `tensors` are ignored.
    pub fn from_tensors(
        tensors: HashMap<String, Tensor>,
        mesh: &Mesh,
        config: ShardConfig,
    ) -> Self {
        Self::new(WeightOrigin::Memory(tensors), mesh, config)
    }

    /// [`from_tensors`](Self::from_tensors) for the variables of an unsharded model.
    pub fn from_var_map(map: &VarMap, mesh: &Mesh, config: ShardConfig) -> Self {
        let vars = map.data().lock().unwrap_or_else(PoisonError::into_inner);
        let tensors = vars.iter().map(|(name, var)| (name.clone(), var.as_detached_tensor()));
        Self::from_tensors(tensors.collect(), mesh, config)
    }

    /// Weights drawn as the constructor's `Init` hints say. They depend on the seed, the name and the
    /// element's index alone, so they are the same on every mesh.
    pub fn from_seed(seed: u64, mesh: &Mesh, config: ShardConfig) -> Self {
        Self::new(WeightOrigin::Seed, mesh, config).seed(seed)
    }

    fn new(origin: WeightOrigin, mesh: &Mesh, config: ShardConfig) -> Self {
        Self { origin, mesh: mesh.clone(), config, options: Options::default() }
    }

    /// Each rank reads its own slices, from the paths at which rank 0 found the files.
    pub fn shared_disk(mut self, shared_disk: bool) -> Self {
        self.options.shared_disk = shared_disk;
        self
    }

    /// By default, a weight that is stored and computed in bf16 starts its f32 master at a random
    /// one of the numbers that round to its stored value. The first forward pass is the same, but
    /// on average a small update changes the bf16 value at once, and not only when updates add up
    /// to half a step of bf16.
    ///
    /// With `false` masters start at the stored values, as PyTorch's do. With `true` it is an error if there
    /// is no such weight.
    pub fn dither(mut self, dither: bool) -> Self {
        self.options.dither = Some(dither);
        self
    }

    /// Marks the stored tensors that match `pattern`, such as `*.inv_freq`, as unneeded. They are
    /// neither an error nor a warning if the model does not ask for them.
    pub fn leftover(mut self, pattern: impl Into<String>) -> Self {
        self.options.leftovers.push(pattern);
        self
    }

    /// The weights that match `pattern`, such as `classifier.*`, start afresh if the checkpoint has them in
    /// another shape, or lacks them: as [`init`](Self::init) says, or else as the constructor's hint does.
    /// This gives a pretrained model a new head. It can be called again for more.
    pub fn ignore_mismatched_sizes(mut self, pattern: impl Into<String>) -> Self {
        self.options.may_mismatch.push(pattern);
        self
    }

    /// Says that the checkpoint has `prefix`, such as `model.`, before each of the model's names.
    /// Tensors without it are taken for another model's, and ignored.
    pub fn prefix(mut self, prefix: impl Into<String>) -> Self {
        self.options.prefix = prefix.into();
        self
    }

    /// Whether a missing or an unexpected tensor is an error. [`Sharded::load_report`] lists both.
    pub fn strictness(mut self, strictness: Strictness) -> Self {
        self.options.strictness = strictness;
        self
    }

    /// The seed of the weights that are drawn and not loaded, such as adapters; 0 by default.
    pub fn seed(mut self, seed: u64) -> Self {
        self.options.seed = seed;
        self
    }

    /// Sets a callback that says how to initialise each weight or buffer that the checkpoint lacks;
    /// without a checkpoint, that is all of them. For `None`, the tensor is treated as if there
    /// were no callback.
    ///
    /// The callback may be asked more than once, and must give the same answers on every rank.
    pub fn init(
        mut self,
        init: impl Fn(&str, &Shape) -> Option<Initial> + Send + Sync + 'static,
    ) -> Self {
        self.options.init = Some(Box::new(init));
        self
    }

    /// The `config.json` that came with the weights, for the constructor.
    pub fn model_config<T: DeserializeOwned>(&self) -> Result<T> {
        match &self.origin {
            WeightOrigin::Files(files) => files.config(),
            origin => Err(Error::Invalid(format!(
                "a model made from {} has no config.json",
                origin.kind()
            ))),
        }
    }

    /// Runs the constructor, shards what it made, and fills the shards.
    pub fn build<M: FullyShard>(
        self,
        construct: impl FnOnce(VarBuilder) -> candle_core::Result<M>,
    ) -> Result<Sharded<M>> {
        self.build_choosing(construct, M::fully_shard)
    }

    /// [`build`](Self::build) for a model with no [`FullyShard`]: `rule` picks its units. A model
    /// with no [`crate::Unit`] and no layer of [`crate::nn`] is a single unit, which is unsharded
    /// while it runs.
    pub fn build_auto<M>(
        self,
        rule: crate::shard::AutoWrap,
        construct: impl FnOnce(VarBuilder) -> candle_core::Result<M>,
    ) -> Result<Sharded<M>> {
        self.build_choosing(construct, |_, sharder| sharder.shard_by(&rule))
    }

    fn build_choosing<M>(
        self,
        construct: impl FnOnce(VarBuilder) -> candle_core::Result<M>,
        choose: impl FnOnce(&M, &mut Sharder) -> candle_core::Result<()>,
    ) -> Result<Sharded<M>> {
        let Self { origin, mesh, config, options } = self;
        let (all, agreed) = (mesh.all(), format!("weights from {} ({options:?})", origin.kind()));
        crate::random::set_rank(all.members().ranks[all.rank()]);
        let loader =
            Arc::new(Loader { catalog: origin.open(&options, &mesh)?, options, all: all.clone() });

        let (model, spec) = ModelSpec::record(&mesh, &config, loader.clone(), construct)?;
        let report = loader.report(&spec)?;
        let mut model = Sharded::new(model, choose, spec, &agreed)?;
        let filled = loader.fill(model.params()).and_then(|()| start_token_rows(model.params()));
        filled.inspect_err(|error| all.abort(error))?;
        model.bytes_read = loader.catalog.as_ref().map_or(0, |catalog| catalog.bytes_read());
        model.report = report;
        Ok(model)
    }
}

impl<M> Sharded<M> {
    /// The model's tensors that its checkpoint lacked, and the checkpoint's that the model did not use.
    pub fn load_report(&self) -> &LoadReport {
        &self.report
    }
}

impl WeightOrigin {
    fn kind(&self) -> &'static str {
        match self {
            Self::Files(_) => "files",
            Self::Memory(_) => "tensors in memory",
            Self::Seed => "a seed",
        }
    }

    fn open(self, options: &Options, mesh: &Mesh) -> Result<Option<Catalog>> {
        let kind = self.kind();
        let refuse = |why| Err(Error::Invalid(format!("a model made from {kind} {why}")));
        let catalog = match self {
            Self::Files(files) => Catalog::of(&files)?,
            _ if options.shared_disk => return refuse("reads no disk, shared or not"),
            Self::Memory(tensors) => {
                Catalog::in_memory("rank 0's map of tensors", mesh.all(), || Ok(tensors))?
            }
            Self::Seed
                if !options.prefix.is_empty() || options.strictness != Strictness::default() =>
            {
                return refuse("has no checkpoint for a prefix or a strictness to apply to");
            }
            Self::Seed => return Ok(None),
        };
        catalog.under(&options.prefix).map(Some)
    }
}

impl std::fmt::Debug for WeightOrigin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Files(files) => files.fmt(f),
            other => f.write_str(other.kind()),
        }
    }
}
