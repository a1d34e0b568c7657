//! The blocks about ranks and what they send.

use anyhow::Result;
use candle_core::Tensor;
use candle_fsdp::{Collective, Hardware, Mesh, StopSignal, World};

fn gpu() -> Result<()> {
    block!("gpu/in-your-own-program");
    Ok(())
}

fn meshes(world: World) -> Result<()> {
    block!("ranks/meshes");
    Ok(())
}

fn stopping(world: World, batches: Vec<Tensor>, train: fn(Tensor) -> Result<()>) -> Result<()> {
    block!("ranks/stopping");
    Ok(())
}

fn traffic(mesh: Mesh, train_step: fn() -> Result<()>) -> Result<()> {
    block!("communication/counting-traffic");
    Ok(())
}
