//! Describes, verifies and converts checkpoints, without the run that saved them.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use candle_core::DType;
use candle_fsdp::checkpoint::{Checkpoint, Destination};
use candle_fsdp::{Export, ModelFiles, Result, Source, World};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser};

/// Describes, verifies and converts checkpoints.
///
/// CHECKPOINT is a checkpoint's own folder, or a run's folder, which means its newest.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Says what a checkpoint holds
    Describe { checkpoint: PathBuf },
    /// Checks every byte of a checkpoint against its checksums
    Verify { checkpoint: PathBuf },
    /// Writes a checkpoint's network as a model that from_pretrained loads
    Convert(Conversion),
}

#[derive(Args)]
struct Conversion {
    checkpoint: PathBuf,
    /// The folder to write in
    output: PathBuf,
    /// Replace the weights in that folder, even if no export wrote them
    #[arg(long)]
    overwrite: bool,
    /// Convert the run's checkpoint with the lowest validation loss, not its newest
    #[arg(long)]
    best: bool,
    /// The network to convert, if there are several
    #[arg(long, value_name = "NAME")]
    network: Option<String>,
    /// Take the weights from this state, such as a moving average
    #[arg(long, value_name = "STATE")]
    weights: Option<String>,
    /// The model that has the frozen weights, which a checkpoint does not store
    #[arg(long, value_name = "ID_OR_PATH")]
    base: Option<PathBuf>,
    /// Write the LoRA adapters alone, not merged into the base
    #[arg(long, conflicts_with = "max_file_size")]
    adapter: bool,
    /// [default: the dtype that each weight came in]
    #[arg(long, value_parser = PossibleValuesParser::new(["f32", "bf16", "f16"]).try_map(|name| name.parse::<DType>()))]
    dtype: Option<DType>,
    /// Split the weights over files of this many megabytes [default: 1024]
    #[arg(long, value_name = "MB", value_parser = clap::value_parser!(u64).range(1..))]
    max_file_size: Option<u64>,
    /// Put this before the name of every tensor
    #[arg(long)]
    prefix: Option<String>,
}

impl Conversion {
    fn run(self) -> Result<String> {
        let open = if self.best { Checkpoint::open_best } else { Checkpoint::open };
        let (world, mut checkpoint) = (World::single()?, open(&self.checkpoint)?);
        checkpoint = self.network.into_iter().fold(checkpoint, Checkpoint::network);
        checkpoint = self.weights.into_iter().fold(checkpoint, Checkpoint::weights);
        let base = self.base.map(|base| ModelFiles::open(Source::new(base), &world)).transpose()?;
        checkpoint = base.iter().fold(checkpoint, Checkpoint::base);
        let to =
            Destination::from(&self.output).overwrite(self.overwrite).keep_earlier(!self.overwrite);
        let mut export = match &base {
            Some(base) => Export::like(base, to)?,
            None => Export::new(to, &world)?,
        };
        export = self.dtype.into_iter().fold(export, Export::dtype);
        export = self.prefix.into_iter().fold(export, Export::prefix);
        if let Some(megabytes) = self.max_file_size {
            export = export.max_file_size(megabytes.saturating_mul(1_000_000));
        }
        match self.adapter {
            true => checkpoint.convert_adapter(&export)?,
            false => checkpoint.convert(&export)?,
        }
        Ok(format!("wrote step {} to {}", checkpoint.step(), self.output.display()))
    }
}

fn run(command: Command) -> Result<String> {
    match command {
        Command::Describe { checkpoint } => Ok(Checkpoint::open(checkpoint)?.to_string()),
        Command::Verify { checkpoint } => {
            let checkpoint = Checkpoint::open(checkpoint)?;
            checkpoint.verify().map(|()| format!("step {} is whole", checkpoint.step()))
        }
        Command::Convert(conversion) => conversion.run(),
    }
}

fn main() -> ExitCode {
    match run(Command::parse()) {
        Ok(report) => {
            // A reader such as `head` may have gone.
            let _ = writeln!(std::io::stdout(), "{report}");
            ExitCode::SUCCESS
        }
        Err(error) => {
            candle_fsdp::say(format_args!("error: {}", error.with_flags(&[])));
            ExitCode::FAILURE
        }
    }
}
