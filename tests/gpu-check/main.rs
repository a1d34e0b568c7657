//! Checks the GPU path on a real GPU, in a few minutes and with no files.

mod attention;
mod fused_attention;
mod layers;
mod ranks;
#[cfg(feature = "cuda")]
mod rates;
mod trainer;
mod video;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use candle_core::Device;
use candle_fsdp::{Hardware, World};
use candle_fsdp_tests::{conformance, options, training};
use clap::{Parser, ValueEnum};

use self::ranks::{Job, Outcome};

/// For all the checks together, and for any one. A first run compiles its kernels and plans.
const LIMIT: Duration = Duration::from_secs(560);
const LIMIT_OF_ONE: Duration = Duration::from_secs(240);

/// Checks each op against the CPU, training against the CPU, and NCCL with one rank and with more.
///
/// Each check has processes of its own, so it goes on past a failure. It fails if there is no GPU.
#[derive(Parser)]
#[command(name = "gpu-check", version)]
struct Args {
    /// Only these checks
    checks: Vec<Check>,
    /// Use small tensors and a longer time limit, as a sanitizer or the stand-ins need
    #[arg(long)]
    small: bool,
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
    Attention,
    LongAttention,
    Collectives,
    Training,
    Options,
    /// Saving, resuming, exporting and experts
    Trainer,
    /// Prints each kernel's share of the card's peak; it runs only if it is named
    Rates,
}

impl Check {
    const ALONE: [Self; 4] = [Self::Layers, Self::Attention, Self::LongAttention, Self::Rates];
    const BETWEEN_RANKS: [Self; 4] =
        [Self::Collectives, Self::Training, Self::Options, Self::Trainer];

    fn run(self, world: &World, small: bool) -> Result<()> {
        match self {
            Self::Start => Ok(world.barrier()?),
            Self::Layers => layers::check(&world.device(), small),
            Self::Attention => fused_attention::check(&world.device()),
            Self::LongAttention => attention::check(&world.device(), small),
            Self::Collectives => conformance::run(world),
            Self::Training => training::check(world),
            Self::Options => options::check(world),
            Self::Trainer => trainer::check(world),
            #[cfg(feature = "cuda")]
            Self::Rates => rates::report(world, small),
            #[cfg(not(feature = "cuda"))]
            Self::Rates => anyhow::bail!("this build has no CUDA back end"),
        }
    }
}

fn main() -> ExitCode {
    let args = Args::parse();
    match args.checks.first() {
        Some(check) if args.as_rank => {
            candle_fsdp::run(1, Hardware::Cuda, |world| check.run(world, args.small))
        }
        _ => check_all(&args),
    }
}

fn check_all(args: &Args) -> ExitCode {
    let (start, mut outcomes) = (Instant::now(), Vec::new());
    let run = |check: Check, job: &Job| {
        let left = LIMIT.saturating_sub(start.elapsed()).min(LIMIT_OF_ONE);
        job.run(check, args.small, if args.small { 3 * LIMIT } else { left })
    };
    let is_wanted = |check: &Check| match &args.checks[..] {
        [] => *check != Check::Rates,
        only => only.contains(check),
    };
    let mut run_wanted = |checks: &[Check], job: &Job| {
        for check in checks.iter().copied().filter(is_wanted) {
            outcomes.push(run(check, job).report(&format!("{check:?}, {job}")));
        }
    };
    if let failed @ Outcome { passed: false, .. } = run(Check::Start, &Job::Apart(1)) {
        failed.report("starting on one GPU");
        return ExitCode::FAILURE;
    }
    run_wanted(&[Check::ALONE, Check::BETWEEN_RANKS].concat(), &Job::Apart(1));

    if Check::BETWEEN_RANKS.iter().any(is_wanted) {
        let gpus = (0..4).take_while(|gpu| Device::new_cuda(*gpu).is_ok()).count();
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
        match jobs.last() {
            Some(largest) => run_wanted(&[Check::Options, Check::Trainer], largest),
            None => {
                println!("NCCL would not run two ranks on one GPU, so none were checked together");
                if !args.allow_one_rank {
                    println!("FAIL use a host with two GPUs, or accept this with --allow-one-rank");
                    outcomes.push(false);
                }
            }
        }
    }
    let passed = outcomes.iter().filter(|passed| **passed).count();
    println!("{passed} passed, {} failed", outcomes.len() - passed);
    if passed == outcomes.len() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
