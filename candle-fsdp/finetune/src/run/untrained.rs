//! A run with no `--data`, which only merges an adapter, or measures a validation loss, or both.

use anyhow::{Context, Result, bail, ensure};
use candle_fsdp::train::evaluate;
use candle_fsdp::{ModelFiles, World};

use super::build::build;
use super::output::Output;
use crate::args::Args;
use crate::data::DataSource;
use crate::report::Report;
use crate::task::Task;

/// The flags that only training honours are those under these headings of `--help`, and those named below.
const HEADINGS: [&str; 3] = ["Optimizer", "Checkpoints", "Progress"];
const FLAGS: [&str; 13] = [
    "batch-size",
    "epochs",
    "freeze-template-tokens",
    "lora-dropout",
    "lora-modules-to-save",
    "lora-tokens",
    "memory-limit",
    "metrics",
    "no-shuffle",
    "show-sample",
    "steps",
    "validate-every",
    "validation-split",
];

/// Refuses flags that show that `--data` was only forgotten.
fn check_flags(args: &Args) -> Result<()> {
    let is_for_training = |(heading, flag): &&(String, String)| {
        HEADINGS.iter().any(|own| heading.starts_with(own)) || FLAGS.contains(&&**flag)
    };
    if let Some((_, flag)) = args.config.given.iter().find(is_for_training) {
        bail!("--{flag} is for training, and there is no --data");
    }
    ensure!(!args.lora.is_new(), "--lora-rank makes adapters to train, and there is no --data");
    ensure!(
        args.output.folder.is_none() || args.lora.is_on() && !args.lora.saves_adapter(),
        "there is no --data, so --output needs --lora-init and --lora-merge"
    );
    Ok(())
}

pub fn merge_or_evaluate<T: Task>(
    task: &T,
    args: &Args,
    files: &ModelFiles,
    world: &World,
) -> Result<()> {
    check_flags(args)?;
    let (mesh, source) = (&args.mesh(world)?, DataSource::validation(args, files, world));
    let adapters = args.lora.initial(files)?;
    let mut inputs = Vec::from_iter(adapters.iter().flat_map(|adapters| adapters.files().paths()));
    inputs.extend(args.config_file());
    let mut loader = None;
    if !source.paths().is_empty() {
        let data = task.open_data(&source).context("--validation-data")?;
        inputs.extend(T::data_files(&data, &source)?);
        loader = Some(args.data.validation_loader(data, mesh)?);
    }
    let open = |folder: &std::path::PathBuf| Output::open(folder, &inputs, args, files, mesh.all());
    let output = args.output.folder.as_ref().map(open).transpose()?;
    let mut report = Report::new(mesh.all(), args, 0)?;
    report.finish();

    let model = build(task, args, files, adapters, &[], mesh, &report)?;
    output.iter().try_for_each(|output| output.reserve(&model))?;
    if let Some(loader) = &mut loader {
        report.say(&format!("validation loss {:.6}", evaluate(&model, loader, T::loss_sum)?));
    }
    if let Some(output) = output {
        output.save_model(&model)?;
        report.say(&format!("saved in {}", output.folder.display()));
    }
    Ok(())
}
