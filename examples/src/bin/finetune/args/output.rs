//! The flags that say what to write.

use std::path::PathBuf;

use candle_fsdp::{Export, ModelFiles, Result};
use candle_fsdp_examples::Precision;

#[derive(clap::Args, Debug)]
#[command(next_help_heading = "Output")]
pub struct OutputArgs {
    /// Save the trained model in this folder; without it nothing is saved
    #[arg(long = "output", value_name = "DIR")]
    pub folder: Option<PathBuf>,
    /// The dtype of the saved weights [default: the one they came in]
    #[arg(long, value_enum)]
    save_dtype: Option<Precision>,
    /// Append a line of JSON to this file after each step
    #[arg(long, value_name = "FILE")]
    pub metrics: Option<PathBuf>,
}

impl OutputArgs {
    pub fn export(&self, files: &ModelFiles) -> Result<Option<Export>> {
        let Some(folder) = &self.folder else { return Ok(None) };
        let export = Export::like(files, folder)?;
        Ok(Some(self.save_dtype.into_iter().map(Into::into).fold(export, Export::dtype)))
    }
}
