//! A rank that behaves, or misbehaves, as its argument says. The process tests start it.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use candle_core::{Device, Module, Tensor};
use candle_fsdp::{
    FullyShard, Hardware, Job, Mesh, ShardConfig, ShardedVarBuilder, Sharder, StopSignal, Unit,
    World,
};
use candle_fsdp_tests::{conformance, options};
use rustix::process::{Signal, getpid, kill_process};

fn main() -> ExitCode {
    let scenario = std::env::args().nth(1).unwrap_or_default();
    let nproc = std::env::args().nth(2).map_or(1, |nproc| nproc.parse().unwrap());
    let number = |name| std::env::var(name).ok().map(|number| number.parse::<u64>().unwrap());
    Job::new(nproc)
        .hardware(number("JOB_ON_GPUS").map_or(Hardware::Cpu, |_| Hardware::Cuda))
        .max_restarts(number("JOB_MAX_RESTARTS").unwrap_or(0) as usize)
        .timeout(number("JOB_TIMEOUT").map(Duration::from_secs))
        .run(|world| play(&scenario, world))
}

fn play(scenario: &str, world: &World) -> Result<()> {
    world.barrier()?;
    match (scenario, world.rank()) {
        ("sum", rank) => {
            // 80 MB: more than the segment, and than a small /dev/shm.
            let sum =
                world.all_reduce(&Tensor::full(rank as f32 + 1., 20_000_000, &Device::Cpu)?)?;
            let (low, high) = (sum.min(0)?.to_scalar::<f32>()?, sum.max(0)?.to_scalar::<f32>()?);
            ensure!(low == high, "the sum runs from {low} to {high}");
            println!("rank {rank} of {} has {low}", world.size());
        }
        ("conform", rank) => {
            conformance::run(world)?;
            println!("rank {rank} conforms");
        }
        ("options", rank) => {
            options::check(world)?;
            println!("rank {rank} has every option");
        }
        ("host", rank) => {
            let host = std::fs::read_to_string("/proc/sys/kernel/hostname")?;
            println!("rank {rank} is on {}", host.trim());
        }
        ("disagree", 1) => drop(world.all_gather(&Tensor::new(1f32, &Device::Cpu)?)?),
        ("leave", 1) => return Ok(()),
        ("last-fails", rank) if rank + 1 == world.size() => bail!("the disk is on fire"),
        ("toil", _) => toil(world)?,
        ("killed", 1) => kill_process(getpid(), Signal::KILL)?,
        ("error", 1) => bail!("the disk is on fire"),
        ("panic", 1) => panic!("the disk is on fire"),
        ("stall", 1) => std::thread::sleep(Duration::from_secs(60)),
        ("full-disk", _) => candle_fsdp_tests::full_disk::play(world)?,
        ("rebuilding", _) => candle_fsdp_tests::rebuilding::play()?,
        ("stall-in-unit", _) => stall_in_a_unit(world)?,
        ("exit", 1) => std::process::exit(3),
        ("killed-alone", 1) => kill_process(getpid(), Signal::KILL)?,
        ("error-alone", 1) => bail!("the disk is on fire"),
        ("killed-alone" | "error-alone", _) => std::thread::sleep(Duration::from_secs(60)),
        ("fails-twice", 0) => match world.restarts() {
            0 => bail!("the disk is on fire"),
            1 => kill_process(getpid(), Signal::KILL)?,
            restarts => println!("resumed after {restarts} restarts"),
        },
        ("steps", _) => step_until_stopped(world, Duration::from_millis(10))?,
        ("slow-steps", _) => step_until_stopped(world, Duration::from_secs(60))?,
        ("slow-download", _) => download_slowly(world)?,
        ("slow-download-in-pairs", rank) => {
            let pair = world.subgroup(&[rank / 2 * 2, rank / 2 * 2 + 1])?;
            // More than GPU ranks send over their sockets, so the pair's first call connects NCCL.
            let shared = pair.share(|| {
                std::thread::sleep(Duration::from_secs(5));
                anyhow::Ok("x".repeat(3 << 20))
            })?;
            ensure!(shared.len() == 3 << 20, "{} bytes came", shared.len());
        }
        ("linger", _) => {
            println!("{}", std::process::id());
            std::thread::sleep(Duration::from_secs(60));
        }
        _ => {}
    }
    Ok(world.barrier()?)
}

/// Prints every rank's process id, and keeps them all in collectives for a minute.
fn toil(world: &World) -> Result<()> {
    let ids =
        world.all_gather(&Tensor::new(std::process::id(), &Device::Cpu)?)?.to_vec1::<u32>()?;
    if world.rank() == 0 {
        println!("{}", ids.iter().map(u32::to_string).collect::<Vec<_>>().join(" "));
    }
    let (start, term) = (Instant::now(), Tensor::full(1f32, 1 << 20, &Device::Cpu)?);
    while world.share(|| anyhow::Ok(start.elapsed().as_secs() < 60))? {
        world.all_reduce(&term)?;
    }
    Ok(())
}

/// Prints this rank's process id once all are listening.
fn step_until_stopped(world: &World, step: Duration) -> Result<()> {
    let (stop, start) = (StopSignal::listen()?, Instant::now());
    world.barrier()?;
    println!("{}", std::process::id());
    for number in (1..).take_while(|_| start.elapsed().as_secs() < 60) {
        // The ranks are out of step, so that they see a signal at different times.
        std::thread::sleep(step * world.rank() as u32);
        if stop.is_requested(world)? {
            // As a save would, this leaves time for a second signal to do harm.
            std::thread::sleep(Duration::from_millis(200));
            println!("stopped after step {number}");
            return Ok(());
        }
    }
    bail!("no signal came")
}

struct Pair([Unit<candle_nn::Linear>; 2]);

impl FullyShard for Pair {
    fn fully_shard(&self, sharder: &mut Sharder) -> candle_core::Result<()> {
        self.0.iter().try_for_each(|unit| sharder.shard(unit))
    }
}

fn stall_in_a_unit(world: &World) -> Result<()> {
    let model = ShardedVarBuilder::from_seed(0, &Mesh::sharded(world)?, ShardConfig::new()).build(
        |vb| {
            let layer = |name| Unit::new(vb.pp(name), |vb| candle_nn::linear(1, 1, vb));
            Ok(Pair([layer("first")?, layer("second")?]))
        },
    )?;
    model.run(|Pair([first, second])| {
        let hidden = first.forward(&Tensor::new(&[[1f32]], &Device::Cpu)?)?;
        std::thread::sleep(Duration::from_secs(60 * world.rank() as u64));
        second.forward(&hidden)
    })?;
    Ok(())
}

fn download_slowly(world: &World) -> Result<()> {
    const DOWNLOAD: Duration = Duration::from_secs(4);
    let before = processor_time()?;
    world.share(|| {
        std::thread::sleep(DOWNLOAD);
        anyhow::Ok(())
    })?;
    let spent = processor_time()? - before;
    ensure!(spent < DOWNLOAD / 10, "waiting took {spent:?} of processor time");
    Ok(())
}

/// Of all threads, in user and kernel mode.
fn processor_time() -> Result<Duration> {
    let stat = std::fs::read_to_string("/proc/self/stat")?;
    let (_, after_name) = stat.rsplit_once(") ").context("no name in /proc/self/stat")?;
    let ticks: u64 =
        after_name.split(' ').skip(11).take(2).map(str::parse::<u64>).sum::<Result<_, _>>()?;
    Ok(Duration::from_millis(1000 * ticks / rustix::param::clock_ticks_per_second()))
}
