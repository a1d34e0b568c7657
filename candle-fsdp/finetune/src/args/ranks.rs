//! The flags that say how many ranks run, and on what.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use candle_fsdp::{Hardware, Job, Mesh, World};

use super::errors::with_flags;

/// `--nproc` and the flags that go with it, to flatten into a program's own.
#[derive(clap::Args, Debug)]
#[command(next_help_heading = "Ranks")]
pub struct RankArgs {
    /// Start this many ranks on this host, each with its share of the cores; a launcher that starts them must agree
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub nproc: usize,
    /// Shard over K ranks and replicate over N / K [default: shard over all]
    #[arg(long, value_name = "K")]
    pub shard_size: Option<usize>,
    /// What each rank computes on; with cuda, each has a GPU of its own
    #[arg(long, value_enum, default_value_t)]
    device: DeviceKind,
    /// How long a rank waits for the others before it ends the job [default: CANDLE_FSDP_TIMEOUT, or 1800]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, Default)]
enum DeviceKind {
    #[default]
    Cpu,
    Cuda,
}

impl RankArgs {
    pub(crate) fn hardware(&self) -> Hardware {
        match self.device {
            DeviceKind::Cpu => Hardware::Cpu,
            DeviceKind::Cuda => Hardware::Cuda,
        }
    }

    pub(crate) fn job(&self) -> Job {
        Job::new(self.nproc).hardware(self.hardware()).timeout(self.timeout)
    }

    /// The rest of `main`: starts the ranks, runs `body` on each, and prints the first error.
    pub fn run(&self, body: impl FnOnce(&World) -> Result<()>) -> ExitCode {
        self.job().run(|world| body(world).map_err(with_flags))
    }

    /// The mesh that `--shard-size` asks for.
    pub fn mesh(&self, world: &World) -> Result<Mesh> {
        Ok(Mesh::hybrid(world, self.shard_size.unwrap_or(world.size()))?)
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or("expected a positive number of seconds")
}
