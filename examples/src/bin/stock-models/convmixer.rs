//! A model with no fused norm cuts no gradient, so it trains as it is.

use anyhow::Result;
use candle_core::{DType, Module, Tensor};
use candle_fsdp::optim::AdamW;
use candle_fsdp::{AutoWrap, Mesh, ShardConfig, ShardedVarBuilder};
use candle_nn::{Optimizer, ParamsAdamW, loss};
use candle_transformers::models::convmixer;

/// The side of the model's patches, and of these pictures.
const SIDE: usize = 14;

pub fn train(mesh: &Mesh, steps: usize) -> Result<()> {
    let (all, device) = (mesh.all(), mesh.all().device());
    // The model has no `Unit`, so all of it is one unit: sharded at rest, and unsharded while it runs.
    let model = ShardedVarBuilder::from_seed(0, mesh, ShardConfig::new())
        .build_auto(AutoWrap::default(), |vb| convmixer::c1024_20(3, vb))?;
    let mut optimizer = AdamW::new(model.vars(), ParamsAdamW { lr: 2e-5, ..Default::default() })?;

    // A picture of each colour, in another brightness on each rank.
    let colours =
        (Tensor::eye(3, DType::F32, &device)? * (1. + all.rank() as f64 / all.size() as f64))?;
    let pictures = colours.reshape((3, 3, 1, 1))?.broadcast_as((3, 3, SIDE, SIDE))?.contiguous()?;
    let labels = Tensor::arange(0u32, 3, &device)?;
    for step in 0..=steps {
        let loss = loss::cross_entropy(&model.forward(&pictures)?, &labels)?;

        let mean = all.all_reduce(&loss)?.to_scalar::<f32>()? / all.size() as f32;
        if all.rank() == 0 {
            println!("after {step} steps: loss {mean:.5}");
        }
        if step < steps {
            optimizer.backward_step(&loss)?;
        }
    }
    Ok(())
}
