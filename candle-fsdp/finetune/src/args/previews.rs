//! The flags of the clips that are drawn while a Wan trains.

use std::num::NonZeroU64;
use std::path::PathBuf;

#[derive(clap::Args, Clone, Debug, Default, PartialEq)]
#[command(next_help_heading = "Previews (Wan)")]
pub struct PreviewArgs {
    /// Draw these prompts, in musubi-tuner's format, before the first step and after the last, into samples/ of --output
    #[arg(long, value_name = "FILE")]
    pub sample_prompts: Option<PathBuf>,
    /// Draw them after every K steps too
    #[arg(long, value_name = "K", requires = "sample_prompts")]
    pub sample_every: Option<NonZeroU64>,
    /// A14B: the model that is not trained, if --model is only one; previews need both
    #[arg(long, value_name = "ID_OR_PATH", requires = "sample_prompts")]
    pub other_expert: Option<PathBuf>,
}

impl PreviewArgs {
    pub fn is_due(&self, step: u64) -> bool {
        self.sample_every.is_some_and(|every| step % every == 0)
    }
}
