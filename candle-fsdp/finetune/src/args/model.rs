//! The flags that say which model to load.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use candle_core::DType;
use candle_fsdp::{Group, Hardware, Mesh, ModelFiles, Source, World};
use candle_fsdp_models::decoder::{self, DecoderConfig};
use candle_fsdp_models::wan::{self, Expert, WanConfig};
use serde_json::Value;

/// `--model` and the flags that go with it, to flatten into a program's own.
#[derive(clap::Args, Debug)]
#[command(next_help_heading = "Model")]
pub struct ModelArgs {
    /// A Hub id, a folder with config.json and safetensors, or one .safetensors; a diffusers pipeline means its transformer
    #[arg(long, value_name = "ID_OR_PATH")]
    pub model: PathBuf,
    /// A branch, tag or commit of a Hub model
    #[arg(long)]
    revision: Option<String>,
    /// The folder within the model that has its config and weights
    #[arg(long)]
    subfolder: Option<String>,
    /// The .safetensors within the model that has the weights, as in a Hub repository of repacks
    #[arg(long, value_name = "NAME")]
    model_file: Option<String>,
    /// Wan 2.2 A14B: which of its two models, and so which timesteps
    #[arg(long, value_enum)]
    expert: Option<NoiseLevel>,
    /// Each rank reads its own slices of the weights, not rank 0 for all
    #[arg(long)]
    pub shared_disk: bool,
    /// The dtype that weights are gathered and computed in; the master copy stays f32 [default: f32 on a CPU, bf16 on a GPU]
    #[arg(long, value_enum)]
    param_dtype: Option<Precision>,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug)]
enum NoiseLevel {
    High,
    Low,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Precision {
    #[default]
    F32,
    Bf16,
    F16,
}

impl From<Precision> for DType {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::F32 => Self::F32,
            Precision::Bf16 => Self::BF16,
            Precision::F16 => Self::F16,
        }
    }
}

/// The config of one of the built-in models.
pub enum Architecture {
    /// A Llama, or any other language model of [`decoder`].
    Llama(Box<DecoderConfig>),
    /// A Wan video transformer.
    Wan(Box<WanConfig>),
}

impl ModelArgs {
    /// `--param-dtype`, or its default on the device of `mesh`.
    pub fn compute_dtype(&self, mesh: &Mesh) -> DType {
        self.compute_dtype_of(mesh.all())
    }

    pub(crate) fn compute_dtype_of(&self, ranks: &Group) -> DType {
        self.compute_dtype_on(if ranks.device().is_cpu() { Hardware::Cpu } else { Hardware::Cuda })
    }

    pub(crate) fn compute_dtype_on(&self, hardware: Hardware) -> DType {
        self.param_dtype
            .map_or(if hardware == Hardware::Cpu { DType::F32 } else { DType::BF16 }, DType::from)
    }

    /// Finds the model, which must be a built-in one, and reads its config. Every rank must call it.
    pub fn open(&self, world: &World) -> Result<(ModelFiles, Architecture)> {
        self.open_with(decoder::open, wan::open, world)
    }

    /// [`Self::open`] for a run that reads no weights, and so should download none.
    pub(crate) fn open_config(&self, world: &World) -> Result<(ModelFiles, Architecture)> {
        let open_decoder = |files: ModelFiles| files.config().map(|config| (files, config));
        self.open_with(open_decoder, wan::open_config, world)
    }

    /// Finds a Wan. Of A14B it is the model of `--expert`, or else the high-noise one if that is there.
    pub(crate) fn open_any_expert(&self, world: &World) -> Result<(ModelFiles, WanConfig)> {
        self.any_expert_with(wan::open, world)
    }

    /// The config of [`Self::open_any_expert`], for which no weights are downloaded.
    pub(crate) fn config_of_any_expert(&self, world: &World) -> Result<WanConfig> {
        Ok(self.any_expert_with(wan::open_config, world)?.1)
    }

    fn any_expert_with(
        &self,
        open_wan: impl Fn(
            Source,
            Option<Expert>,
            &Group,
        ) -> candle_fsdp::Result<(ModelFiles, WanConfig)>,
        world: &World,
    ) -> Result<(ModelFiles, WanConfig)> {
        let open = |source: Source, given, group: &Group| {
            let needs_another = |found: &candle_fsdp::Result<_>| matches!(found, Err(candle_fsdp::Error::Argument { name, .. }) if name == "expert");
            let mut found = open_wan(source.clone(), given, group);
            for expert in [Expert::High, Expert::Low] {
                if given.is_none() && needs_another(&found) {
                    found = open_wan(source.clone(), Some(expert), group);
                }
            }
            found
        };
        let no_decoder = |files: ModelFiles| {
            Err(candle_fsdp::Error::Load(format!(
                "{} is a language model, not a Wan",
                files.source()
            )))
        };
        match self.open_with(no_decoder, open, world)? {
            (files, Architecture::Wan(config)) => Ok((files, *config)),
            (files, _) => bail!("{} is not a Wan", files.source()),
        }
    }

    /// Finds a model of any kind.
    pub(crate) fn open_files(&self, world: &World) -> Result<ModelFiles> {
        Ok(ModelFiles::open(self.source(), world)?)
    }

    fn repository(&self) -> Source {
        self.revision.iter().fold(Source::new(&self.model), Source::revision)
    }

    /// The folder that holds `--subfolder`, or else the top of `--model`.
    pub(crate) fn above_subfolder(&self) -> Source {
        let above =
            self.subfolder.as_ref().and_then(|own| own.trim_end_matches('/').rsplit_once('/'));
        self.repository().subfolder(above.map_or("", |(above, _)| above))
    }

    pub(crate) fn source(&self) -> Source {
        let source = self.subfolder.iter().fold(self.repository(), Source::subfolder);
        self.model_file.iter().fold(source, Source::file)
    }

    fn open_with(
        &self,
        open_decoder: impl FnOnce(ModelFiles) -> candle_fsdp::Result<(ModelFiles, DecoderConfig)>,
        open_wan: impl FnOnce(
            Source,
            Option<Expert>,
            &Group,
        ) -> candle_fsdp::Result<(ModelFiles, WanConfig)>,
        world: &World,
    ) -> Result<(ModelFiles, Architecture)> {
        let (source, files) = (self.source(), self.open_files(world)?);
        let config: Value = if files.has_config() { files.config()? } else { Value::Null };
        match config["_class_name"].as_str().or(config["model_type"].as_str()) {
            Some(kind) if DecoderConfig::model_types().contains(&kind) => {
                ensure!(
                    self.expert.is_none(),
                    "--expert is for Wan 2.2 A14B, and {source} is a language model"
                );
                let (files, config) = open_decoder(files)?;
                Ok((files, Architecture::Llama(config.into())))
            }
            kind if config.is_null()
                || matches!(
                    kind,
                    Some("WanTransformer3DModel" | "WanModel" | "t2v" | "i2v" | "ti2v")
                ) =>
            {
                let expert = self.expert.map(|level| match level {
                    NoiseLevel::High => Expert::High,
                    NoiseLevel::Low => Expert::Low,
                });
                let (files, config) = open_wan(source, expert, world)?;
                Ok((files, Architecture::Wan(config.into())))
            }
            other => bail!(
                "{} is a model of kind {}; the kinds that are implemented are `model_type` {}, and \
                 `_class_name` WanTransformer3DModel and WanModel",
                self.model.display(),
                other.unwrap_or("unknown"),
                DecoderConfig::model_types().join(", ")
            ),
        }
    }
}
