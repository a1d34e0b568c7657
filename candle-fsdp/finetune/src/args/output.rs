//! The flags that say what to write.

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use candle_fsdp::checkpoint::Destination;
use candle_fsdp::{Export, ModelFiles, Result};

use super::model::Precision;
use super::values::{minutes, not_negative};

#[derive(clap::Args, Debug)]
#[command(next_help_heading = "Output")]
pub struct OutputArgs {
    /// Save the trained model in this folder [default: a new one, if a run without --checkpoint-dir lasts long]
    #[arg(long = "output", value_name = "DIR")]
    pub folder: Option<PathBuf>,
    /// Replace the weights in that folder, even if they are not an earlier result, and keep no .old files
    #[arg(long, requires = "folder")]
    pub overwrite: bool,
    /// Save the checkpoint with the lowest validation loss, and not the last step
    #[arg(long, requires_all = ["folder", "checkpoint_dir", "held_out"])]
    pub output_best: bool,
    /// Also save after every K steps, in a subfolder such as step-00000500, so that the best can be picked
    #[arg(long, value_name = "K", requires = "folder")]
    save_every: Option<NonZeroU64>,
    /// Save no model, however long the run lasts
    #[arg(long, conflicts_with = "folder")]
    pub no_output: bool,
    /// How many minutes a run must last to get a new folder
    #[arg(long, value_name = "M", default_value = "10", value_parser = minutes, conflicts_with = "no_output")]
    pub output_after_minutes: Duration,
    /// The dtype of the saved weights [default: the one they came in]
    #[arg(long, value_enum)]
    save_dtype: Option<Precision>,
    /// Split the saved weights into files of at most this many MB, with an index [default: 1024, or one file if --model is one]
    #[arg(long, value_name = "MB",  value_parser = bytes_of_megabytes)]
    pub max_file_size: Option<u64>,
    /// Append a line of JSON to this file after each step
    #[arg(long, value_name = "FILE")]
    pub metrics: Option<PathBuf>,
}

fn bytes_of_megabytes(text: &str) -> std::result::Result<u64, String> {
    let bytes = (not_negative(text)? * 1e6) as u64;
    (bytes > 0).then_some(bytes).ok_or("expected a positive size".into())
}

impl OutputArgs {
    /// The folder that this step is to be saved in, if any.
    pub fn folder_of_step(&self, step: u64) -> Option<PathBuf> {
        let is_due = self.save_every.is_some_and(|every| step % every == 0);
        Some(self.folder.as_ref().filter(|_| is_due)?.join(format!("step-{step:08}")))
    }

    pub fn export(&self, files: &ModelFiles, folder: Destination) -> Result<Export> {
        let export = self
            .max_file_size
            .into_iter()
            .fold(Export::like(files, folder)?, Export::max_file_size);
        Ok(self.save_dtype.into_iter().map(Into::into).fold(export, Export::dtype))
    }
}
