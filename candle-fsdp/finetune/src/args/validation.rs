//! The flags of the validation loss.

use std::num::NonZeroU64;
use std::path::PathBuf;

const DEFAULT_TIMESTEPS: u16 = 4;

#[derive(clap::Args, Debug)]
#[command(next_help_heading = "Validation", group = clap::ArgGroup::new("held_out"))]
pub struct ValidationArgs {
    /// Data like --data that is not trained on; its loss is reported at the start, at the end and in between
    #[arg(long, value_name = "PATH", num_args = 1.., group = "held_out")]
    pub validation_data: Vec<PathBuf>,
    /// Hold out this share of a language model's --data for validation, as in 0.05
    #[arg(long, value_name = "SHARE", group = "held_out", value_parser = share)]
    pub validation_split: Option<f64>,
    /// Steps between two validations
    #[arg(long, value_name = "K", default_value = "100", requires = "held_out")]
    validate_every: NonZeroU64,
    /// Wan: score each clip at N evenly spaced timesteps, always with the same noise [default: 4]
    #[arg(long, value_name = "N", requires = "validation_data", value_parser = clap::value_parser!(u16).range(1..=1000))]
    pub(super) validation_timesteps: Option<u16>,
}

fn share(text: &str) -> Result<f64, &'static str> {
    let share = text.parse().ok().filter(|share| 0. < *share && *share < 1.);
    share.ok_or("expected a number between 0 and 1, such as 0.05")
}

impl ValidationArgs {
    pub fn is_due(&self, step: u64) -> bool {
        step % self.validate_every == 0
    }

    pub fn timesteps(&self) -> usize {
        self.validation_timesteps.unwrap_or(DEFAULT_TIMESTEPS).into()
    }
}
