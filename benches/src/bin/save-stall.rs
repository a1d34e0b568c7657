//! Our side of `benches/save_stall.py`: `save-stall MODEL FOLDER SAVES`.
//!
//! After each training step it saves the weights and AdamW's moments asynchronously, and prints the
//! slower rank's seconds until the call returned and until the checkpoint was published.

use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, bail};
use candle_core::{Device, Module, Tensor};
use candle_fsdp::checkpoint::Checkpoints;
use candle_fsdp::optim::AdamW;
use candle_fsdp::{
    Hardware, Mesh, ModelFiles, ReusingAllocator, ShardConfig, ShardedVarBuilder, Source, World,
};
use candle_fsdp_models::llama::Llama;
use candle_nn::{Optimizer, ParamsAdamW};

#[global_allocator]
static ALLOCATOR: ReusingAllocator = ReusingAllocator::new();

fn main() -> ExitCode {
    candle_fsdp::run(2, Hardware::Cpu, measure)
}

fn measure(world: &World) -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [source, folder, saves] = &args[..] else { bail!("usage: save-stall MODEL FOLDER SAVES") };
    let files = ModelFiles::open(Source::new(source), world)?;
    let config = files.config()?;
    let model = ShardedVarBuilder::from_files(&files, &Mesh::sharded(world)?, ShardConfig::new())
        .build(|vb| Llama::new(&config, vb))?;
    let mut optimizer = AdamW::new(model.vars(), ParamsAdamW::default())?;
    let mut checkpoints =
        Checkpoints::create(folder, world)?.asynchronous(true).origin(&model, &files)?;
    let ids = Tensor::arange(0u32, 8, &Device::Cpu)?.unsqueeze(0)?;

    for step in 1..=saves.parse()? {
        optimizer.backward_step(&model.forward(&ids)?.sqr()?.mean_all()?)?;
        world.barrier()?;
        let start = Instant::now();
        checkpoints.save(step, &[("model", &model), ("optimizer", &optimizer)])?;
        let stall = start.elapsed().as_secs_f64();
        checkpoints.wait()?;
        let own = Tensor::new(&[[stall, start.elapsed().as_secs_f64()]], &Device::Cpu)?;
        let slowest = world.all_gather(&own)?.max(0)?.to_vec1::<f64>()?;
        if world.rank() == 0 {
            println!("{slowest:?}");
        }
    }
    Ok(())
}
