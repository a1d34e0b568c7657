//! The blocks about the trainer and its parts.

use anyhow::Result;
use candle_core::Tensor;
use candle_core::backprop::GradStore;
use candle_fsdp::checkpoint::Checkpoints;
use candle_fsdp::data::{DataLoader, Dataset, LastBatch, Sampler};
use candle_fsdp::optim::{AdamW, LossScaler, ParamGroup, Schedule};
use candle_fsdp::train::{Booster, Trainer};
use candle_fsdp::{Mesh, Sharded, Timeline, World};
use candle_fsdp_models::llama::Llama;
use candle_nn::{Optimizer, ParamsAdamW};

struct Rows {
    ids: Tensor,
    labels: Tensor,
}

fn one_call<D: Dataset<MicroBatch = Rows>>(
    mesh: Mesh,
    model: Sharded<Llama>,
    data: D,
    mut validation: DataLoader<D>,
    seed: u64,
    steps: u64,
) -> Result<()> {
    block!("training/one-call");
    Ok(())
}

fn metrics<D: Dataset<MicroBatch = (Tensor, Tensor)>>(
    booster: Booster,
    model: Sharded<Llama>,
    loader: DataLoader<D>,
    mut validation: DataLoader<D>,
) -> Result<()> {
    use candle_fsdp::nn::{self, Module};
    use candle_fsdp::train::Loss;
    block!("training/metrics");
    Ok(())
}

fn data(
    mesh: Mesh,
    model: Sharded<Llama>,
    mut loader: DataLoader<impl Dataset<MicroBatch = Rows>>,
    loss_sum: fn(&Sharded<Llama>, Rows) -> Result<Tensor>,
    mut optimizer: AdamW,
) -> Result<()> {
    block!("training/data");
    Ok(())
}

fn schedules(mut optimizer: AdamW, mut schedule: Schedule, gradients: GradStore) -> Result<()> {
    block!("training/schedules");
    Ok(())
}

fn loss_scaling(
    mesh: Mesh,
    model: Sharded<Llama>,
    loss: Tensor,
    mut scaler: LossScaler,
    mut optimizer: AdamW,
) -> Result<()> {
    block!("training/f16");
    Ok(())
}

fn resuming(mut checkpoints: Checkpoints, mut trainer: Trainer<Llama, impl Dataset>) -> Result<()> {
    block!("training/resuming");
    Ok(())
}

fn timeline(world: World, mut trainer: Trainer<Llama, impl Dataset>) -> Result<()> {
    block!("progress/the-timeline");
    Ok(())
}
