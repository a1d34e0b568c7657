//! The flags that trade memory, traffic and time.

use std::num::NonZeroUsize;

use candle_core::DType;
use candle_fsdp::train::Accumulation;
use candle_fsdp::{
    BackwardPrefetch, CpuOffload, Fp8, Fp8Format, Hardware, MixedPrecision, Policy, Reshard,
    ShardConfig, Strategy,
};
use clap::{ArgGroup, Args, Command, FromArgMatches, ValueEnum};
use serde::Serialize;

use super::model::Precision;

#[derive(clap::Args, Debug, PartialEq)]
#[command(next_help_heading = "Memory and traffic")]
#[command(group = ArgGroup::new("recomputation").multiple(true))]
pub struct ShardingArgs {
    /// What is sharded
    #[arg(long, value_enum, default_value_t)]
    sharding_strategy: Sharding,
    /// Whether a unit frees its weights between forward and backward, or keeps a copy over each K ranks [default: yes, but for the root]
    #[arg(long, value_name = "yes|no|K", value_parser = reshard)]
    reshard_after_forward: Option<Reshard>,
    /// Up to this many MiB of whole weights stay gathered, frozen ones first
    #[arg(long, value_name = "MIB", default_value_t = 0)]
    gathered_budget: usize,
    /// Keep only each block's inputs, and run it again in the backward pass
    #[arg(long, group = "recomputation")]
    activation_checkpointing: bool,
    /// Do that for the first block and each K-th after it
    #[arg(long, value_name = "K", group = "recomputation")]
    activation_checkpointing_every: Option<NonZeroUsize>,
    /// Those blocks also keep attention's output, and do not compute it again
    #[arg(long, requires = "recomputation")]
    keep_attention: bool,
    /// What checkpointed blocks keep waits in the host's memory; alone, it checkpoints every block
    #[arg(long, group = "recomputation")]
    offload_activations: bool,
    /// Run everything but self-attention on this many tokens at a time, and once more in the backward pass
    #[arg(long, value_name = "TOKENS", num_args = 0..=1, default_missing_value = "4096")]
    token_tiles: Option<NonZeroUsize>,
    /// Each S ranks share the tokens of a sample; S must divide the number of ranks
    #[arg(long, value_name = "S", default_value = "1")]
    pub sequence_parallel: NonZeroUsize,
    /// Keep shards, gradients and optimizer state in the host's memory, and step there
    #[arg(long)]
    cpu_offload: bool,

    /// Gather a unit only when it is needed: less memory, more waiting
    #[arg(long, conflicts_with_all = ["forward_prefetch", "backward_prefetch"])]
    no_prefetch: bool,
    /// How many units are gathered ahead in the forward pass [default: 1, or more if they are small]
    #[arg(long, value_name = "UNITS")]
    forward_prefetch: Option<usize>,
    /// When the next unit is gathered in the backward pass [default: before]
    #[arg(long, value_enum)]
    backward_prefetch: Option<Prefetch>,

    /// Reduce gradients once a step, not once a micro-batch; each rank then holds them whole
    #[arg(long)]
    no_sync: bool,
    /// With --shard-size, reduce between the replicas only once a step
    #[arg(long, conflicts_with = "no_sync")]
    defer_all_reduce: bool,
    #[command(flatten)]
    pub rounding: Rounding,
}

/// The flags for memory and traffic that change the result.
#[derive(clap::Args, Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Rounding {
    /// The dtype that gradients travel in
    #[arg(long, value_enum, default_value_t)]
    pub reduce_dtype: Precision,
    /// Send weights and gradients as block-scaled fp8
    #[arg(long, value_enum, value_name = "FORMAT", num_args = 0..=1, default_missing_value = "e4m3")]
    fp8_communication: Option<Format>,
}

#[derive(ValueEnum, Clone, Copy, PartialEq, Debug, Default)]
enum Sharding {
    /// Weights, gradients and optimizer state (ZeRO-3)
    #[default]
    Full,
    /// The same, but weights stay gathered from forward to backward (ZeRO-2)
    GradOp,
    /// Nothing: plain data parallel
    None,
}

