//! From a file's keys to the flags that they stand for.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use clap::error::ErrorKind;
use clap::{Arg, Command};
use toml::de::DeValue;

use super::{arity, flags, name, negation, repeats, suggest, with_hyphens};
use crate::text_file;

const SIZE_LIMIT: u64 = 1 << 20;

pub struct Entry<'a> {
    pub flag: &'a Arg,
    /// The entry as it would be typed on the command line. A switch that is off has no words.
    pub words: Vec<String>,
}

pub fn entries<'a>(path: &Path, command: &'a Command) -> Result<Vec<Entry<'a>>> {
    ensure!(path.metadata()?.is_file(), "it must be a regular file, as every rank reads it");
    ensure!(
        path.metadata()?.len() <= SIZE_LIMIT,
        "it is larger than the limit of {} MiB",
        SIZE_LIMIT >> 20
    );
    let text = text_file::read(path)?;
    let table = text_file::toml(&text)?;
    let mut pairs = Vec::from_iter(table.get_ref());
    pairs.sort_by_key(|(key, _)| key.span().start);

    let mut entries: Vec<Entry> = Vec::new();
    for (key, value) in pairs {
        let line = || format!("line {}", text_file::line_at(text.as_bytes(), key.span().start));
        let entry = entry(key.get_ref(), value.get_ref(), command).with_context(line)?;
        let is_new = entries.iter().all(|earlier| earlier.flag != entry.flag);
        ensure!(is_new, "{}: `{}` is given twice", line(), name(entry.flag));
        entries.push(entry);
    }
    Ok(entries)
}

fn entry<'a>(key: &str, value: &DeValue, command: &'a Command) -> Result<Entry<'a>> {
    if let Some(table) = value.as_table().or_else(|| value.get(0)?.get_ref().as_table()) {
        bail!("{}", suggest::for_table(key, table, command));
    }
    let Some(flag) = flags(command).find(|flag| name(flag) == with_hyphens(key)) else {
        bail!("{}", suggest::for_key(key, command));
    };
    let words = match (value, negation(flag, command)) {
        (DeValue::Boolean(false), Some(off)) => vec![format!("--{}", name(off))],
        (DeValue::Array(items), _) if repeats(flag) => {
            let uses = items.iter().map(|item| one_use(flag, item.get_ref()));
            uses.collect::<Result<Vec<_>>>()?.concat()
        }
        _ => one_use(flag, value)?,
    };
    check(&words, command)?;
    Ok(Entry { flag, words })
}

fn one_use(flag: &Arg, value: &DeValue) -> Result<Vec<String>> {
    let (key, (least, most)) = (name(flag), arity(flag));
    let values = |items: &[toml::Spanned<DeValue>]| -> Result<Vec<_>> {
        let texts = items.iter().map(|item| scalar(item.get_ref()));
        texts.collect::<Option<_>>().with_context(|| format!("`{key}` takes strings or numbers"))
    };
    Ok(match (value, flag.get_value_delimiter()) {
        (DeValue::Boolean(on), _) if least == 0 => Vec::from_iter(on.then(|| format!("--{key}"))),
        _ if most == 0 => bail!("`{key}` takes true or false, without quotes"),
        (DeValue::Array(items), Some(comma)) => {
            vec![format!("--{key}={}", values(items)?.join(&comma.to_string()))]
        }
        (DeValue::Array(items), None) if most > 1 => {
            [vec![format!("--{key}")], values(items)?].concat()
        }
        _ => match scalar(value) {
            Some(text) => vec![format!("--{key}={text}")],
            None => {
                bail!("`{key}` takes a string or a number, but has the type {}", value.type_str())
            }
        },
    })
}

/// A string or a number as text. A number keeps its digits, so that it is rounded as the flag's would be.
pub fn scalar(value: &DeValue) -> Option<String> {
    match value {
        DeValue::String(text) => Some(text.to_string()),
        DeValue::Integer(number) => {
            Some(i128::from_str_radix(number.as_str(), number.radix()).ok()?.to_string())
        }
        DeValue::Float(number) => Some(number.as_str().into()),
        _ => None,
    }
}

/// Parses one key's flags alone, so that a wrong value can be blamed on its line.
fn check(words: &[String], command: &Command) -> Result<()> {
    match command.clone().no_binary_name(true).try_get_matches_from(words) {
        Err(error) if error.kind() != ErrorKind::MissingRequiredArgument => {
            let message = error.to_string();
            let paragraphs = message.trim_start_matches("error: ").split("\n\n");
            let cause = paragraphs
                .take_while(|text| !text.starts_with("Usage") && !text.starts_with("For more"));
            bail!("{}", Vec::from_iter(cause).join("\n"))
        }
        _ => Ok(()),
    }
}
