//! A rank that behaves, or misbehaves, as its argument says. The process tests start it.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use candle_core::{Device, Tensor};
use candle_fsdp::{Hardware, World};
use candle_fsdp_tests::conformance;
use rustix::process::{Signal, getpid, kill_process};

fn main() -> ExitCode {
    let scenario = std::env::args().nth(1).unwrap_or_default();
    let nproc = std::env::args().nth(2).map_or(1, |nproc| nproc.parse().unwrap());
    candle_fsdp::run(nproc, Hardware::Cpu, |world| play(&scenario, world))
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
        ("slow-download", _) => download_slowly(world)?,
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
