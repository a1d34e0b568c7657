//! The way in: from a checkpoint or a seed, and a constructor, to a sharded model.

use std::path::PathBuf;

use candle_nn::VarBuilder;
use serde::de::DeserializeOwned;

use super::catalog::Catalog;
use super::fill::Checkpoint;
use super::seeded::Seeded;
use super::{ModelFiles, Source};
use crate::shard::Blueprint;
use crate::{Error, FullyShard, Mesh, Result, ShardConfig, Sharded, Sharder};

/// Builds a model so that no rank ever holds more than its share of the weights.
///
/// The constructor gets an ordinary `VarBuilder`, whose weights have their shapes but no data. Then
/// [`FullyShard`] picks the units, and then the shards are filled. Every rank must do all this alike.
///
/// It is not `candle_nn::var_builder::ShardedVarBuilder`, which loads for tensor parallelism.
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
    origin: Origin,
    mesh: Mesh,
    config: ShardConfig,
    shared_disk: bool,
}

#[derive(Debug)]
enum Origin {
    Files(ModelFiles),
    Seed(u64),
}

impl ShardedVarBuilder {
    /// Weights from the Hub. [`Source`] has the options, for [`from_files`](Self::from_files).
    pub fn from_hub(id: &str, mesh: &Mesh, config: ShardConfig) -> Result<Self> {
        Ok(Self::from_files(&ModelFiles::open(Source::hub(id), mesh.all())?, mesh, config))
    }

    /// Weights from a folder on rank 0's disk.
    pub fn from_folder(path: impl Into<PathBuf>, mesh: &Mesh, config: ShardConfig) -> Result<Self> {
        Ok(Self::from_files(&ModelFiles::open(Source::folder(path), mesh.all())?, mesh, config))
    }

    /// Weights from safetensors, in one file or indexed, in f32, bf16 or f16. Rank 0 reads them piece
    /// by piece and sends each rank its slices.
    ///
    /// A tensor that is missing or has another shape is an error. One that the model does not ask for
    /// is a warning, through `tracing`.
    pub fn from_files(files: &ModelFiles, mesh: &Mesh, config: ShardConfig) -> Self {
        Self {
            origin: Origin::Files(files.clone()),
            mesh: mesh.clone(),
            config,
            shared_disk: false,
        }
    }

    /// Weights drawn as the constructor's `Init` hints say. They depend on the seed, the name and the
    /// element's index alone, so they are the same on every mesh.
    pub fn from_seed(seed: u64, mesh: &Mesh, config: ShardConfig) -> Self {
        Self { origin: Origin::Seed(seed), mesh: mesh.clone(), config, shared_disk: false }
    }

    /// Each rank reads its own slices, from the paths at which rank 0 found the files.
    pub fn shared_disk(self, shared_disk: bool) -> Self {
        Self { shared_disk, ..self }
    }

    /// The `config.json` that came with the weights, for the constructor.
    pub fn model_config<T: DeserializeOwned>(&self) -> Result<T> {
        match &self.origin {
            Origin::Files(files) => files.config(),
            Origin::Seed(_) => {
                Err(Error::Invalid("a model made from a seed has no config.json".into()))
            }
        }
    }

    /// Runs the constructor, shards what it made, and fills the shards.
    pub fn build<M: FullyShard>(
        self,
        construct: impl FnOnce(VarBuilder) -> candle_core::Result<M>,
    ) -> Result<Sharded<M>> {
        self.build_choosing(construct, M::fully_shard)
    }

    fn build_choosing<M>(
        self,
        construct: impl FnOnce(VarBuilder) -> candle_core::Result<M>,
        choose: impl FnOnce(&M, &mut Sharder) -> candle_core::Result<()>,
    ) -> Result<Sharded<M>> {
        let Self { origin, mesh, config, shared_disk } = self;
        let members = mesh.all().members();
        crate::random::set_rank(members.ranks[members.me]);
        match origin {
            Origin::Seed(_) if shared_disk => {
                Err(Error::Invalid("a model made from a seed reads no disk, shared or not".into()))
            }
            Origin::Seed(seed) => {
                let seeded = Seeded(seed);
                let (model, blueprint) = Blueprint::record(&mesh, &config, &seeded, construct)?;

                let model = Sharded::new(
                    model,
                    choose,
                    blueprint,
                    &mesh,
                    &config,
                    &format!("seed {seed}"),
                )?;
                seeded.fill(model.params())?;
                Ok(model)
            }
            Origin::Files(files) => {
                let checkpoint = Checkpoint {
                    name: files.source.to_string(),
                    catalog: Catalog::of(&files)?,
                    mesh: mesh.clone(),
                    shared_disk,
                };
                let (model, blueprint) = Blueprint::record(&mesh, &config, &checkpoint, construct)?;
                checkpoint.warn_of_extras(&blueprint);
                let mut model =
                    Sharded::new(model, choose, blueprint, &mesh, &config, "weights from files")?;
                checkpoint.fill(model.params()).inspect_err(|error| mesh.all().abort(error))?;
                model.bytes_read = checkpoint.catalog.bytes_read();
                Ok(model)
            }
        }
    }
}
