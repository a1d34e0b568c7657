//! `--plan`: what a run would need, from a rehearsal of it.

mod fit;
mod inputs;
mod json;
mod search;
mod text;

use std::cell::OnceCell;
use std::io::Write;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use candle_core::DType;
use candle_fsdp::data::Dataset;
use candle_fsdp::train::{Forecast, Rehearsal};
use candle_fsdp::{Hardware, Lora, ModelFiles, ShardConfig, World, say};
use candle_fsdp_kernels::memory::ledger::Scope;
use serde_json::Value;

pub use self::fit::fit;
pub use self::inputs::Inputs;
use self::search::Advice;
use crate::args::{Args, Form, ShardingArgs, with_flags};
use crate::task::Task;

/// The inputs and the loss of a rehearsal are real tensors, so they cannot be of any size.
const MAX_TOKENS: usize = 1 << 20;

/// The default of `DataLoader::prefetch`.
const READ_AHEAD: usize = 2;

type MicroBatch<T> = <<T as Task>::Data as Dataset>::MicroBatch;

/// All that `--plan` prints.
pub struct Plan {
    ranks: usize,
    hardware: Hardware,
    compute: DType,
    stored: DType,
    split: Split,
    tokens: Option<usize>,
    idle_ranks: usize,
    forecast: Forecast,
    advice: Option<Advice>,
    /// What else would save memory, at the price of another result.
    lossy_savings: Vec<&'static str>,
}

/// How the busiest rank takes its share of a batch.
#[derive(Clone, Copy)]
struct Split {
    micro_batches: usize,
    samples: usize,
    /// The tokens of a micro-batch, if its samples are packed.
    packed: Option<usize>,
}

/// Rehearses one run under various settings. Its fields are what stays the same among them.
struct Planner<'a, T: Task> {
    args: &'a Args,
    task: &'a T,
    inputs: Inputs<'a, MicroBatch<T>>,
    ranks: usize,
    stored: DType,
    lora: Option<Lora>,
}

/// Prints the plan that `make` returns, in the form that `--plan` asks for. `make` runs in a world of one rank.
pub fn print(args: &mut Args, make: impl FnOnce(&mut Args, &World) -> Result<Plan>) -> ExitCode {
    let print = || {
        let plan = make(args, &World::single()?)?;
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

/// The ranks on all hosts.
fn world_size(args: &Args) -> Result<usize> {
    let (ranks, nproc) = (args.planning.world_size.unwrap_or(args.ranks.nproc), args.ranks.nproc);
    ensure!(nproc > 0 && ranks > 0, "--nproc and --world-size must be at least 1");
    ensure!(
        ranks.is_multiple_of(nproc),
        "a --world-size of {ranks} cannot be made of hosts that each have an --nproc of {nproc}"
    );
    Ok(ranks)
}

impl Plan {
    /// Rehearses the run. `inputs` is called only once the flags have been checked, as it may read all the data.
    pub fn new<'a, T: Task>(
        task: &'a T,
        args: &'a Args,
        files: &ModelFiles,
        inputs: impl FnOnce() -> Result<Inputs<'a, MicroBatch<T>>>,
    ) -> Result<Self> {
        let (ranks, stored, lora) =
            (world_size(args)?, stored_dtype(args, files), lora(args, files)?);
        Planner { args, task, inputs: inputs()?, ranks, stored, lora }.plan()
    }
}

/// Every rank must call it.
fn lora(args: &Args, files: &ModelFiles) -> Result<Option<Lora>> {
    Ok(args.lora.lora(args.lora.initial(files)?.as_ref(), &args.lora.tokens))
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

impl<T: Task> Planner<'_, T> {
    fn plan(&self) -> Result<Plan> {
        let (args, hardware) = (self.args, self.args.ranks.hardware());
        let sequence = args.sharding.sequence_parallel.get();
        let split = self.split(args.data.micro_batch_size.get(), sequence);
        Ok(Plan {
            ranks: self.ranks,
            hardware,
            compute: args.model.compute_dtype_on(hardware),
            stored: self.stored,
            split,
            tokens: self.inputs.tokens,
            lossy_savings: args.lossy_savings(),
            idle_ranks: self
                .ranks
                .saturating_sub((args.data.batch_size as usize).saturating_mul(sequence)),
            forecast: self.rehearse(&self.inputs, &args.sharding, args.ranks.shard_size, split)?,
            advice: args.planning.memory_limit.map(|limit| self.search(limit)).transpose()?,
        })
    }

    fn split(&self, micro_batch_size: usize, sequence: usize) -> Split {
        self.split_of(&self.inputs, micro_batch_size, sequence)
    }

    /// Under `--micro-batch-tokens` it is the worst case: micro-batches that are as many as if all samples were the
    /// longest, and yet full.
    fn split_of(
        &self,
        inputs: &Inputs<MicroBatch<T>>,
        micro_batch_size: usize,
        sequence: usize,
    ) -> Split {
        let share = (self.args.data.batch_size as usize).div_ceil((self.ranks / sequence).max(1));
        let Some((limit, longest)) = self.args.data.micro_batch_tokens.zip(inputs.tokens) else {
            let micro_batches = share.div_ceil(micro_batch_size);
            return Split { micro_batches, samples: share.min(micro_batch_size), packed: None };
        };
        let tokens = limit.get().clamp(longest, share.saturating_mul(longest));
        let micro_batches = share.div_ceil(tokens / longest);
        Split { micro_batches, samples: tokens.div_ceil(longest), packed: Some(tokens) }
    }

    fn rehearse(
        &self,
        inputs: &Inputs<MicroBatch<T>>,
        sharding: &ShardingArgs,
        shard_size: Option<usize>,
        split: Split,
    ) -> Result<Forecast> {
        let Self { args, task, ranks, stored, lora, .. } = self;
        let tokens =
            split.packed.unwrap_or(split.samples.saturating_mul(inputs.tokens.unwrap_or(0)));
        ensure!(
            tokens <= MAX_TOKENS,
            "a micro-batch has {tokens} tokens, but --plan takes at most {MAX_TOKENS}"
        );
        let hardware = args.ranks.hardware();
        let config = lora.iter().cloned().fold(args.shard_config(sharding), ShardConfig::lora);
        let experts = task.parallel_plan().filter(|_| args.experts.are_parallel());
        let rehearsal = Rehearsal::new(*ranks)
            .optimizer(args.optimizer.config())
            .ranks_per_host(args.ranks.nproc.min(*ranks))
            .hardware(hardware)
            .stored_dtype(*stored)
            .micro_batches(split.micro_batches)
            .accumulation(sharding.accumulation())
            .ema(args.optimizer.ema_decay.is_some())
            .asynchronous_checkpoints(args.checkpoints.async_checkpoints);
        // The loader's thread holds micro-batches on the host, besides the one that is in use.
        let read_ahead = OnceCell::new();
        let loss = move |model: &_| {
            read_ahead.get_or_init(|| {
                let _place = Scope::on_host(true);
                [(); READ_AHEAD].map(|()| (inputs.micro_batch)(split.samples))
            });
            T::loss_sum(model, (inputs.micro_batch)(split.samples)?)
        };
        Ok(rehearsal.run(
            |world| args.mesh_with(world, sharding, shard_size),
            experts.into_iter().fold(config, ShardConfig::parallel_plan),
            |vb| task.build(vb),
            loss,
        )?)
    }
}
