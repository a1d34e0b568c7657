//! A small Wan and a small Llama, trained on the GPUs' meshes and on one CPU rank, from one seed.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_fsdp::optim::AdamW;
use candle_fsdp::{
    FullyShard, Mesh, MixedPrecision, ShardConfig, Sharded, ShardedVarBuilder, World, no_grad,
};
use candle_fsdp_models::llama::{Llama, LlamaConfig};
use candle_fsdp_models::wan::{Wan, WanConfig};
use candle_fsdp_tests::noise;
use candle_nn::{Optimizer, ParamsAdamW, VarBuilder};
use serde_json::json;

use crate::compare::{Tally, error, on_cpu};

const STEPS: usize = 3;
/// Odd, so that some rank has no sample for its last micro-batch.
const BATCH: usize = 3;

/// The loss and the gradient norm of each step, and how far the weights moved.
struct Run([Tensor; 3]);

/// Its loss on a sample.
trait Model: FullyShard + Sized {
    fn build(vb: VarBuilder) -> candle_core::Result<Self>;
    fn loss(&self, sample: u64, device: &Device) -> candle_core::Result<Tensor>;
}

impl Model for Wan {
    fn build(vb: VarBuilder) -> candle_core::Result<Self> {
        let config = json!({"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 12, "in_channels": 3,
            "out_channels": 3, "text_dim": 7, "freq_dim": 8, "ffn_dim": 19});
        Self::new(
            &serde_json::from_value::<WanConfig>(config).map_err(candle_core::Error::wrap)?,
            vb,
        )
    }

    fn loss(&self, sample: u64, device: &Device) -> candle_core::Result<Tensor> {
        let (latents, text) = (
            noise((1, 3, 2, 4, 2), sample).to_device(device)?,
            noise((1, 3, 7), sample).to_device(device)?,
        );
        let flow = self.forward(&latents, &Tensor::new(&[100. * sample as f32], device)?, &text)?;
        (flow.to_dtype(DType::F32)? - latents)?.sqr()?.mean_all()
    }
}

impl Model for Llama {
    fn build(vb: VarBuilder) -> candle_core::Result<Self> {
        let config = json!({"vocab_size": 23, "hidden_size": 18, "intermediate_size": 25, "num_hidden_layers": 2,
            "num_attention_heads": 3, "num_key_value_heads": 1, "tie_word_embeddings": true, "initializer_range": 0.2});
        Self::new(
            &serde_json::from_value::<LlamaConfig>(config).map_err(candle_core::Error::wrap)?,
            vb,
        )
    }

    fn loss(&self, sample: u64, _: &Device) -> candle_core::Result<Tensor> {
        let ids = (noise((1, 6), sample).abs()? * 22.)?.to_dtype(DType::U32)?;
        self.loss_sum(&ids, &ids)? / 5.
    }
}

fn weights<M>(model: &Sharded<M>) -> Result<Tensor> {
    let mut names: Vec<String> = model.var_map().data().lock().unwrap().keys().cloned().collect();
    names.sort();
    let wholes = names
        .iter()
        .map(|name| Ok(model.full_tensor(name)?.to_device(&Device::Cpu)?.flatten_all()?));
    Ok(Tensor::cat(&wholes.collect::<Result<Vec<_>>>()?, 0)?)
}

fn train<M: Model>(mesh: &Mesh, config: ShardConfig) -> Result<Run> {
    let (ranks, model) =
        (mesh.all(), ShardedVarBuilder::from_seed(3, mesh, config).build(M::build)?);
    let mut optimizer =
        AdamW::new(model.vars(), ParamsAdamW { lr: 2e-3, eps: 1e-3, ..Default::default() })?;
    let (before, mut losses, mut norms) = (weights(&model)?, Vec::new(), Vec::new());
    for step in 0..STEPS {
        let mut sum = Tensor::zeros((), DType::F32, &ranks.device())?;
        for sample in (0..BATCH).step_by(ranks.size()).map(|first| first + ranks.rank()) {
            let loss = if sample < BATCH {
                model.run(|model| model.loss((step * BATCH + sample) as u64, &ranks.device()))?
            } else {
                model.skip()?
            };
            sum = (sum + loss.detach())?;
            model.accumulate(&(loss * (ranks.size() as f64 / BATCH as f64))?)?;
        }
        norms.push(optimizer.step_clipped(&model.take_gradients()?, mesh, 0.5)?);
        losses.push(ranks.all_reduce(&sum)?.to_scalar::<f32>()?);
    }
    // The first of these leaves a prefetch behind, which is dropped unused.
    let _evaluating = no_grad();
    model.run(|_| Ok(()))?;
    losses.push(model.run(|model| model.loss(0, &ranks.device()))?.to_scalar()?);
    Ok(Run([
        Tensor::new(losses, &Device::Cpu)?,
        Tensor::new(norms, &Device::Cpu)?,
        (weights(&model)? - before)?,
    ]))
}

fn check_model<M: Model>(name: &str, world: &World, tally: &mut Tally) -> Result<()> {
    let Run(want) = on_cpu(|| train::<M>(&Mesh::sharded(&World::single()?)?, ShardConfig::new()))?;
    let mixed =
        |dtype| ShardConfig::new().mixed_precision(MixedPrecision::new(dtype).reduce_dtype(dtype));
    let mut runs = vec![
        ("f32", world.size(), ShardConfig::new(), [2e-5, 2e-4, 2e-3]),
        (
            "bf16, checkpointed",
            world.size(),
            mixed(DType::BF16).activation_checkpointing(true),
            [5e-3, 3e-2, 0.1],
        ),
        ("f16", world.size(), mixed(DType::F16), [1e-3, 5e-3, 2e-2]),
    ];
    runs.extend(
        (world.size() > 1)
            .then(|| ("f32, with two replicas", world.size() / 2, ShardConfig::new(), runs[0].3)),
    );
    for (settings, shard_size, config, limits) in runs {
        let Run(got) = train::<M>(&Mesh::hybrid(world, shard_size)?, config)?;
        for (at, what) in ["losses", "gradient norms", "update"].iter().enumerate() {
            tally.add(
                &format!("the {what} of {name} in {settings}"),
                error(&got[at], &want[at]),
                limits[at],
            );
        }
    }
    Ok(())
}

pub fn check(world: &World) -> Result<()> {
    let mut tally = Tally::default();
    check_model::<Wan>("Wan", world, &mut tally)?;
    check_model::<Llama>("Llama", world, &mut tally)?;
    tally.finish()
}
