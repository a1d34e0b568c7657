//! The two forms of `main`: for the built-in models, and for a user's own task.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use candle_fsdp::{ModelFiles, World, say};
use candle_fsdp_models::decoder::DecoderConfig;

use crate::args::{Architecture, Args, Tasks, with_flags};
use crate::data::{DataSource, Splits, text};
use crate::encode::{encode_data, largest_clip};
use crate::memory::ADVICE;
use crate::plan::{self, Inputs, Plan};
use crate::report::show_warnings;
use crate::run::{merge_or_evaluate, train};
use crate::sample::Previews;
use crate::task::{FlowMatching, NextToken, Task};

/// The exit code of clap's own errors.
const WRONG_USAGE: u8 = 2;

/// The whole `main` of a program that trains a [`Task`] with `finetune`'s flags.
///
/// `open` makes the task from the files of `--model`, usually from their [config](ModelFiles::config). It runs
/// on every rank. The flags that only the built-in models have are left out of `--help`, and refused.
pub fn run<T: Task>(open: impl Fn(&ModelFiles) -> Result<T>) -> ExitCode {
    let open = |args: &Args, world: &World| {
        let files = args.lora.apply(args.model.open_files(world)?)?;
        let task = open(&files)?;
        args.experts.check_can_apply(task.parallel_plan().is_some())?;
        anyhow::Ok((task, files))
    };
    let plan = |args: &mut Args, world: &World| {
        let (task, files) = open(args, world)?;
        Plan::new(&task, args, &files, || {
            ensure!(!args.data.paths.is_empty(), "the plan needs --data, for the size of a sample");
            Inputs::largest_of::<T>(task.open_data(&DataSource::training(args, &files, world))?)
        })
    };
    plan_or_train(Tasks::Own, plan, |args, world| {
        let (task, files) = open(args, world)?;
        if args.data.paths.is_empty() {
            return merge_or_evaluate(&task, args, &files, world);
        }
        let data = Splits::open(args, &files, world, |source| task.open_data(source))?;
        plan::fit(&task, args, &files, world, || Inputs::largest_of::<T>(&data.training))?;
        train(&task, data, None, args, &files, world)
    })
}

/// The whole `main` of `finetune`, which trains a Wan or a language model as `--model` says.
pub fn run_built_in() -> ExitCode {
    plan_or_train(Tasks::BuiltIn, plan_built_in, train_built_in)
}

fn plan_or_train(
    tasks: Tasks,
    plan: impl FnOnce(&mut Args, &World) -> Result<Plan>,
    train: impl FnOnce(&mut Args, &World) -> Result<()>,
) -> ExitCode {
    let mut args = match Args::from_command_line(tasks) {
        Ok(args) => args,
        Err(error) => return report_usage(error),
    };
    show_warnings();
    candle_fsdp::use_deterministic_algorithms(args.deterministic);
    if args.planning.plan.is_some() {
        return plan::print(&mut args, plan);
    }
    let job = args.ranks.job().max_restarts(args.checkpoints.max_restarts);
    let run_rank = |world: &World| {
        ADVICE.get_or_init(|| args.ways_to_save_memory(world.size()));
        args.config.check_is_shared(world)?;
        // A mesh that cannot be is refused before any data is read.
        args.mesh(world)?;
        train(&mut args, world)
    };
    job.run(|world| run_rank(world).map_err(with_flags))
}

/// clap also returns `--help` and `--version` as errors.
fn report_usage(error: anyhow::Error) -> ExitCode {
    let Some(usage) = error.downcast_ref::<clap::Error>() else {
        say(format_args!("error: {error:#}"));
        return ExitCode::from(WRONG_USAGE);
    };
    // The reader may have closed the pipe, and then there is nobody to tell.
    usage.print().ok();
    if usage.use_stderr() { ExitCode::from(WRONG_USAGE) } else { ExitCode::SUCCESS }
}

