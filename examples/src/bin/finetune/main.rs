//! Fine-tunes a Wan video transformer, a Llama or a Qwen3-MoE, fully sharded.

mod args;
mod clips;
mod memory;
mod metrics;
mod output;
mod plan;
mod report;
mod task;
mod tensorboard;
mod text;
mod tokens;
mod train;
mod writes;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use candle_fsdp::{World, say};
use candle_fsdp_examples::{Architecture, show_warnings, with_flags};

use self::args::Args;
use self::clips::Clips;
use self::tokens::Tokens;
use self::train::train;

/// The exit code of clap's own errors.
const WRONG_USAGE: u8 = 2;

fn main() -> ExitCode {
    let args = match Args::from_command_line() {
        Ok(args) => args,
        Err(error) => {
            say(format_args!("error: {error:#}"));
            return ExitCode::from(WRONG_USAGE);
        }
    };
    show_warnings();
    candle_fsdp::use_deterministic_algorithms(args.deterministic);
    if args.planning.plan.is_some() {
        return plan::print(&args);
    }
    memory::ADVICE.get_or_init(|| {
        args.ways_to_save_memory(args.model.compute_dtype_on(args.ranks.hardware()))
    });
    let job = args.ranks.job().max_restarts(args.checkpoints.max_restarts);
    job.run(|world| finetune(&args, world).map_err(with_flags))
}

fn finetune(args: &Args, world: &World) -> Result<()> {
    args.config.check_is_shared(world)?;
    let mesh = args.experts.mesh(args.ranks.mesh(world)?)?;
    let (files, architecture) =
        if args.random_init { args.model.open_config(world)? } else { args.model.open(world)? };
    match args.experts.apply(architecture)? {
        Architecture::Llama(config) => {
            args.data.refuse_flags_of_clips()?;
            let files = args.text.apply(files, world)?;
            let data =
                args.data.open(|data| Tokens::open(data, &config, &files, world, &args.text))?;
            let files = text::stopping_at(&data.training.turn_ends, files)?;
            train(&*config, data, args, &files, &mesh)
        }
        Architecture::Wan(config) => {
            ensure!(args.text.chat_template.is_none(), "--chat-template needs a language model");
            let data =
                args.data.open(|data| Clips::open(data, &config, &writes::folders(args), world))?;
            train(&*config, data, args, &files, &mesh)
        }
    }
}
