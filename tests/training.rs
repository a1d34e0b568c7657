//! A small Wan and a small Llama, trained on the GPUs' meshes and on one CPU rank, from one seed.

use anyhow::Result;
use candle_core::{DType, Device, Tensor, Var};
use candle_fsdp::optim::{LossScaler, OptimizerConfig, ParamsAdamW8bit};
use candle_fsdp::{
    Mesh, MixedPrecision, ShardConfig, Sharded, ShardedVarBuilder, Traffic, World,
    defer_all_reduce, no_grad, no_sync,
};
use candle_fsdp_kernels::gpu::attention_paths;
use candle_fsdp_models::llama::Llama;
use candle_fsdp_models::wan::Wan;
use candle_nn::ParamsAdamW;

use crate::compare::{Tally, error};
use crate::networks::{Model, Sizes};

/// The limits of the losses, the gradient norms and the update, in f32.
pub(crate) const EXACT: [f64; 3] = [2e-5, 2e-4, 2e-3];
const MAX_NORM: f64 = 0.5;

#[derive(Clone, Copy)]
pub(crate) struct Recipe<'a> {
    pub sizes: &'a Sizes,
    pub steps: usize,
    pub batch: usize,
}

/// What must not change the result.
#[derive(Clone, Copy, Default)]
pub(crate) struct Manner {
    pub sync: Sync,
    pub loss_scale: Option<f64>,
    /// This does change the result, a little.
    pub moments_in_8_bits: bool,
}

/// How far each micro-batch but the last is reduced.
#[derive(Clone, Copy, Default)]
pub(crate) enum Sync {
    #[default]
    Always,
    InShardGroup,
    Never,
}

pub(crate) struct Run {
    /// The loss and the gradient norm of each step, and how far the weights moved.
    results: [Tensor; 3],
    pub shards: Vec<Var>,
    /// In the steps.
    pub sent: Traffic,
    /// How many shards the CPU's kernels stepped.
    pub stepped_on_host: usize,
    /// Steps that were tried again at a lower loss scale.
    pub overflows: usize,
}

