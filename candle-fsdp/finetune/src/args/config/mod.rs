//! Flags in a TOML file. The keys come from clap's command, so every flag is a key.

mod read;
mod suggest;
mod write;

use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use candle_fsdp::Group;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command, Parser};

use self::read::Entry;
use super::built_in::refuse_hidden;
use crate::text_file::quoted;

#[derive(clap::Args, Debug)]
#[command(next_help_heading = "Config file")]
pub struct ConfigArgs {
    /// Take flags from a TOML file of lines like `batch-size = 4`; those on the command line override it
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Pass over these keys of the file, as in 'lora-rank,resume'
    #[arg(long, value_name = "KEYS", value_delimiter = ',', requires = "config")]
    unset: Vec<String>,
}

/// What a run was told, by the file and the command line together.
#[derive(Debug, Default)]
pub struct Config {
    from_file: Vec<String>,
    /// All of the run's flags, as a file that `--config` takes.
    pub toml: String,
    /// Each flag that was given, after its heading in `--help`.
    pub given: Vec<(String, String)>,
}

impl Config {
    /// Parses the command line, with the flags of its `--config` put before it.
    pub fn parse<A: Parser>(mut command: Command) -> Result<(A, Self)> {
        command.build();
        // The file may yet give what is required.
        let typed = command.clone().ignore_errors(true).try_get_matches()?;
        let from_file = match typed.get_one::<PathBuf>("config") {
            Some(path) => read::entries(path, &command)
                .and_then(|entries| words_left(entries, &typed))
                .with_context(|| format!("cannot use the config file {}", path.display()))?,
            None => Vec::new(),
        };
        let mut words: Vec<OsString> = std::env::args_os().collect();
        words.splice(1..1, from_file.iter().map(Into::into));
        let matches = command.clone().try_get_matches_from(words)?;
        refuse_hidden(&command, |flag| is_given(flag, &matches))?;
        // Values go to other ranks and into files as text.
        for flag in flags(&command) {
            let mut values = matches.get_raw(flag.get_id().as_str()).into_iter().flatten();
            if let Some(value) = values.find(|value| value.to_str().is_none()) {
                bail!(
                    "--{} is {}, which is not UTF-8: rename it",
                    name(flag),
                    quoted(&value.to_string_lossy())
                );
            }
        }
        let args = A::from_arg_matches(&matches)?;
        let given = flags(&command).filter(|flag| is_given(flag, &matches));
        let given = given
            .map(|flag| (flag.get_help_heading().unwrap_or_default().into(), name(flag).into()));
        Ok((
            args,
            Self { from_file, given: given.collect(), toml: write::toml(&command, &matches) },
        ))
    }

    /// Whether a run wrote the file at `path`, and not a person. `None` if there is no such file.
    pub fn was_written_by_a_run(path: &Path) -> Option<bool> {
        let mut start = [0; write::HEADING.len()];
        let read = std::fs::File::open(path).ok()?.read_exact(&mut start);
        Some(read.is_ok() && start == write::HEADING.as_bytes())
    }

    /// Each rank reads the file itself, and another host may have an older copy.
    pub fn check_is_shared(&self, ranks: &Group) -> Result<()> {
        let first = ranks.share(|| anyhow::Ok(self.from_file.clone()))?;
        let lacking = |one: &[String], other: &[String]| {
            Vec::from_iter(one.iter().filter(|word| !other.contains(word)).cloned())
        };
        ensure!(
            first == self.from_file,
            "the config file differs between ranks: rank 0 alone has {:?}, and this one {:?}",
            lacking(&first, &self.from_file),
            lacking(&self.from_file, &first)
        );
        Ok(())
    }
}

/// The file's entries as command-line words, without the flags that the command line gives or unsets.
fn words_left(mut entries: Vec<Entry>, typed: &ArgMatches) -> Result<Vec<String>> {
    let unset: Vec<_> = typed.get_many::<String>("unset").into_iter().flatten().collect();
    let is_named = |entry: &Entry, key: &str| name(entry.flag) == with_hyphens(key);
    for key in &unset {
        let is_set = entries.iter().any(|entry| is_named(entry, key));
        ensure!(is_set, "--unset names `{key}`, which it does not have");
    }
    entries.retain(|entry| {
        !is_given(entry.flag, typed) && !unset.iter().any(|key| is_named(entry, key))
    });
    Ok(entries.into_iter().flat_map(|entry| entry.words).collect())
}

/// The flags that a file can have.
fn flags(command: &Command) -> impl Iterator<Item = &Arg> {
    command
        .get_arguments()
        .filter(|flag| !["config", "unset", "help", "version"].contains(&name(flag)))
}

/// The flags that a file can have and that the program can honour.
fn visible_flags(command: &Command) -> impl Iterator<Item = &Arg> {
    flags(command).filter(|flag| !flag.is_hide_set())
}

/// The flag that turns off a switch which is on by default.
fn negation<'a>(flag: &Arg, command: &'a Command) -> Option<&'a Arg> {
    let is_negation = |other: &&Arg| name(other).strip_prefix("no-") == Some(name(flag));
    flags(command).find(is_negation).filter(|_| arity(flag).1 == 0)
}

fn name(flag: &Arg) -> &str {
    flag.get_long().unwrap_or_default()
}

fn with_hyphens(key: &str) -> String {
    key.replace('_', "-")
}

fn is_given(flag: &Arg, matches: &ArgMatches) -> bool {
    matches.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine)
}

fn repeats(flag: &Arg) -> bool {
    matches!(flag.get_action(), ArgAction::Append)
}

/// The least and the most values that follow the flag.
fn arity(flag: &Arg) -> (usize, usize) {
    flag.get_num_args().map_or((1, 1), |range| (range.min_values(), range.max_values()))
}
