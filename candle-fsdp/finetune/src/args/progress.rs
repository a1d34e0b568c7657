//! The flags that show how a run is going.

use std::num::NonZeroU64;
use std::path::PathBuf;

#[derive(clap::Args, Debug)]
#[command(next_help_heading = "Progress")]
pub struct ProgressArgs {
    /// Write the loss, gradient norm, rate and time of each step to this folder, for TensorBoard
    #[arg(long, value_name = "DIR")]
    pub tensorboard: Option<PathBuf>,
    /// Write what each rank computes and sends, and when, to this file, for Perfetto
    #[arg(long, value_name = "FILE")]
    pub timeline: Option<PathBuf>,
    /// The timeline ends after this many steps
    #[arg(long, value_name = "K", default_value = "10", requires = "timeline")]
    pub timeline_steps: NonZeroU64,
}
