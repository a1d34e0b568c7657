//! The launcher: runs any program as several ranks on this host.

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use candle_fsdp::Launcher;
use clap::Parser;

/// Runs a program as several ranks on this host, with the variables that torchrun sets.
///
/// When a rank fails, the others are ended and the first failure is named. SIGTERM, SIGHUP, SIGUSR1,
/// SIGUSR2 and Ctrl-C are passed on to the ranks, and a second Ctrl-C ends them at once.
#[derive(Parser)]
#[command(version)]
struct Args {
    /// How many ranks to start on this host; each gets an equal share of the cores
    #[arg(long, short, visible_alias = "nproc-per-node", env = "PET_NPROC_PER_NODE")]
    nproc: usize,
    /// How many hosts the job has; each runs this command with its own --node-rank
    #[arg(long, default_value_t = 1, env = "PET_NNODES")]
    nnodes: usize,
    /// Which of them this is, from 0
    #[arg(long, default_value_t = 0, env = "PET_NODE_RANK")]
    node_rank: usize,
    /// The name or address of host 0, if there are several
    #[arg(long, value_name = "HOST", env = "PET_MASTER_ADDR")]
    master_addr: Option<String>,
    /// The port of host 0 that ranks meet on [default: 29500, or a free one if there is one host]
    #[arg(long, value_name = "PORT", env = "PET_MASTER_PORT")]
    master_port: Option<u16>,
    /// How many times to start all ranks again after a failure
    #[arg(long, value_name = "N", default_value_t = 0)]
    max_restarts: usize,
    /// How long a rank waits for another that is alive [default: CANDLE_FSDP_TIMEOUT, or 1800]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn seconds(text: &str) -> Result<Duration, Box<dyn std::error::Error + Send + Sync>> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

fn main() -> ExitCode {
    let mut args = Args::parse();
    let launcher = Launcher {
        nproc: args.nproc,
        program: args.command.remove(0),
        args: args.command,
        node_rank: args.node_rank,
        nnodes: args.nnodes,
        master_addr: args.master_addr,
        master_port: args.master_port,
        timeout: args.timeout,
        max_restarts: args.max_restarts,
    };
    launcher.run_as_main()
}
