//! The command line.

mod checkpoint;
mod clips;
mod config;
mod data;
mod experts;
mod lora;
mod optimizer;
mod output;
mod plan;
mod progress;
mod sharding;
mod text;
mod validation;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use candle_core::DType;
use candle_fsdp::train::{Booster, Capabilities};
use candle_fsdp::{Mesh, ShardConfig};
use candle_fsdp_examples::{ModelArgs, RankArgs};
use clap::{CommandFactory, Parser};
use serde::Serialize;

use self::checkpoint::CheckpointArgs;
pub use self::config::Config;
use self::config::ConfigArgs;
pub use self::data::{DataArgs, Sets};
use self::experts::ExpertArgs;
use self::lora::LoraArgs;
use self::optimizer::OptimizerArgs;
use self::output::OutputArgs;
pub use self::plan::{ClipSize, Form, PlanArgs};
pub use self::progress::ProgressArgs;
use self::sharding::Rounding;
pub use self::sharding::ShardingArgs;
pub use self::text::TextArgs;
use crate::task::{Data, Task};

const EXAMPLES: &str = "Examples:
  finetune --model Wan-AI/Wan2.1-T2V-1.3B-Diffusers --data clips/ --nproc 4 --lora-rank 16 --checkpoint-dir run --resume --output tuned
  finetune --config tuned/finetune.toml --lr 5e-5 --checkpoint-dir run-again --output tuned-again";

/// Fine-tunes a Wan video transformer, a Llama or a Qwen3-MoE, fully sharded.
#[derive(Parser, Debug)]
#[command(name = "finetune", version, args_override_self = true, allow_negative_numbers = true)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    file: ConfigArgs,
    #[arg(skip)]
    pub config: Config,

    #[command(flatten)]
    pub model: ModelArgs,
    /// Use only the model's config, and draw the weights from --seed
    #[arg(long, conflicts_with = "shared_disk")]
    pub random_init: bool,
    /// Insist on dither: fail unless some weight is stored in bf16 and trained in it
    #[arg(long, conflicts_with = "random_init", overrides_with = "no_dither")]
    dither: bool,
    /// Start the f32 masters of bf16 weights at the stored values, as PyTorch does, and not at random within their rounding
    #[arg(long, overrides_with = "dither")]
    no_dither: bool,
    /// Leave out the model's tensors that its config has no use for, and do not refuse them
    #[arg(long, conflicts_with = "random_init")]
    pub allow_unused: bool,
    /// On a GPU, take attention's slower backward pass, with which a run repeats and resumes bit for bit
    #[arg(long)]
    pub deterministic: bool,

    #[command(flatten)]
    pub ranks: RankArgs,
    #[command(flatten)]
    pub sharding: ShardingArgs,
    #[command(flatten)]
    pub data: DataArgs,
    #[command(flatten)]
    pub text: TextArgs,
    #[command(flatten)]
    pub optimizer: OptimizerArgs,
    #[command(flatten)]
    pub lora: LoraArgs,
    #[command(flatten)]
    pub experts: ExpertArgs,
    #[command(flatten)]
    pub output: OutputArgs,
    #[command(flatten)]
    pub checkpoints: CheckpointArgs,
    #[command(flatten)]
    pub progress: ProgressArgs,
    #[command(flatten)]
    pub planning: PlanArgs,
}

/// What changes the result of a run by more than rounding, under the names of the flags.
#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Settings<'a> {
    data: String,
    /// Only if `data` does not cover the values.
    data_contents: Option<String>,
    /// Only if the schedule depends on it.
    steps: Option<u64>,
    /// These two only if the loss depends on how a batch is split.
    micro_batch_size: Option<NonZeroUsize>,
    ranks: Option<usize>,
    /// Only if they change the order.
    buckets: Option<bool>,
    param_dtype: &'a str,
    #[serde(flatten)]
    sampling: &'a DataArgs,
    #[serde(flatten)]
    optimizer: &'a OptimizerArgs,
    #[serde(flatten)]
    rounding: &'a Rounding,
    #[serde(flatten)]
    lora: &'a LoraArgs,
    #[serde(flatten)]
    experts: &'a ExpertArgs,
}

impl Args {
    pub fn from_command_line() -> anyhow::Result<Self> {
        let version = format!("{}\n{}", env!("CARGO_PKG_VERSION"), Capabilities::of_this_build());
        let (args, config) = Config::parse(Self::command().long_version(&*version.leak()))?;
        Ok(Self { config, ..args })
    }

    /// `None` for wherever it applies.
    pub fn dither(&self) -> Option<bool> {
        (self.dither || self.no_dither).then_some(self.dither)
    }

    pub fn config_file(&self) -> Option<PathBuf> {
        self.file.config.clone()
    }

    /// What could still be done to need less memory, given that the run computes in `compute`.
    pub fn ways_to_save_memory(&self, compute: DType) -> String {
        let ways = [
            (self.data.micro_batch_size.get() > 1, "a lower --micro-batch-size"),
            (!self.sharding.recomputes(), "--activation-checkpointing"),
            (!self.lora.is_on(), "LoRA"),
            (compute == DType::F32, "--param-dtype bf16"),
        ];
        let open = String::from_iter(
            ways.iter().filter(|(is_open, _)| *is_open).map(|(_, way)| format!("{way}, ")),
        );
        format!("{open}more ranks or smaller samples")
    }

    pub fn shard_config(&self, compute: DType) -> ShardConfig {
        self.lora.lora().into_iter().fold(self.sharding.config(compute), ShardConfig::lora)
    }

    pub fn booster(&self, steps: u64, compute: DType) -> anyhow::Result<Booster> {
        let uses_f16 = [compute, self.sharding.rounding.reduce_dtype.into()].contains(&DType::F16);
        let booster = self.optimizer.booster(steps, uses_f16)?;
        Ok(booster.seed(self.data.seed).accumulation(self.sharding.accumulation()))
    }

    pub fn settings(
        &self,
        task: &impl Task,
        data: &impl Data,
        mesh: &Mesh,
        steps: u64,
    ) -> Settings<'_> {
        Settings {
            data: format!("{} samples with the checksum {:08x}", data.samples(), data.checksum()),
            data_contents: data.checksum_of_contents().map(|sum| format!("{sum:08x}")),
            steps: self.optimizer.decays().then_some(steps),
            micro_batch_size: task.depends_on_split().then_some(self.data.micro_batch_size),
            ranks: task.depends_on_split().then_some(mesh.all().size()),
            buckets: self.data.buckets(data).then_some(true),
            param_dtype: self.model.compute_dtype(mesh).as_str(),
            sampling: &self.data,
            optimizer: &self.optimizer,
            rounding: &self.sharding.rounding,
            lora: &self.lora,
            experts: &self.experts,
        }
    }
}

fn not_negative(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|number: &f64| number.is_finite() && *number >= 0.)
        .ok_or("expected a number of at least 0".into())
}

fn minutes(text: &str) -> Result<Duration, String> {
    Duration::try_from_secs_f64(not_negative(text)? * 60.).map_err(|_| "it is too long".into())
}
