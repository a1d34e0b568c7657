//! A rank that behaves, or misbehaves, as its argument says. The process tests start it.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use candle_core::{Device, Tensor};
use candle_fsdp::{Hardware, World};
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
        ("killed", 1) => kill_process(getpid(), Signal::KILL)?,
        ("error", 1) => bail!("the disk is on fire"),
        ("panic", 1) => panic!("the disk is on fire"),
        ("stall", 1) => std::thread::sleep(Duration::from_secs(60)),
        ("slow-download", _) => world.share(|| {
            std::thread::sleep(Duration::from_secs(4));
            anyhow::Ok(())
        })?,
        ("linger", _) => {
            println!("{}", std::process::id());
            std::thread::sleep(Duration::from_secs(60));
        }
        _ => {}
    }
    Ok(world.barrier()?)
}
