//! `--plan`: what a run would need, from a rehearsal of it.

mod blanks;
mod json;
mod search;
mod text;

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use candle_core::DType;
use candle_fsdp::train::{Forecast, Rehearsal};
use candle_fsdp::{Hardware, Lora, Mesh, ModelFiles, ShardConfig, World, say};
use candle_fsdp_examples::{Architecture, with_flags};
use serde_json::Value;

use self::blanks::{BlankClips, BlankRows, Blanks};
use self::search::Advice;
use crate::args::{Args, Form, ShardingArgs};
use crate::task::Task;

/// The inputs and the loss of a rehearsal are real tensors, so they cannot be of any size.
const MAX_TOKENS: usize = 1 << 20;

/// All that is printed.
struct Plan {
    ranks: usize,
    hardware: Hardware,
    compute: DType,
    stored: DType,
    split: Split,
    tokens: usize,
    idle_ranks: usize,
    forecast: Forecast,
    advice: Option<Advice>,
    has_lora: bool,
}

/// How the busiest rank takes its share of a batch.
#[derive(Clone, Copy)]
struct Split {
    micro_batches: usize,
    samples: usize,
}

/// What stays the same while settings are tried.
struct Job<'a, B: Blanks> {
    args: &'a Args,
    task: &'a B::Task,
    blanks: B,
    ranks: usize,
    stored: DType,
    lora: Option<Lora>,
}

pub fn print(args: &Args) -> ExitCode {
    let print = || {
        let plan = plan(args)?;
        let text = match args.planning.plan {
            Some(Form::Json) => format!("{:#}\n", json::of(&plan)),
            _ => plan.to_string(),
        };
        std::io::stdout().write_all(text.as_bytes())?;
        anyhow::Ok(plan.advice.is_none_or(|advice| advice.fits()))
    };
    match print() {
        Ok(true) => return ExitCode::SUCCESS,
        Ok(false) => say("error: no settings fit in --memory-limit"),
        Err(error) => say(format_args!("error: {}", with_flags(error))),
    }
    ExitCode::FAILURE
}

fn plan(args: &Args) -> Result<Plan> {
    let (ranks, nproc) = (args.planning.world_size.unwrap_or(args.ranks.nproc), args.ranks.nproc);
    ensure!(nproc > 0 && ranks > 0, "--nproc and --world-size must be at least 1");
    ensure!(
        ranks.is_multiple_of(nproc),
        "a --world-size of {ranks} cannot be made of hosts that each have an --nproc of {nproc}"
    );
    let world = World::single()?;
    let (files, architecture) = args.model.open_config(&world)?;
    let stored = stored_dtype(args, &files);
    let lora = args.lora.initial(&files)?.map(|adapters| adapters.lora()).or(args.lora.lora());
    match args.experts.apply(architecture)? {
        Architecture::Llama(task) => Job {
            args,
            task: &*task,
            blanks: BlankRows::new(args, &task, files, &world)?,
            ranks,
            stored,
            lora,
        }
        .plan(),
        Architecture::Wan(task) => {
            Job { args, task: &*task, blanks: BlankClips::new(args, &task)?, ranks, stored, lora }
                .plan()
        }
    }
}

fn stored_dtype(args: &Args, files: &ModelFiles) -> DType {
    let config: Value = files.config().unwrap_or_default();
    match (args.planning.stored_dtype, config["dtype"].as_str().or(config["torch_dtype"].as_str()))
    {
        _ if args.random_init => DType::F32,
        (Some(precision), _) => precision.into(),
        (None, Some("bfloat16")) => DType::BF16,
        (None, Some("float16")) => DType::F16,
        (None, _) => DType::F32,
    }
}

impl<B: Blanks> Job<'_, B> {
    fn plan(&self) -> Result<Plan> {
        let (args, hardware) = (self.args, self.args.ranks.hardware());
        let split = self.split(args.data.micro_batch_size.get());
        Ok(Plan {
            ranks: self.ranks,
            hardware,
            compute: args.model.compute_dtype_on(hardware),
            stored: self.stored,
            split,
            tokens: self.blanks.tokens(),
            has_lora: self.lora.is_some(),
            idle_ranks: self.ranks.saturating_sub(args.data.batch_size as usize),
            forecast: self.rehearse(&args.sharding, args.ranks.shard_size, split)?,
            advice: args.planning.memory_limit.map(|limit| self.search(limit)).transpose()?,
        })
    }

    fn split(&self, micro_batch_size: usize) -> Split {
        let share = (self.args.data.batch_size as usize).div_ceil(self.ranks);
        Split {
            micro_batches: share.div_ceil(micro_batch_size),
            samples: share.min(micro_batch_size),
        }
    }

    fn rehearse(
        &self,
        sharding: &ShardingArgs,
        shard_size: Option<usize>,
        split: Split,
    ) -> Result<Forecast> {
        let Self { args, task, blanks, ranks, stored, lora } = self;
        let tokens = split.samples.saturating_mul(blanks.tokens());
        ensure!(
            tokens <= MAX_TOKENS,
            "a micro-batch has {tokens} tokens, but --plan takes at most {MAX_TOKENS}"
        );
        let hardware = args.ranks.hardware();
        let config = sharding.config(args.model.compute_dtype_on(hardware));
        let config = lora.iter().cloned().fold(config, ShardConfig::lora);
        let experts = task.parallel_plan().filter(|_| args.experts.are_parallel());
        let rehearsal = Rehearsal::new(*ranks)
            .ranks_per_host(args.ranks.nproc)
            .hardware(hardware)
            .stored_dtype(*stored)
            .micro_batches(split.micro_batches)
            .accumulation(sharding.accumulation())
            .ema(args.optimizer.ema_decay.is_some())
            .asynchronous_checkpoints(args.checkpoints.async_checkpoints);
        Ok(rehearsal.run(
            |world| args.experts.mesh(Mesh::hybrid(world, shard_size.unwrap_or(*ranks))?),
            experts.into_iter().fold(config, ShardConfig::parallel_plan),
            |vb| task.build(vb),
            |model| B::Task::loss_sum(model, blanks.micro_batch(split.samples)?),
        )?)
    }
}
