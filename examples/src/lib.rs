//! What `finetune` and `load-hub` share.

pub mod flow;
pub mod typed;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use candle_core::DType;
use candle_fsdp::{Group, Hardware, Job, Mesh, ModelFiles, Source, World};
use candle_fsdp_models::llama::LlamaConfig;
use candle_fsdp_models::wan::{self, Expert, WanConfig};
use serde_json::Value;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{NormalizerWrapper, Tokenizer};
use tracing_subscriber::EnvFilter;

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

#[derive(clap::Args, Debug)]
#[command(next_help_heading = "Ranks")]
pub struct RankArgs {
    /// Start this many ranks on this host, each with its share of the cores; a launcher that starts them must agree
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub nproc: usize,
    /// Shard over K ranks and replicate over N / K [default: shard over all]
    #[arg(long, value_name = "K")]
    pub shard_size: Option<usize>,
    /// What each rank computes on; with cuda, each has a GPU of its own
    #[arg(long, value_enum, default_value_t)]
    device: DeviceKind,
    /// How long a rank waits for the others before it ends the job [default: CANDLE_FSDP_TIMEOUT, or 1800]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug)]
enum NoiseLevel {
    High,
    Low,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, Default)]
enum DeviceKind {
    #[default]
    Cpu,
    Cuda,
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

pub enum Architecture {
    Llama(Box<LlamaConfig>),
    Wan(Box<WanConfig>),
}

impl ModelArgs {
    pub fn compute_dtype(&self, mesh: &Mesh) -> DType {
        self.compute_dtype_on(if mesh.all().device().is_cpu() {
            Hardware::Cpu
        } else {
            Hardware::Cuda
        })
    }

    pub fn compute_dtype_on(&self, hardware: Hardware) -> DType {
        self.param_dtype
            .map_or(if hardware == Hardware::Cpu { DType::F32 } else { DType::BF16 }, DType::from)
    }

    pub fn open(&self, world: &World) -> Result<(ModelFiles, Architecture)> {
        self.open_with(wan::open, world)
    }

    /// For a run that reads no weights, and so should download none.
    pub fn open_config(&self, world: &World) -> Result<(ModelFiles, Architecture)> {
        self.open_with(wan::open_config, world)
    }

    fn open_with(
        &self,
        open_wan: impl FnOnce(
            Source,
            Option<Expert>,
            &Group,
        ) -> candle_fsdp::Result<(ModelFiles, WanConfig)>,
        world: &World,
    ) -> Result<(ModelFiles, Architecture)> {
        let source = self.revision.iter().fold(Source::new(&self.model), Source::revision);
        let source = self.subfolder.iter().fold(source, Source::subfolder);
        let source = self.model_file.iter().fold(source, Source::file);
        let files = ModelFiles::open(source.clone(), world)?;
        let config: Value = if files.has_config() { files.config()? } else { Value::Null };
        match config["_class_name"].as_str().or(config["model_type"].as_str()) {
            Some("llama" | "qwen3_moe") => {
                ensure!(
                    self.expert.is_none(),
                    "--expert is for Wan 2.2 A14B, and {source} is a language model"
                );
                let config = files.config()?;
                Ok((files, Architecture::Llama(config)))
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
                "{} is a model of kind {}; the kinds that are implemented are `model_type` llama and qwen3_moe, and \
                 `_class_name` WanTransformer3DModel and WanModel",
                self.model.display(),
                other.unwrap_or("unknown")
            ),
        }
    }
}

impl RankArgs {
    pub fn hardware(&self) -> Hardware {
        match self.device {
            DeviceKind::Cpu => Hardware::Cpu,
            DeviceKind::Cuda => Hardware::Cuda,
        }
    }

    /// The job that these ranks are.
    pub fn job(&self) -> Job {
        Job::new(self.nproc).hardware(self.hardware()).timeout(self.timeout)
    }

    /// Runs `body` on each rank.
    pub fn run(&self, body: impl FnOnce(&World) -> Result<()>) -> ExitCode {
        self.job().run(|world| body(world).map_err(with_flags))
    }

    pub fn mesh(&self, world: &World) -> Result<Mesh> {
        Ok(Mesh::hybrid(world, self.shard_size.unwrap_or(world.size()))?)
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or("expected a positive number of seconds")
}

/// The message of an error, with our flags where the library names its own arguments.
pub fn with_flags(error: anyhow::Error) -> String {
    let flags =
        [("alpha", "--lora-alpha"), ("dtype", "--save-dtype"), ("strictness", "--allow-unused")];
    let message = format!("{error:#}");
    match error.downcast_ref::<candle_fsdp::Error>() {
        Some(own) => message.replace(&own.to_string(), &own.with_flags(&flags)),
        None => message,
    }
}

/// Prints warnings and which attention a GPU uses. `RUST_LOG` is laid over that.
pub fn show_warnings() {
    let asked = std::env::var(EnvFilter::DEFAULT_ENV).unwrap_or_default();
    let filter =
        EnvFilter::new(format!("warn,candle_fsdp_kernels=info,{asked}").trim_end_matches(','));
    let is_terminal = std::io::IsTerminal::is_terminal(&std::io::stderr());
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        // It would report a closed stderr on stderr, and panic.
        .log_internal_errors(false)
        .with_ansi(is_terminal)
        .without_time()
        .with_target(false)
        .init();
}

/// The most memory that this process has had resident, in bytes.
pub fn peak_memory() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.trim().strip_suffix(" kB")?;
    Some(kibibytes.parse::<u64>().ok()? << 10)
}

/// The model's tokenizer as transformers runs it, set to return a text whole. `config` is its
/// `tokenizer_config.json`.
pub fn tokenizer(json: Vec<u8>, config: Option<Vec<u8>>) -> Result<Tokenizer> {
    let unusable = |cause| anyhow::anyhow!("the model's tokenizer.json cannot be used: {cause}");
    let json = typed::decode(json).map_err(|cause| unusable(cause.into()))?;
    let mut tokenizer = Tokenizer::from_bytes(json).map_err(unusable)?;
    tokenizer.with_padding(None).with_truncation(None).map_err(unusable)?;
    // Llama 2's normalizer would put a space after every special token, and double a leading one.
    let steps = serde_json::to_value(tokenizer.get_normalizer())?;
    let prepends = |step: &Value| step["type"] == "Prepend" && step["prepend"] == "▁";
    if steps["normalizers"].as_array().is_some_and(|steps| steps.iter().any(prepends)) {
        let config =
            typed::json(config).context("the model's tokenizer_config.json cannot be used")?;
        let scheme = match [&config["add_prefix_space"], &config["legacy"]] {
            [Value::Bool(false), _] => PrependScheme::Never,
            [_, Value::Bool(true)] => PrependScheme::Always,
            _ => PrependScheme::First,
        };
        tokenizer.with_normalizer(None::<NormalizerWrapper>).map_err(unusable)?;
        tokenizer.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
    }
    Ok(tokenizer)
}
