//! The command line.

mod data;
mod optimizer;
mod output;
mod sharding;

use candle_fsdp::train::Capabilities;
use candle_fsdp_examples::{ModelArgs, RankArgs};
use clap::{CommandFactory, FromArgMatches, Parser};

pub use self::data::DataArgs;
use self::optimizer::OptimizerArgs;
use self::output::OutputArgs;
use self::sharding::ShardingArgs;

/// Fine-tunes a Wan video transformer or a Llama, fully sharded.
#[derive(Parser, Debug)]
#[command(name = "finetune", version, args_override_self = true, allow_negative_numbers = true)]
pub struct Args {
    #[command(flatten)]
    pub model: ModelArgs,
    /// Use only the model's config, and draw the weights from --seed
    #[arg(long, conflicts_with = "shared_disk")]
    pub random_init: bool,

    #[command(flatten)]
    pub ranks: RankArgs,
    #[command(flatten)]
    pub sharding: ShardingArgs,
    #[command(flatten)]
    pub data: DataArgs,
    #[command(flatten)]
    pub optimizer: OptimizerArgs,
    #[command(flatten)]
    pub output: OutputArgs,
}

impl Args {
    pub fn from_command_line() -> Self {
        let version = format!("{}\n{}", env!("CARGO_PKG_VERSION"), Capabilities::of_this_build());
        let matches = Self::command().long_version(&*version.leak()).get_matches();
        Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
    }
}

fn not_negative(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|number: &f64| number.is_finite() && *number >= 0.)
        .ok_or("expected a number of at least 0".into())
}