fn train_built_in(args: &mut Args, world: &World) -> Result<()> {
    let reads_no_weights = args.random_init || args.text.show_sample.is_some();
    let model =
        if reads_no_weights { args.model.open_config(world)? } else { args.model.open(world)? };
    let (files, architecture) = with_new_tokens(model, args)?;
    match args.experts.apply(architecture)? {
        Architecture::Llama(config) => {
            args.data.refuse_flags_of_clips()?;
            args.refuse_flags_of_pipeline()?;
            let (task, files) = (NextToken(*config), args.text.apply(files, world)?);
            if args.data.paths.is_empty() {
                return merge_or_evaluate(&task, args, &files, world);
            }
            let data = Splits::open(args, &files, world, |source| task.open_data(source))?;
            let data = data.prepare(args, world.rank())?;
            if let Some(number) = args.text.show_sample {
                return data.training.show(number.get(), &files, world);
            }
            train_rows_of(&data.training.template_tokens, args);
            let files = text::stopping_at(&data.training.turn_ends, files)?;
            let inputs = Inputs::rows(data.training.longest(), args);
            plan::fit(&task, args, &files, world, || Ok(inputs))?;
            train(&task, data, None, args, &files, world)
        }
        Architecture::Wan(config) => {
            args.refuse_flags_of_text()?;
            let is_trained = !args.data.paths.is_empty();
            ensure!(
                is_trained || args.previews.sample_prompts.is_none(),
                "--sample-prompts is for a run that trains on --data; wan-sample draws without training"
            );
            let previews = Previews::open(args, &files, &config, world)?;
            let task =
                FlowMatching { encoded: encode_data(args, &config, world)?, config: *config };
            if !is_trained {
                return merge_or_evaluate(&task, args, &files, world);
            }
            let data = Splits::open(args, &files, world, |source| task.open_data(source))?;
            plan::fit(&task, args, &files, world, || {
                Inputs::largest_of::<FlowMatching>(&data.training)
            })?;
            let previews = previews.as_ref().map(|previews| previews as _);
            train(&task, data, previews, args, &files, world)
        }
    }
}

/// Gives a language model the tokens of `--lora-init` and of the flags. A LoRA is to train the flags' ones.
fn with_new_tokens(
    model: (ModelFiles, Architecture),
    args: &mut Args,
) -> Result<(ModelFiles, Architecture)> {
    let (files, Architecture::Llama(_)) = model else { return Ok(model) };
    let files = args.lora.apply(files)?;
    let rows = files.config::<DecoderConfig>()?.vocab_size();
    let (files, ids) = args.tokens.apply(files, rows)?;
    args.lora.add_tokens(&ids);
    let config = files.config()?;
    Ok((files, Architecture::Llama(config)))
}

/// A base model may never have seen its chat template's tokens. If their rows stayed frozen, no adapter could
/// tell them apart, and the model would never learn to end its turn.
fn train_rows_of(template_tokens: &[u32], args: &mut Args) {
    if !args.tokens.freeze_template_tokens {
        args.lora.add_tokens(template_tokens);
    }
}

fn plan_built_in(args: &mut Args, world: &World) -> Result<Plan> {
    let (files, architecture) = with_new_tokens(args.model.open_config(world)?, args)?;
    match args.experts.apply(architecture)? {
        Architecture::Llama(config) => {
            // Which rows train hardly matters to a plan, but that any do adds a backward pass to the embedding.
            let is_plain = |path: &PathBuf| {
                let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
                extension == "txt" || extension == "safetensors"
            };
            if !args.data.paths.iter().all(is_plain) || args.text.chat_template.is_some() {
                train_rows_of(&[0], args);
            }
            let task = NextToken(*config);
            Plan::new(&task, args, &files, || Inputs::blank_rows(&task.0, args, &files, world))
        }
        Architecture::Wan(config) => {
            if args.planning.clip_size.is_none() {
                args.planning.clip_size = largest_clip(args, &config)?;
            }
            let task = FlowMatching { config: *config, encoded: Default::default() };
            Plan::new(&task, args, &files, || Inputs::blank_clips(&task.config, args))
        }
    }
}
