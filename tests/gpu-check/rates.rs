//! Each kernel's share of the card's peak, in a training step at a real size.

use anyhow::{Result, ensure};
use candle_fsdp::optim::AdamW;
use candle_fsdp::{Mesh, MixedPrecision, ShardConfig, ShardedVarBuilder, World};
use candle_fsdp_kernels::gpu::cuda::{Rate, Work, profile};
use candle_fsdp_models::decoder::Decoder;
use candle_fsdp_models::wan::Wan;
use candle_fsdp_tests::networks::{Model, Sizes};
use candle_nn::{Optimizer, ParamsAdamW};

/// Kernels that take less of the time than this are left out.
const LEAST_SHARE: f64 = 0.002;
const STEPS: u64 = 3;

pub fn report(world: &World, small: bool) -> Result<()> {
    let (wan, llama) = match small {
        true => (Sizes::wan(128), Sizes::llama(64)),
        false => (Sizes::full_wan_block(), Sizes::full_llama_layer()),
    };
    print("A Wan block", &measure::<Wan>(world, &wan)?)?;
    print("A Llama layer and its head", &measure::<Decoder>(world, &llama)?)
}

fn measure<M: Model>(world: &World, sizes: &Sizes) -> Result<Vec<Rate>> {
    let config = ShardConfig::new().mixed_precision(MixedPrecision::bf16());
    let model = ShardedVarBuilder::from_seed(0, &Mesh::sharded(world)?, config)
        .build(|vb| M::build(sizes, vb))?;
    let mut optimizer = AdamW::new(model.vars(), ParamsAdamW::default())?;
    let mut step = |sample| -> candle_core::Result<()> {
        let gradients =
            model.run(|model| model.loss(sizes, sample, &world.device()))?.backward()?;
        optimizer.step_clipped(&gradients, model.mesh(), 1.)?;
        Ok(())
    };
    // The first step compiles kernels and makes plans.
    step(0)?;
    Ok(profile(|| (1..=STEPS).try_for_each(&mut step))?)
}

fn print(what: &str, rates: &[Rate]) -> Result<()> {
    let total: f64 = rates.iter().map(|rate| rate.seconds).sum();
    ensure!(total > 0., "nothing was timed");
    println!("{what}: {:.2} ms of kernels a step", 1e3 * total / STEPS as f64);
    println!("{:>8} {:>5} {:>15} {:>7}  kernel", "ms", "runs", "rate", "of peak");
    for rate in rates.iter().filter(|rate| rate.seconds >= LEAST_SHARE * total) {
        let speed = rate.work.amount() / rate.seconds;
        let shown = match rate.work {
            Work::Bytes(_) => format!("{:.0} GB/s", speed / 1e9),
            Work::Operations(_) => format!("{:.0} TFLOP/s", speed / 1e12),
        };
        let share = rate.peak.map_or("?".into(), |peak| format!("{:.0}%", 100. * speed / peak));
        let (ms, runs) = (1e3 * rate.seconds / STEPS as f64, rate.runs / STEPS as usize);
        println!("{ms:8.3} {runs:5} {shown:>15} {share:>7}  {}", rate.name);
    }
    Ok(())
}
