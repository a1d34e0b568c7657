//! Fine-tunes a Wan video transformer, a Llama or a Qwen3-MoE, fully sharded.

mod args;

mod clips;
mod metrics;
mod output;
mod plan;
mod report;
mod task;
mod tensorboard;
mod text;
mod tokens;
mod train;
mod typed;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use candle_fsdp::{ReusingAllocator, World};
use candle_fsdp_examples::{Architecture, show_warnings};
use candle_fsdp_models::wan;

use self::args::Args;
use self::clips::Clips;
use self::tokens::Tokens;
use self::train::train;

#[global_allocator]
static ALLOCATOR: ReusingAllocator = ReusingAllocator::new();

/// The exit code of clap's own errors.
const WRONG_USAGE: u8 = 2;

fn main() -> ExitCode {
    let args = match Args::from_command_line() {
        Ok(args) => args,
        Err(error) => {
            eprintln!("error: {error:#}");
            return ExitCode::from(WRONG_USAGE);
        }
    };
    show_warnings();
    candle_fsdp::use_deterministic_algorithms(args.deterministic);
    if args.planning.plan.is_some() {
        return plan::print(&args);
    }
    args.ranks.job().max_restarts(args.checkpoints.max_restarts).run(|world| finetune(&args, world))
}

fn finetune(args: &Args, world: &World) -> Result<()> {
    args.config.check_is_shared(world)?;
    let mesh = args.experts.mesh(args.ranks.mesh(world)?)?;
    let (files, architecture) =
        if args.random_init { args.model.open_config(world)? } else { args.model.open(world)? };
    match args.experts.apply(architecture)? {
        Architecture::Llama(config) => {
            args.data.refuse_flags_of_clips()?;
            let data =
                args.data.open(|data| Tokens::open(data, &config, &files, world, &args.text))?;
            train(&*config, data, args, &files, &mesh)
        }
        Architecture::Wan(config) => {
            ensure!(args.text.chat_template.is_none(), "--chat-template needs a language model");
            if let Some(folder) = &args.output.folder {
                wan::check_output(folder, &config, world)?;
            }
            let data = args.data.open(|data| Clips::open(data, &config, world))?;
            train(&*config, data, args, &files, &mesh)
        }
    }
}
