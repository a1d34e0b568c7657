//! The command line.

mod built_in;
mod checkpoint;
mod clips;
mod config;
mod data;
mod errors;
mod experts;
mod lora;
mod media;
mod model;
mod optimizer;
mod output;
mod parts;
mod plan;
mod previews;
mod progress;
mod ranks;
mod sharding;
mod text;
mod tokens;
mod validation;
mod values;

use std::path::PathBuf;

use candle_core::DType;
use candle_fsdp::optim::ParamsAdamW8bit;
use candle_fsdp::train::{Booster, Capabilities};
use candle_fsdp::{Mesh, ShardConfig, World};
use clap::{CommandFactory, Parser};

use self::checkpoint::CheckpointArgs;
pub use self::config::Config;
use self::config::ConfigArgs;
pub use self::data::DataArgs;
pub use self::errors::with_flags;
pub use self::experts::ExpertArgs;
pub use self::lora::{Base, LoraArgs};
pub use self::media::{Fps, MediaArgs};
pub use self::model::{Architecture, ModelArgs};
use self::optimizer::Optimizer;
pub use self::optimizer::OptimizerArgs;
use self::output::OutputArgs;
pub use self::parts::PartArgs;
pub use self::plan::{ClipSize, Form, PlanArgs, clip_size};
use self::previews::PreviewArgs;
pub use self::progress::ProgressArgs;
pub use self::ranks::RankArgs;
pub use self::sharding::{Rounding, ShardingArgs};
use self::text::TextArgs;
pub use self::text::{Columns, FIELDS, TEMPLATE};
use self::tokens::TokenArgs;
use crate::memory::list_savings;

const EXAMPLES: &str = "Examples:
  finetune --model Wan-AI/Wan2.1-T2V-1.3B-Diffusers --data videos/ --nproc 4 --lora-rank 16 --checkpoint-dir run --resume --output tuned
  finetune --config tuned/finetune.toml --lr 5e-5 --checkpoint-dir run-again --output tuned-again";

/// Fine-tunes a Wan video transformer or a language model, fully sharded.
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
    pub parts: PartArgs,
    #[command(flatten)]
    pub optimizer: OptimizerArgs,
    #[command(flatten)]
    pub lora: LoraArgs,
    #[command(flatten)]
    pub tokens: TokenArgs,
    #[command(flatten)]
    pub experts: ExpertArgs,
    #[command(flatten)]
    pub output: OutputArgs,
    #[command(flatten)]
    pub checkpoints: CheckpointArgs,
    #[command(flatten)]
    pub progress: ProgressArgs,
    #[command(flatten)]
    pub previews: PreviewArgs,
    #[command(flatten)]
    pub planning: PlanArgs,
}

/// Which tasks a program trains, and so which flags it has.
#[derive(Clone, Copy, PartialEq)]
pub enum Tasks {
    BuiltIn,
    Own,
}

impl Args {
    /// A wrong command line, `--help` and `--version` are returned as a [`clap::Error`].
    pub fn from_command_line(tasks: Tasks) -> anyhow::Result<Self> {
        let version = format!("{}\n{}", env!("CARGO_PKG_VERSION"), Capabilities::of_this_build());
        let command = Self::command().long_version(&*version.leak());
        let command = if tasks == Tasks::Own { built_in::hide(command) } else { command };
        let (args, config) = Config::parse(command)?;
        Ok(Self { config, ..args })
    }

    /// Whether the flags turn dither on or off. With `None`, the library dithers wherever it can.
    pub fn dither(&self) -> Option<bool> {
        (self.dither || self.no_dither).then_some(self.dither)
    }

    pub fn config_file(&self) -> Option<PathBuf> {
        self.file.config.clone()
    }

    /// The folders of `--output` and `--checkpoint-dir`.
    pub fn written_folders(&self) -> Vec<PathBuf> {
        [&self.output.folder, &self.checkpoints.checkpoint_dir]
            .into_iter()
            .flatten()
            .cloned()
            .collect()
    }

    /// The folders that the run has a flag for, which are therefore not read as subfolders of clips.
    pub fn folders_apart(&self) -> Vec<PathBuf> {
        let single = [&self.text.cache_dir, &self.progress.tensorboard, &self.data.clips.masks];
        let data = self.data.paths.iter().chain(&self.data.validation.validation_data);
        single.into_iter().flatten().chain(data).cloned().chain(self.written_folders()).collect()
    }

