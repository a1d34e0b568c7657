//! The sharded model that the flags describe.

use anyhow::{Context, Result};
use candle_fsdp::checkpoint::Adapters;
use candle_fsdp::{Mesh, ModelFiles, ShardConfig, Sharded, ShardedVarBuilder, Strictness};

use crate::args::Args;
use crate::report::Report;
use crate::task::Task;

/// `tokens` are those whose rows a LoRA trains.
pub fn build<T: Task>(
    task: &T,
    args: &Args,
    files: &ModelFiles,
    adapters: Option<Adapters>,
    tokens: &[u32],
    mesh: &Mesh,
    report: &Report,
) -> Result<Sharded<T::Model>> {
    let plan = task.parallel_plan().filter(|_| args.experts.are_parallel());
    let config =
        plan.into_iter().fold(args.shard_config(&args.sharding), ShardConfig::parallel_plan);
    let trains = !args.data.paths.is_empty();
    let config = match args.lora.lora(adapters.as_ref(), tokens) {
        Some(lora) => config.lora(lora),
        None if trains => config,
        // Frozen weights stay in the dtype of their files.
        None => config.freeze("*"),
    };
    if !tokens.is_empty() {
        report.say(&format!("the LoRA also trains the rows of the tokens {tokens:?}"));
    }
    let builder = match args.random_init {
        true => ShardedVarBuilder::from_seed(args.data.seed, mesh, config),
        false => ShardedVarBuilder::from_files(files, mesh, config)
            .shared_disk(args.model.shared_disk)
            .strictness(if args.allow_unused {
                Strictness::AllowUnexpected
            } else {
                Strictness::Strict
            }),
    };
    let builder = T::LEFTOVERS.iter().copied().fold(builder, ShardedVarBuilder::leftover);
    let builder = args.dither().into_iter().fold(builder, ShardedVarBuilder::dither);
    let model = builder.seed(args.data.seed).build(|vb| task.build(vb));
    let Some(adapters) = adapters else { return Ok(model?) };
    let model = model.context("cannot build the model with the layers of --lora-init")?;
    let (rank, alpha) = (adapters.rank(), adapters.alpha());
    let verb = if trains { "is trained with" } else { "has" };
    report.say(&format!("the LoRA of --lora-init {verb} rank {rank} and alpha {alpha}"));
    adapters.load(&model)?;
    Ok(model)
}
