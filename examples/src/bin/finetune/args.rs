//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use candle_core::DType;
use candle_fsdp::{Mesh, MixedPrecision, ShardConfig};
use candle_fsdp_examples::{ModelArgs, Precision, RankArgs};
use candle_nn::ParamsAdamW;
use clap::{Parser, ValueEnum};

/// Fine-tunes a Wan video transformer or a Llama, fully sharded.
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
    /// The dtype that gradients travel in
    #[arg(long, value_enum, default_value_t)]
    reduce_dtype: Precision,
    /// Keep only each block's inputs, and run it again in the backward pass
    #[arg(long)]
    activation_checkpointing: bool,
    /// Gather a unit only when it is needed: less memory, more waiting
    #[arg(long)]
    no_prefetch: bool,

    #[command(flatten)]
    pub data: DataArgs,
    #[command(flatten)]
    pub optimizer: OptimizerArgs,
    #[command(flatten)]
    pub output: OutputArgs,
}

#[derive(clap::Args, Debug)]
#[command(next_help_heading = "Data")]
pub struct DataArgs {
    /// Llama: a .txt, a .jsonl with a `text` field, or a .safetensors of `input_ids`. Wan: a folder with a .safetensors a clip
    #[arg(long = "data", value_name = "PATH")]
    pub path: PathBuf,
    /// Tokens in a row of packed text [default: 512, or the model's limit if less]
    #[arg(long, value_parser = clap::value_parser!(u32).range(2..=1 << 20))]
    pub seq_len: Option<u32>,
    /// Optimizer steps [default: one pass over the data]
    #[arg(long, value_name = "K")]
    pub steps: Option<usize>,
    /// Samples a step, over all ranks; the result does not depend on how many ranks there are
    #[arg(long, value_name = "G", default_value_t = 8, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    pub batch_size: u32,
    /// The most samples that a rank takes at once; the rest is accumulation
    #[arg(long, value_name = "B", default_value = "1")]
    pub micro_batch_size: NonZeroUsize,
    /// Take the samples in order, wrapping round
    #[arg(long)]
    pub no_shuffle: bool,
    /// Decides the order of samples, the noise and timesteps, and random initial weights
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
}

#[derive(clap::Args, Debug)]
#[command(next_help_heading = "Optimizer (AdamW, betas 0.9 and 0.999)")]
pub struct OptimizerArgs {
    /// The learning rate
    #[arg(long, default_value = "2e-5", value_parser = not_negative)]
    lr: f64,
    /// How the learning rate changes
    #[arg(long, value_enum, default_value_t)]
    lr_schedule: Schedule,
    /// Decoupled decay, on every trained weight
    #[arg(long, default_value = "0", value_parser = not_negative)]
    weight_decay: f64,
    /// Added to the root of the second moment
    #[arg(long, default_value = "1e-8", value_parser = not_negative)]
    adam_eps: f64,
    /// Clip the gradient to this norm; 0 turns clipping off
    #[arg(long, default_value = "1", value_parser = not_negative)]
    max_grad_norm: f64,
}

#[derive(clap::Args, Debug)]
#[command(next_help_heading = "Output")]
pub struct OutputArgs {
    /// Save the trained model in this folder; without it nothing is saved
    #[arg(long = "output", value_name = "DIR")]
    pub folder: Option<PathBuf>,
    /// The dtype of the saved weights [default: the one they came in]
    #[arg(long, value_enum)]
    pub save_dtype: Option<SaveDtype>,
    /// Append a line of JSON to this file after each step
    #[arg(long, value_name = "FILE")]
    pub metrics: Option<PathBuf>,
}

#[derive(ValueEnum, Clone, Copy, Debug, Default)]
enum Schedule {
    #[default]
    Constant,
}

#[derive(ValueEnum, Clone, Copy, Debug)]
pub enum SaveDtype {
    F32,
    Bf16,
    F16,
}

impl From<SaveDtype> for DType {
    fn from(dtype: SaveDtype) -> Self {
        match dtype {
            SaveDtype::F32 => Self::F32,
            SaveDtype::Bf16 => Self::BF16,
            SaveDtype::F16 => Self::F16,
        }
    }
}

fn not_negative(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|number: &f64| number.is_finite() && *number >= 0.)
        .ok_or("expected a number of at least 0".into())
}

impl Args {
    pub fn shard_config(&self, mesh: &Mesh) -> ShardConfig {
        let precision = MixedPrecision::new(self.model.compute_dtype(mesh))
            .reduce_dtype(self.reduce_dtype.into());
        ShardConfig::new()
            .mixed_precision(precision)
            .activation_checkpointing(self.activation_checkpointing)
            .prefetch(!self.no_prefetch)
    }
}

impl OptimizerArgs {
    pub fn adamw(&self) -> ParamsAdamW {
        ParamsAdamW {
            lr: self.lr,
            beta1: 0.9,
            beta2: 0.999,
            eps: self.adam_eps,
            weight_decay: self.weight_decay,
        }
    }

    pub fn max_norm(&self) -> f64 {
        if self.max_grad_norm == 0. { f64::INFINITY } else { self.max_grad_norm }
    }
}
