//! The command line.

mod checkpoint;
mod data;
mod experts;
mod lora;
mod optimizer;
mod output;
mod sharding;

use std::hash::{DefaultHasher, Hasher};

use candle_core::DType;
use candle_fsdp::ShardConfig;
use candle_fsdp::train::{Booster, Capabilities};
use candle_fsdp_examples::{ModelArgs, RankArgs};
use clap::{CommandFactory, FromArgMatches, Parser};
use serde::Serialize;

use self::checkpoint::CheckpointArgs;
pub use self::data::DataArgs;
use self::experts::ExpertArgs;
use self::lora::LoraArgs;
use self::optimizer::OptimizerArgs;
use self::output::OutputArgs;
use self::sharding::{Rounding, ShardingArgs};
use crate::task::Data;

/// Fine-tunes a Wan video transformer, a Llama or a Qwen3-MoE, fully sharded.
#[derive(Parser, Debug)]
#[command(name = "finetune", version, args_override_self = true, allow_negative_numbers = true)]
pub struct Args {
    #[command(flatten)]
    pub model: ModelArgs,
    /// Use only the model's config, and draw the weights from --seed
    #[arg(long, conflicts_with = "shared_disk")]
    pub random_init: bool,

    #[command(flatten)]
    pub ranks: RankArgs,
    #[command(flatten)]
    pub sharding: ShardingArgs,
    #[command(flatten)]
    pub data: DataArgs,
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
}

/// What changes the result of a run by more than rounding, under the names of the flags.
#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Settings<'a> {
    data: String,
    /// Only if the schedule depends on it.
    steps: Option<u64>,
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
    pub fn from_command_line() -> Self {
        let version = format!("{}\n{}", env!("CARGO_PKG_VERSION"), Capabilities::of_this_build());
        let matches = Self::command().long_version(&*version.leak()).get_matches();
        Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
    }

    pub fn shard_config(&self, compute: DType) -> ShardConfig {
        self.lora.lora().into_iter().fold(self.sharding.config(compute), ShardConfig::lora)
    }

    pub fn booster(&self, steps: u64, compute: DType) -> anyhow::Result<Booster> {
        let uses_f16 = [compute, self.sharding.rounding.reduce_dtype.into()].contains(&DType::F16);
        let booster = self.optimizer.booster(steps, uses_f16)?;
        Ok(booster.seed(self.data.seed).accumulation(self.sharding.accumulation()))
    }

    pub fn settings(&self, data: &impl Data, steps: u64, compute: DType) -> Settings<'_> {
        let mut hasher = DefaultHasher::new();
        data.hash_contents(&mut hasher);
        Settings {
            data: format!("{} samples with the digest {:016x}", data.samples(), hasher.finish()),
            steps: self.optimizer.decays().then_some(steps),
            param_dtype: compute.as_str(),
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
