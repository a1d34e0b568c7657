//! The flags that only the built-in models can honour, and how a program with its own task goes without them.

use anyhow::{Result, bail};
use clap::builder::Resettable;
use clap::{Args, Command};

use super::clips::ClipArgs;
use super::parts::PartArgs;
use super::previews::PreviewArgs;
use super::text::TextArgs;
use super::tokens::TokenArgs;

/// The built-in models' flags that lie outside their own groups, such as [`ClipArgs`], among those of every task.
const SCATTERED: [&str; 8] = [
    "clip-size",
    "expert",
    "load-balancing",
    "micro-batch-tokens",
    "seq-len",
    "skip-unusable",
    "validation-split",
    "validation-timesteps",
];
/// Help for the common flags whose usual help speaks of the built-in models.
const NEUTRAL_HELP: [(&str, &str); 5] = [
    ("data", "What to train on. Repeat it for more"),
    ("model", "A Hub id, a folder with config.json and safetensors, or one .safetensors"),
    (
        "no-buckets",
        "Shuffle samples without regard to their sizes; by default a batch is of like sizes, so that no rank waits",
    ),
    (
        "plan",
        "Train nothing, and print what each rank would hold and send; it reads the model's config and --data",
    ),
    ("seed", "Decides the order of samples, random draws and random initial weights"),
];

/// The command of a program with its own task. The built-in models' flags are hidden and not removed, so
/// that [`refuse_hidden`] can say why they do not work.
pub fn hide(command: Command) -> Command {
    let groups = TextArgs::augment_args(ClipArgs::augment_args(Command::new("built-in")));
    let groups = PreviewArgs::augment_args(PartArgs::augment_args(TokenArgs::augment_args(groups)));
    let command = command.about("Trains a model, fully sharded").after_help(Resettable::Reset);
    command.mut_args(|flag| {
        let name = flag.get_long().unwrap_or_default();
        if SCATTERED.contains(&name)
            || groups.get_arguments().any(|own| own.get_long() == Some(name))
        {
            return flag.hide(true).requires(Resettable::Reset);
        }
        match NEUTRAL_HELP.iter().find(|(of, _)| *of == name) {
            Some((_, help)) => flag.help(help),
            None => flag,
        }
    })
}

/// Refuses the first hidden flag that the command line or the config file gives.
pub fn refuse_hidden(command: &Command, is_given: impl Fn(&clap::Arg) -> bool) -> Result<()> {
    match command.get_arguments().find(|flag| flag.is_hide_set() && is_given(flag)) {
        Some(flag) => bail!(
            "--{} is for finetune's built-in models, and this program's task has no use for it",
            flag.get_long().unwrap_or_default()
        ),
        None => Ok(()),
    }
}
