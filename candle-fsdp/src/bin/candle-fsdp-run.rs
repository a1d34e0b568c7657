//! The launcher: runs any program as several ranks on this host.

use std::ffi::OsString;
use std::process::ExitCode;

use candle_fsdp::Launcher;
use clap::Parser;

/// Runs a program as several ranks on this host, with the variables that torchrun sets.
///
/// When a rank fails, the others are ended and the first failure is named.
#[derive(Parser)]
#[command(version)]
struct Args {
    /// How many ranks to start; each gets an equal share of the cores
    #[arg(long, short, visible_alias = "nproc-per-node")]
    nproc: usize,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn main() -> ExitCode {
    let Args { nproc, mut command } = Args::parse();
    match Launcher::new(nproc, command.remove(0)).args(command).run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
