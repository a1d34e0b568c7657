//! Models of `candle-transformers`, sharded without a change to them.

mod convmixer;
mod encoder;

use std::process::ExitCode;

use candle_fsdp_finetune::{RankArgs, show_warnings};
use clap::{Parser, Subcommand};

/// Models of candle-transformers, sharded without a change to them.
#[derive(Parser)]
#[command(name = "stock-models", version)]
struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Trains a ConvMixer of 23 million parameters to tell red, green and blue pictures apart
    Train {
        /// Optimizer steps
        #[arg(long, default_value_t = 8)]
        steps: usize,
        #[command(flatten)]
        ranks: RankArgs,
    },
    /// Prints each text's embedding by a frozen BERT, as a line of JSON
    Encode {
        /// A Hub id or a folder
        model: String,
        #[arg(required = true)]
        texts: Vec<String>,
        #[command(flatten)]
        ranks: RankArgs,
    },
}

fn main() -> ExitCode {
    let Args { command } = Args::parse();
    show_warnings();
    match command {
        Command::Train { steps, ranks } => {
            ranks.run(|world| convmixer::train(&ranks.mesh(world)?, steps))
        }
        Command::Encode { model, texts, ranks } => {
            ranks.run(|world| encoder::encode(&ranks.mesh(world)?, &model, &texts))
        }
    }
}
