//! The blocks that extend the library from outside.

use candle_core::{Result, Tensor};
use candle_fsdp::Sharded;
use candle_fsdp::data::{DataLoader, Dataset, Draw};
use candle_fsdp::optim::Schedule;
use candle_fsdp::train::Booster;
use candle_fsdp_finetune::{DataSource, Task};
use candle_fsdp_models::llama::Llama;
use candle_nn::{ParamsAdamW, VarBuilder};

use self::muon::MuonConfig;

#[path = "../../examples/src/bin/muon/optimizer.rs"]
mod muon;

fn fused_op(x: Tensor, bias: Tensor) -> Result<()> {
    block!("layers/a-fused-op-of-your-own");
    Ok(())
}

fn attention(q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor) -> Result<()> {
    use candle_fsdp::nn::{Attention, Mask};
    block!("layers/attention");
    Ok(())
}

fn optimizer(
    model: Sharded<Llama>,
    loader: DataLoader<Samples>,
    loss_sum: fn(&Sharded<Llama>, Tensor) -> Result<Tensor>,
    adamw: ParamsAdamW,
    steps: u64,
) -> Result<()> {
    block!("training/your-own-optimizer");
    Ok(())
}

fn task() {
    block!("finetune/your-own-model");
}

struct Samples(Tensor);

impl Dataset for Samples {
    type MicroBatch = Tensor;

    fn samples(&self) -> usize {
        1
    }

    fn load(&self, _: &[Draw]) -> Result<Tensor> {
        Ok(self.0.clone())
    }
}

/// Stands for the task of `own-task`, whose file cannot be included because it has a global allocator.
#[derive(serde::Deserialize)]
struct Regression;

impl Task for Regression {
    type Model = Llama;
    type Data = Samples;

    fn build(&self, _: VarBuilder) -> Result<Llama> {
        unimplemented!()
    }

    fn open_data(&self, _: &DataSource) -> anyhow::Result<Samples> {
        unimplemented!()
    }

    fn loss_sum(_: &Sharded<Llama>, _: Tensor) -> Result<Tensor> {
        unimplemented!()
    }
}
