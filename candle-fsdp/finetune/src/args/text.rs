//! The flags of text data.

use std::path::PathBuf;

use anyhow::{Context, Result};
use candle_fsdp::{Group, ModelFiles};

use crate::text_file;

/// The name of the chat template among a model's files.
pub const TEMPLATE: &str = "chat_template.jinja";

#[derive(clap::Args, Debug)]
#[command(next_help_heading = "Data")]
pub struct TextArgs {
    /// Render conversations with this Jinja file, and save it with the model [default: the model's own template]
    #[arg(long, value_name = "FILE")]
    pub chat_template: Option<PathBuf>,
}

impl TextArgs {
    /// The model's files with rank 0's `--chat-template` as their own, so that it is trained with and saved.
    pub fn apply(&self, files: ModelFiles, ranks: &Group) -> Result<ModelFiles> {
        let Some(path) = &self.chat_template else { return Ok(files) };
        let read =
            || text_file::read(path).with_context(|| format!("cannot read {}", path.display()));
        Ok(files.replace_file(TEMPLATE, ranks.share(read)?.as_bytes()))
    }
}
