//! The flags of text data.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use candle_fsdp::{Group, ModelFiles};

use crate::text_file;

/// The name of the chat template among a model's files.
pub const TEMPLATE: &str = "chat_template.jinja";

/// What `--columns` can name. The last two are the keys of a message.
pub const FIELDS: [&str; 13] = [
    "text",
    "messages",
    "conversations",
    "instruction",
    "input",
    "output",
    "history",
    "system",
    "prompt",
    "completion",
    "tools",
    "role",
    "content",
];

#[derive(clap::Args, Debug)]
#[command(next_help_heading = "Data")]
pub struct TextArgs {
    /// Render conversations with this Jinja file, and save it with the model [default: the model's own template]
    #[arg(long, value_name = "FILE")]
    pub chat_template: Option<PathBuf>,
    /// Take fields from columns of other names, as in 'text=body' or 'instruction=question,output=answer'
    #[arg(long, value_name = "FIELD=COLUMN", value_delimiter = ',', value_parser = column)]
    pub(super) columns: Vec<(String, String)>,
    /// Where tokenised text and encoded videos are kept for later runs [default: ~/.cache/candle-fsdp/data]
    #[arg(long, value_name = "DIR")]
    pub cache_dir: Option<PathBuf>,
    /// Train nothing, and print the first or the N-th sample as the model sees it, with the counted tokens marked
    #[arg(long, value_name = "N", num_args = 0..=1, default_missing_value = "1", conflicts_with = "plan")]
    pub show_sample: Option<NonZeroUsize>,
}

fn column(text: &str) -> Result<(String, String), String> {
    match text.split_once('=').map(|(field, column)| (field.trim(), column.trim())) {
        Some((field, column)) if FIELDS.contains(&field) && !column.is_empty() => {
            Ok((field.into(), column.into()))
        }
        _ => Err(format!("expected FIELD=COLUMN, where FIELD is one of {}", FIELDS.join(", "))),
    }
}

/// The column of each field that `--columns` names.
#[derive(Hash)]
pub struct Columns(BTreeMap<String, String>);

impl Columns {
    pub fn maps(&self, field: &str) -> bool {
        self.0.contains_key(field)
    }

    pub fn of<'a>(&'a self, field: &'a str) -> &'a str {
        self.0.get(field).map_or(field, String::as_str)
    }

    /// The named fields of a row, as opposed to those of a message, each with its column.
    pub fn of_rows(&self) -> impl Iterator<Item = (&str, &str)> {
        let pairs = self.0.iter().map(|(field, column)| (&**field, &**column));
        pairs.filter(|(field, _)| !["role", "content"].contains(field))
    }
}

impl TextArgs {
    pub fn columns(&self) -> Result<Columns> {
        let mut all = BTreeMap::new();
        for (field, column) in &self.columns {
            ensure!(!all.values().any(|other| other == column), "--columns names `{column}` twice");
            let is_new = all.insert(field.clone(), column.clone()).is_none();
            ensure!(is_new, "--columns gives `{field}` two columns");
        }
        Ok(Columns(all))
    }

    /// The model's files with rank 0's `--chat-template` as their own, so that it is trained with and saved.
    pub fn apply(&self, files: ModelFiles, ranks: &Group) -> Result<ModelFiles> {
        let Some(path) = &self.chat_template else { return Ok(files) };
        let read =
            || text_file::read(path).with_context(|| format!("cannot read {}", path.display()));
        Ok(files.replace_file(TEMPLATE, ranks.share(read)?.as_bytes()))
    }
}