#[derive(ValueEnum, Clone, Copy, PartialEq, Debug)]
enum Prefetch {
    Before,
    After,
    Off,
}

#[derive(ValueEnum, Clone, Copy, PartialEq, Debug, Serialize)]
#[serde(rename_all = "lowercase")]
enum Format {
    E4m3,
    E5m2,
}

fn reshard(text: &str) -> Result<Reshard, &'static str> {
    match text {
        "yes" => Ok(Reshard::Always),
        "no" => Ok(Reshard::Never),
        ranks => {
            ranks.parse().map(Reshard::ToGroupOf).or(Err("expected yes, no or a number of ranks"))
        }
    }
}

impl ShardingArgs {
    /// The settings that `flags` give, with the [`Rounding`] of `self`.
    pub fn with_flags(&self, flags: &[String]) -> Result<Self, clap::Error> {
        let command = Self::augment_args(Command::new("finetune").no_binary_name(true));
        let parsed = Self::from_arg_matches(&command.try_get_matches_from(flags)?)?;
        Ok(Self { rounding: self.rounding.clone(), ..parsed })
    }

    pub fn config(&self, compute: DType) -> ShardConfig {
        let config = ShardConfig::new()
            .mixed_precision(
                MixedPrecision::new(compute).reduce_dtype(self.rounding.reduce_dtype.into()),
            )
            .activation_checkpointing(self.recomputes())
            .offload_activations(self.offload_activations)
            .keep_attention(self.keep_attention)
            .gathered_budget(self.gathered_budget.saturating_mul(1 << 20))
            .prefetch(!self.no_prefetch)
            .policy(self.policy());
        let config = self
            .token_tiles
            .map(NonZeroUsize::get)
            .into_iter()
            .fold(config, ShardConfig::token_tiles);
        let every = self.activation_checkpointing_every.map(NonZeroUsize::get);
        every.into_iter().fold(config, ShardConfig::activation_checkpointing_every)
    }

    fn recomputes(&self) -> bool {
        self.activation_checkpointing
            || self.activation_checkpointing_every.is_some()
            || self.offload_activations
    }

    /// The flags that would save memory and leave the result alone, each with whether it could still be added.
    pub fn savings(&self, hardware: Hardware, ranks: usize) -> [(bool, &'static str); 5] {
        let has_gpu = hardware != Hardware::Cpu;
        [
            (!self.recomputes(), "--activation-checkpointing"),
            (has_gpu && !self.offload_activations, "--offload-activations"),
            (ranks > 1 && self.sequence_parallel.get() == 1, "--sequence-parallel"),
            (self.token_tiles.is_none(), "--token-tiles"),
            (has_gpu && !self.cpu_offload, "--cpu-offload"),
        ]
    }

    pub fn accumulation(&self) -> Accumulation {
        match (self.no_sync, self.defer_all_reduce) {
            (true, _) => Accumulation::NoSync,
            (_, true) => Accumulation::DeferAllReduce,
            _ => Accumulation::IntoShards,
        }
    }

    fn policy(&self) -> Policy {
        let mut policy = Policy::new().strategy(match self.sharding_strategy {
            Sharding::Full => Strategy::Full,
            Sharding::GradOp => Strategy::GradOp,
            Sharding::None => Strategy::None,
        });
        if let Some(reshard) = self.reshard_after_forward {
            policy = policy.reshard_after_forward(reshard);
        }
        if let Some(units) = self.forward_prefetch {
            policy = policy.forward_prefetch(units);
        }
        if let Some(when) = self.backward_prefetch {
            policy = policy.backward_prefetch(match when {
                Prefetch::Before => BackwardPrefetch::Before,
                Prefetch::After => BackwardPrefetch::After,
                Prefetch::Off => BackwardPrefetch::Off,
            });
        }
        if self.cpu_offload {
            policy = policy.cpu_offload(CpuOffload::new());
        }
        if let Some(format) = self.rounding.fp8_communication {
            policy = policy.fp8(match format {
                Format::E4m3 => Fp8::new(),
                Format::E5m2 => Fp8::new().format(Fp8Format::E5m2),
            });
        }
        policy
    }
}