    /// The single files that the run logs to, each with its flag.
    pub fn logs(&self) -> impl Iterator<Item = (&'static str, &PathBuf)> {
        let logs = [("--metrics", &self.output.metrics), ("--timeline", &self.progress.timeline)];
        logs.into_iter().filter_map(|(flag, path)| Some((flag, path.as_ref()?)))
    }

    /// Refuses the first flag that only a language model can honour.
    pub fn refuse_flags_of_text(&self) -> anyhow::Result<()> {
        let flags = [
            ("chat-template", self.text.chat_template.is_some()),
            ("columns", !self.text.columns.is_empty()),
            ("show-sample", self.text.show_sample.is_some()),
            ("micro-batch-tokens", self.data.micro_batch_tokens.is_some()),
            ("validation-split", self.data.validation.validation_split.is_some()),
        ];
        let of_tokens = self.config.given.iter().filter(|(heading, _)| heading == "Tokens");
        let of_tokens = of_tokens.map(|(_, flag)| (&**flag, true));
        match flags.into_iter().chain(of_tokens).find(|(_, is_given)| *is_given) {
            Some((flag, _)) => anyhow::bail!("--{flag} needs a language model"),
            None => Ok(()),
        }
    }

    /// Refuses the first flag of a Wan's pipeline or previews.
    pub fn refuse_flags_of_pipeline(&self) -> anyhow::Result<()> {
        let is_of_wan = |heading: &str| ["Pipeline (Wan)", "Previews (Wan)"].contains(&heading);
        match self.config.given.iter().find(|(heading, _)| is_of_wan(heading)) {
            Some((_, flag)) => anyhow::bail!("--{flag} is for a Wan, and this is a language model"),
            None => Ok(()),
        }
    }

    /// What could still be done to need less memory, on a job of `ranks`.
    pub fn ways_to_save_memory(&self, ranks: usize) -> String {
        let smaller = match self.data.micro_batch_tokens {
            Some(_) => (true, "a lower --micro-batch-tokens"),
            None => (self.data.micro_batch_size.get() > 1, "a lower --micro-batch-size"),
        };
        let ways = [smaller].into_iter().chain(self.sharding.savings(self.ranks.hardware(), ranks));
        let exact = ways.filter(|(is_open, _)| *is_open).map(|(_, way)| way);
        list_savings(&Vec::from_iter(exact.chain(self.lossy_savings())))
    }

    /// What would save memory but change the result, and so is only ever advised.
    pub fn lossy_savings(&self) -> Vec<&'static str> {
        let (compute, has_lora) =
            (self.model.compute_dtype_on(self.ranks.hardware()), self.lora.is_on());
        let has_8_bit_base = matches!(self.lora.lossy_base(compute), Some(Base::Fp8 | Base::Int8));
        let ways = [
            (!has_lora, "LoRA"),
            (compute == DType::F32, "--param-dtype bf16"),
            (has_lora && !has_8_bit_base, "--base-dtype int8"),
            (!self.optimizer.has_8_bits(), "--optimizer adamw-8bit"),
        ];
        ways.into_iter().filter(|(is_open, _)| *is_open).map(|(_, way)| way).collect()
    }

    /// The mesh, with `sharding` and `shard_size` in place of the flags'.
    pub fn mesh_with(
        &self,
        world: &World,
        sharding: &ShardingArgs,
        shard_size: Option<usize>,
    ) -> candle_fsdp::Result<Mesh> {
        let mesh = Mesh::hybrid(world, shard_size.unwrap_or(world.size()))?;
        self.experts.mesh(mesh.with_sequence(sharding.sequence_parallel.get())?)
    }

    pub fn mesh(&self, world: &World) -> candle_fsdp::Result<Mesh> {
        self.mesh_with(world, &self.sharding, self.ranks.shard_size)
    }

    /// The config of the model but for its adapters and experts, with `sharding` in place of the flags'.
    pub fn shard_config(&self, sharding: &ShardingArgs) -> ShardConfig {
        let compute = self.model.compute_dtype_on(self.ranks.hardware());
        let config = self
            .lora
            .base_dtype(compute)
            .into_iter()
            .fold(sharding.config(compute), ShardConfig::base_dtype);
        if self.optimizer.has_8_bits() {
            config.placement(ParamsAdamW8bit::placement)
        } else {
            config
        }
    }

    pub fn booster(&self, steps: u64, compute: DType) -> anyhow::Result<Booster<Optimizer>> {
        let uses_f16 = [compute, self.sharding.rounding.reduce_dtype.into()].contains(&DType::F16);
        let booster = self.optimizer.booster(steps, uses_f16)?;
        Ok(booster.seed(self.data.seed).accumulation(self.sharding.accumulation()))
    }
}
