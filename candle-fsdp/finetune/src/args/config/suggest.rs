//! What to say about a key that is no flag.

use clap::Command;
use toml::de::DeTable;

use super::{name, visible_flags, with_hyphens};
use crate::text_file::quoted;

/// Flags that musubi-tuner, diffusion-pipe or transformers call something quite different.
const OTHER_NAMES: [(&str, &[&str]); 12] = [
    ("activation-checkpointing", &["gradient-checkpointing"]),
    ("caption-dropout", &["uncond-fraction"]),
    ("checkpoint-every", &["save-steps"]),
    ("data", &["dataset", "dataset-config"]),
    ("lora-alpha", &["network-alpha", "alpha"]),
    ("lora-rank", &["network-dim", "rank"]),
    ("lr", &["learning-rate"]),
    ("max-grad-norm", &["gradient-clipping"]),
    ("model", &["dit", "ckpt-path"]),
    ("param-dtype", &["mixed-precision", "dtype"]),
    ("save-every", &["save-every-n-steps"]),
    ("steps", &["max-train-steps", "max-steps"]),
];
/// The least Jaro similarity, from 0 to 1, at which a flag is suggested.
const MIN_SIMILARITY: f64 = 0.8;

pub fn for_key(key: &str, command: &Command) -> String {
    match (nearest(key, command), quoted(key)) {
        (Some(flag), key) => format!("{key} is not a setting; did you mean `{flag}`?"),
        (None, key) => format!("{key} is not a setting; the keys are the flags that --help lists"),
    }
}

pub fn for_table(table: &str, keys: &DeTable, command: &Command) -> String {
    let mut keys = Vec::from_iter(keys.keys());
    keys.sort_by_key(|key| key.span().start);
    let advice = keys.iter().map(|key| {
        let key = key.get_ref();
        let within = with_hyphens(&format!("{table}-{key}"));
        let flag = visible_flags(command).map(name).find(|flag| *flag == within);
        match flag.or_else(|| nearest(key, command)) {
            Some(flag) if flag == with_hyphens(key) => format!("\n  move `{key}` out of it"),
            Some(flag) => format!("\n  for {}, did you mean `{flag}`?", quoted(key)),
            None => format!("\n  {} is not a setting", quoted(key)),
        }
    });
    format!(
        "{} is a table, but every key belongs at the top level{}",
        quoted(table),
        String::from_iter(advice)
    )
}

fn nearest<'a>(key: &str, command: &'a Command) -> Option<&'a str> {
    let key = with_hyphens(key.trim_start_matches('-')).to_lowercase();
    // Other trainers' names must match exactly: `max-train-epochs` is like `max-train-steps`, but is not `steps`.
    if let Some((flag, _)) = OTHER_NAMES.iter().find(|(_, names)| names.contains(&&*key)) {
        return Some(flag);
    }
    visible_flags(command)
        .map(|flag| (name(flag), strsim::jaro(&key, name(flag))))
        .filter(|(_, similarity)| *similarity >= MIN_SIMILARITY)
        .max_by(|one, other| one.1.total_cmp(&other.1))
        .map(|(flag, _)| flag)
}
