//! From parsed flags to a file that gives them again.

use std::ffi::OsStr;

use clap::{Arg, ArgMatches, Command};
use toml::de::DeValue;
use toml_writer::{ToTomlValue, TomlStringBuilder};

use super::read::scalar;
use super::{arity, is_given, name, negation, repeats, visible_flags};

/// The start of every file that a run writes, which tells it from a person's file.
pub const HEADING: &str = "# The settings of a run of finetune";

/// Defaults are commented out, since a flag that is given and does not apply is refused.
pub fn toml(command: &Command, matches: &ArgMatches) -> String {
    let mut text = format!(
        "{HEADING} {}, for its --config. Defaults are commented out.\n",
        env!("CARGO_PKG_VERSION")
    );
    if let Ok(folder) = std::env::current_dir() {
        text += &format!("# It was started in {folder:?}.\n");
    }
    let mut topic = None;
    // A switch that is on by default shows as its negation.
    for flag in visible_flags(command)
        .filter(|flag| is_given(flag, matches) || negation(flag, command).is_none())
    {
        let Some(value) = value(flag, matches) else { continue };
        if topic != flag.get_help_heading() {
            topic = flag.get_help_heading();
            text += &format!("\n## {}\n", topic.unwrap_or_default());
        }
        let comment = if is_given(flag, matches) { "" } else { "# " };
        text += &format!("{comment}{} = {value}\n", name(flag));
    }
    text
}

fn value(flag: &Arg, matches: &ArgMatches) -> Option<String> {
    let most = arity(flag).1;
    let uses = matches.get_raw_occurrences(flag.get_id().as_str())?;
    if most == 0 {
        return Some(is_given(flag, matches).to_string());
    }
    let list = |items: &[String]| format!("[{}]", items.join(", "));
    let uses = uses.map(|values| Vec::from_iter(values.map(literal)));
    let one_use = |values: Vec<String>| match &values[..] {
        [] => "true".into(),
        [value] => value.clone(),
        values => list(values),
    };
    Some(match repeats(flag) {
        true if [1, usize::MAX].contains(&most) && flag.get_value_delimiter().is_none() => {
            one_use(uses.flatten().collect())
        }
        true if most == 1 => list(&Vec::from_iter(uses.flatten())),
        true => list(&Vec::from_iter(uses.map(one_use))),
        false => one_use(uses.flatten().collect()),
    })
}

/// A TOML value for `text`. It is a number only if that reads back as the same text, which `007` and `1_0` do not.
fn literal(text: &OsStr) -> String {
    let text = text.to_string_lossy();
    let read_back = DeValue::parse(&text).ok().and_then(|value| scalar(value.get_ref()));
    match read_back.is_some_and(|read| read == text) {
        true => text.into(),
        // A basic string stays on one line, which a commented-out default needs.
        false => TomlStringBuilder::new(&text).as_basic().to_toml_value(),
    }
}