impl Run {
    pub fn compare(&self, want: &Self, case: &str, limits: [f64; 3], tally: &mut Tally) {
        for (at, what) in ["losses", "gradient norms", "update"].iter().enumerate() {
            tally.add(
                &format!("the {what} of {case}"),
                error(&self.results[at], &want.results[at]),
                limits[at],
            );
        }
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

impl Recipe<'_> {
    pub fn train<M: Model>(self, mesh: &Mesh, config: ShardConfig, manner: Manner) -> Result<Run> {
        let (ranks, model) = (
            mesh.all(),
            ShardedVarBuilder::from_seed(3, mesh, config).build(|vb| M::build(self.sizes, vb))?,
        );
        let shards = model.vars();
        let params = ParamsAdamW { lr: 2e-3, eps: 1e-3, ..Default::default() };
        let mut optimizer = match manner.moments_in_8_bits {
            true => ParamsAdamW8bit(params).build(shards.clone())?,
            false => params.build(shards.clone())?,
        };
        let mut scaler = manner.loss_scale.map(LossScaler::starting_at).transpose()?;
        let (before, mut losses, mut norms, mut overflows) =
            (weights(&model)?, Vec::new(), Vec::new(), 0);
        let sent_before = ranks.total_traffic()?;
        while norms.len() < self.steps {
            let scale = scaler.as_ref().map_or(1., LossScaler::factor);
            let loss = self.accumulate(&model, norms.len(), manner.sync, scale)?;
            let gradients = model.take_gradients()?;
            let norm = match &mut scaler {
                Some(scaler) => scaler.step(&mut optimizer, &gradients, mesh, MAX_NORM)?,
                None => optimizer.step_clipped(&gradients, mesh, MAX_NORM)?,
            };
            if norm.is_finite() {
                norms.push(norm);
                losses.push(loss);
            } else {
                overflows += 1;
            }
        }
        let sent = ranks.total_traffic()? - sent_before;
        let stepped_on_host = shards.iter().filter(|shard| shard.device().is_cpu()).count();
        // The first of these leaves a prefetch behind, which is dropped unused.
        let _evaluating = no_grad();
        model.run(|_| Ok(()))?;
        losses.push(model.run(|model| model.loss(self.sizes, 0, &ranks.device()))?.to_scalar()?);
        let results = [
            Tensor::new(losses, &Device::Cpu)?,
            Tensor::new(norms, &Device::Cpu)?,
            (weights(&model)? - before)?,
        ];
        Ok(Run { results, shards, sent, stepped_on_host, overflows })
    }

    /// Runs the micro-batches of a step, and returns the sum of all ranks' losses.
    fn accumulate<M: Model>(
        self,
        model: &Sharded<M>,
        step: usize,
        sync: Sync,
        scale: f64,
    ) -> Result<f32> {
        let ranks = model.mesh().data_group();
        let mut sum = Tensor::zeros((), DType::F32, &ranks.device())?;
        for first in (0..self.batch).step_by(ranks.size()) {
            let _scope = match sync {
                _ if first + ranks.size() >= self.batch => None,
                Sync::Always => None,
                Sync::InShardGroup => Some(defer_all_reduce(&[model])?),
                Sync::Never => Some(no_sync(&[model])),
            };
            let sample = first + ranks.rank();
            let loss = if sample < self.batch {
                model.run(|model| {
                    model.loss(self.sizes, (step * self.batch + sample) as u64, &ranks.device())
                })?
            } else {
                model.skip()?
            };
            sum = (sum + loss.detach())?;
            model.accumulate(&(loss * (scale * ranks.size() as f64 / self.batch as f64))?)?;
        }
        Ok(ranks.all_reduce(&sum)?.to_scalar()?)
    }
}

fn check_model<M: Model>(
    name: &str,
    sizes: &Sizes,
    world: &World,
    tally: &mut Tally,
) -> Result<()> {
    // The batch is odd, so that some rank has no sample for its last micro-batch.
    let train = |mesh: Mesh, config| {
        Recipe { sizes, steps: 3, batch: 3 }.train::<M>(&mesh, config, Manner::default())
    };
    let want = train(Mesh::sharded(&World::single()?)?, ShardConfig::new())?;
    let mixed =
        |dtype| ShardConfig::new().mixed_precision(MixedPrecision::new(dtype).reduce_dtype(dtype));
    let mut runs = vec![
        ("f32", world.size(), ShardConfig::new(), EXACT),
        (
            "bf16, checkpointed",
            world.size(),
            mixed(DType::BF16).activation_checkpointing(true),
            [5e-3, 3e-2, 0.1],
        ),
        (
            "f32, checkpointed but for attention",
            world.size(),
            ShardConfig::new().activation_checkpointing(true).keep_attention(true),
            EXACT,
        ),
        ("f16", world.size(), mixed(DType::F16), [1e-3, 5e-3, 2e-2]),
    ];
    runs.extend(
        (world.size() > 1)
            .then(|| ("f32, with two replicas", world.size() / 2, ShardConfig::new(), EXACT)),
    );
    for (settings, shard_size, config, limits) in runs {
        let (case, before) = (format!("{name} in {settings}"), attention_paths());
        train(Mesh::hybrid(world, shard_size)?, config)?.compare(&want, &case, limits, tally);
        tally.expect_attention(&case, before, sizes.has_heads_for_cudnn() && limits != EXACT);
    }
    Ok(())
}

pub fn check(world: &World) -> Result<()> {
    let mut tally = Tally::default();
    check_model::<Wan>("Wan", &Sizes::wan(128), world, &mut tally)?;
    check_model::<Llama>("Llama", &Sizes::llama(64), world, &mut tally)?;
    check_model::<Llama>("Llama with heads of 6", &Sizes::llama(6), world, &mut tally)?;
    tally.finish()
}
