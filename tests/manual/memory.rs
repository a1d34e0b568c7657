//! The blocks about long samples and eight bits.

use anyhow::Result;
use candle_core::Tensor;
use candle_fsdp::data::{DataLoader, Dataset, Sampler};
use candle_fsdp::nn::{Linear, TokenSplit, in_tiles, ops};
use candle_fsdp::optim::ParamsAdamW8bit;
use candle_fsdp::train::Booster;
use candle_fsdp::{Mesh, ShardConfig, Sharded, World};
use candle_nn::ParamsAdamW;

struct Model;

impl Model {
    fn blocks(&self, x: &Tensor, cos: &Tensor, sin: &Tensor) -> candle_core::Result<Tensor> {
        Ok(x.clone())
    }
}

fn sequence_parallelism(
    world: World,
    (data, sampler): (impl Dataset, Sampler),
    model: Sharded<Model>,
    [x, cos, sin]: [Tensor; 3],
) -> Result<()> {
    block!("memory/in-your-own-model");
    Ok(())
}

fn tiles(layers: (Linear, Linear), x: Tensor) -> Result<()> {
    block!("memory/token-tiles");
    Ok(())
}

fn moments() {
    block!("memory/8-bit-adamw");
}
