//! Checks the GPU path on a real GPU, or on an emulated one, in a few minutes and with no files.

mod attention;

#[cfg_attr(not(feature = "cuda"), path = "no_compile.rs")]
mod compile;
mod layers;
mod ranks;

use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use candle_core::Device;
use candle_fsdp::{Hardware, World, on_emulated_gpus};
use candle_fsdp_tests::{conformance, options, training};
use clap::{Parser, ValueEnum};

use self::ranks::{Job, Outcome};

/// For all the checks together, and for any one.
const LIMIT: Duration = Duration::from_secs(280);
const LIMIT_OF_ONE: Duration = Duration::from_secs(80);

/// Checks each op against the CPU, training against the CPU, and NCCL with one rank and with two.
///
/// Each check has processes of its own, so it goes on past a failure. It fails if there is no GPU.
#[derive(Parser)]
#[command(name = "gpu-check", version)]
struct Args {
    /// Only these checks
    checks: Vec<Check>,
    /// Run the GPU's kernels and scheduler on the host, which checks all but CUDA, cuBLAS and NCCL
    #[arg(long)]
    emulated: bool,
    /// Pass even if NCCL will not run two ranks on this host
    #[arg(long)]
    allow_one_rank: bool,
    /// Be one rank of the first check
    #[arg(long, hide = true)]
    as_rank: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Check {
    /// Only starts and ends
    Start,
    Layers,
    LongAttention,
    Collectives,
    Training,
    Options,
}

impl Check {
    fn run(self, world: &World, emulated: bool) -> Result<()> {
        match self {
            Self::Start => Ok(world.barrier()?),
            Self::Layers => layers::check(&world.device(), emulated),
            Self::LongAttention => attention::check(&world.device(), emulated),
            Self::Collectives => conformance::run(world),
            Self::Training => training::check(world),
            Self::Options => options::check(world),
        }
    }
}

fn main() -> ExitCode {
    let Args { checks, emulated, allow_one_rank, as_rank } = Args::parse();
    match (as_rank, checks.first()) {
        (true, Some(check)) if emulated => candle_fsdp::run(1, Hardware::Cpu, |world| {
            on_emulated_gpus(world, |world| check.run(world, true))?
        }),
        (true, Some(check)) => candle_fsdp::run(1, Hardware::Cuda, |world| check.run(world, false)),
        _ => match emulated.then(tempfile::tempdir).transpose() {
            Ok(folder) => {
                check_all(&checks, folder.as_ref().map(|folder| folder.path()), allow_one_rank)
            }
            Err(cause) => {
                eprintln!("error: cannot make a temporary folder: {cause}");
                ExitCode::FAILURE
            }
        },
    }
}

fn check_all(only: &[Check], emulator_folder: Option<&Path>, allow_one_rank: bool) -> ExitCode {
    let emulated = emulator_folder.is_some();
    let (start, mut outcomes) = (Instant::now(), Vec::new());
    let run = |check: Check, job: &Job| {
        // An emulated run is only as fast as the host is idle.
        let limit = if emulated {
            5 * LIMIT
        } else {
            LIMIT.saturating_sub(start.elapsed()).min(LIMIT_OF_ONE)
        };
        job.run(check, emulator_folder, limit)
    };
    let mut run_wanted = |checks: &[Check], job: &Job| {
        for &check in checks.iter().filter(|check| only.is_empty() || only.contains(check)) {
            outcomes.push(run(check, job).report(&format!("{check:?}, {job}")));
        }
    };
    if !emulated
        && !Outcome::of(start, compile::kernels(), String::new()).report("compiling the kernels")
    {
        return ExitCode::FAILURE;
    }
    if let failed @ Outcome { passed: false, .. } = run(Check::Start, &Job::Apart(1)) {
        failed.report("starting on one GPU");
        return ExitCode::FAILURE;
    }
    run_wanted(
        &[Check::Layers, Check::LongAttention, Check::Collectives, Check::Training, Check::Options],
        &Job::Apart(1),
    );

    let gpus =
        if emulated { 4 } else { (0..4).take_while(|gpu| Device::new_cuda(*gpu).is_ok()).count() };
    let mut jobs: Vec<Job> =
        [2, 4].into_iter().filter(|ranks| *ranks <= gpus).map(Job::Apart).collect();
    if jobs.is_empty() {
        // Only NCCL's own refusal excuses a way of sharing. Any other failure shows in the checks.
        let is_allowed = |job: &Job| {
            let outcome = run(Check::Start, job);
            outcome.refusal_to_share().inspect(|line| println!("no   {job}: {line}")).is_none()
        };
        jobs.extend([Job::SharingAsHosts, Job::Sharing].into_iter().find(is_allowed));
    }
    jobs.iter().for_each(|job| run_wanted(&[Check::Collectives, Check::Training], job));
    jobs.last().into_iter().for_each(|largest| run_wanted(&[Check::Options], largest));

    let between_ranks = [Check::Collectives, Check::Training, Check::Options];
    let needs_ranks = only.is_empty() || between_ranks.iter().any(|check| only.contains(check));
    if jobs.is_empty() && needs_ranks {
        println!(
            "NCCL would not run two ranks on this one GPU, so nothing between ranks was checked"
        );
        if !allow_one_rank {
            println!("FAIL use a host with two GPUs, or accept this with --allow-one-rank");
            outcomes.push(false);
        }
    }
    let passed = outcomes.iter().filter(|passed| **passed).count();
    println!(
        "{}: {passed} passed, {} failed",
        if emulated { "emulated" } else { "gpu" },
        outcomes.len() - passed
    );
    if passed == outcomes.len() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
