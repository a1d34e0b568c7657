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
    /// How many ranks to start on this host; each gets an equal share of the cores
    #[arg(long, short, visible_alias = "nproc-per-node")]
    nproc: usize,
    /// How many hosts the job has; each runs this command with its own --node-rank
    #[arg(long, default_value_t = 1)]
    nnodes: usize,
    /// Which of them this is, from 0
    #[arg(long, default_value_t = 0)]
    node_rank: usize,
    /// The name or address of host 0, if there are several
    #[arg(long, value_name = "HOST")]
    master_addr: Option<String>,
    /// The port of host 0 that ranks meet on [default: 29500, or a free one if there is one host]
    #[arg(long, value_name = "PORT")]
    master_port: Option<u16>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn main() -> ExitCode {
    let Args { nproc, nnodes, node_rank, master_addr, master_port, mut command } = Args::parse();
    let launcher = Launcher::new(nproc, command.remove(0)).args(command).node(node_rank, nnodes);
    let launcher = master_addr.into_iter().fold(launcher, Launcher::master_addr);
    match master_port.into_iter().fold(launcher, Launcher::master_port).run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
