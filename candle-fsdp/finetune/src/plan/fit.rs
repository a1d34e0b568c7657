//! `--memory-limit` in a real run: the plan's choice takes the place of the flags.

use std::num::NonZeroUsize;

use anyhow::{Result, bail};
use candle_core::DType;
use candle_fsdp::{ModelFiles, World, say};
use indicatif::HumanBytes;

use super::search::{Settings, fits};
use super::{Inputs, MicroBatch, Planner, lora};
use crate::args::Args;
use crate::memory::list_savings;
use crate::task::Task;

/// Changes the flags for memory and traffic to the fastest that fit, if there is a limit. Flags of the user's
/// own stay if they fit. Every rank must call it, and rank 0 alone rehearses.
pub fn fit<'a, T: Task>(
    task: &T,
    args: &mut Args,
    files: &ModelFiles,
    world: &World,
    inputs: impl FnOnce() -> Result<Inputs<'a, MicroBatch<T>>>,
) -> Result<()> {
    let Some(limit) = args.planning.memory_limit else { return Ok(()) };
    let (stored, lora, size) = (
        if args.random_init { DType::F32 } else { files.dtype()? },
        lora(args, files)?,
        HumanBytes(limit as u64),
    );
    let chosen: Option<Settings> = world.share(|| {
        let planner = Planner { args, task, inputs: inputs()?, ranks: world.size(), stored, lora };
        let (shard_size, micro_batch_size) = (args.ranks.shard_size, args.data.micro_batch_size.get());
        let has_own = args.sharding != args.sharding.with_flags(&[])? || shard_size.is_some() || micro_batch_size > 1;
        let split = planner.split(micro_batch_size, args.sharding.sequence_parallel.get());
        if has_own && fits(&planner.rehearse(&planner.inputs, &args.sharding, shard_size, split)?, limit) {
            return Ok(None);
        }
        let advice = planner.search(limit)?;
        let (flags, peak) = (advice.listed_flags(), HumanBytes(advice.forecast.peak.total() as u64));
        if !advice.fits() {
            let longest = advice.longest.map(|flag| format!(" Samples up to {flag} would fit.")).unwrap_or_default();
            let ways = list_savings(&args.lossy_savings());
            bail!(
                "no settings fit in a --memory-limit of {size} with a tenth to spare; the leanest, {flags}, need \
                 {peak}.{longest} Try {ways}"
            );
        }
        let instead = if has_own { ", in place of your own flags, which do not fit" } else { "" };
        say(format_args!("to fit in {size}, a rank holds {peak} with {flags}{instead}"));
        Ok(Some(advice.settings))
    })?;
    if let Some(settings) = chosen {
        args.sharding = args.sharding.with_flags(&settings.sharding_flags())?;
        args.ranks.shard_size = settings.shard_size;
        args.data.validation_micro_batch_size = Some(args.data.micro_batch_size);
        args.data.micro_batch_size = NonZeroUsize::try_from(settings.micro_batch_size)?;
    }
    Ok(())
}
