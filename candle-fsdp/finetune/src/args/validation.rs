//! The flags of the validation loss.

use std::num::NonZeroU64;
use std::path::PathBuf;

const DEFAULT_TIMESTEPS: u16 = 4;

#[derive(clap::Args, Debug)]
#[command(next_help_heading = "Validation")]
pub struct ValidationArgs {
    /// Data like --data that is not trained on; its loss is reported at the start, at the end and in between
    #[arg(long, value_name = "PATH")]
    pub validation_data: Vec<PathBuf>,
    /// Steps between two validations
    #[arg(long, value_name = "K", default_value = "100", requires = "validation_data")]
    validate_every: NonZeroU64,
    /// Wan: score each clip at N evenly spaced timesteps, always with the same noise [default: 4]
    #[arg(long, value_name = "N", requires = "validation_data", value_parser = clap::value_parser!(u16).range(1..=1000))]
    pub(super) validation_timesteps: Option<u16>,
}

impl ValidationArgs {
    pub fn is_due(&self, step: u64) -> bool {
        step % self.validate_every == 0
    }

    pub fn timesteps(&self) -> usize {
        self.validation_timesteps.unwrap_or(DEFAULT_TIMESTEPS).into()
    }
}
