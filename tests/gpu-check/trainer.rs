//! A whole job under the `Trainer`: training, saving, resuming and exporting, with and without experts.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use candle_fsdp::checkpoint::Checkpoints;
use candle_fsdp::data::{DataLoader, Dataset, Draw, LastBatch, Sampler};
use candle_fsdp::train::{Booster, Trainer};
use candle_fsdp::{
    Export, Mesh, MixedPrecision, ParallelPlan, ShardConfig, Sharded, ShardedVarBuilder, World,
};
use candle_fsdp_models::decoder::Decoder;
use candle_fsdp_models::wan::Wan;
use candle_fsdp_tests::compare::{Tally, error};
use candle_fsdp_tests::networks::{Model, Sizes};
use candle_nn::ParamsAdamW;

const SAMPLES: usize = 7;

struct Seeds;

impl Dataset for Seeds {
    type MicroBatch = u64;

    fn samples(&self) -> usize {
        SAMPLES
    }

    fn load(&self, draws: &[Draw]) -> candle_core::Result<u64> {
        Ok(draws[0].sample as u64)
    }
}

fn start<M: Model>(sizes: &Sizes, mesh: &Mesh, config: &ShardConfig) -> Result<Trainer<M, Seeds>> {
    let model =
        ShardedVarBuilder::from_seed(3, mesh, config.clone()).build(|vb| M::build(sizes, vb))?;
    let loader = DataLoader::new(Seeds, Sampler::new(SAMPLES, 3, LastBatch::Uneven)?, mesh.all())?;
    let (sizes, device) = (sizes.clone(), mesh.all().device());
    let loss = move |model: &Sharded<M>, seed| model.run(|model| model.loss(&sizes, seed, &device));
    let booster = Booster::new(ParamsAdamW { lr: 2e-3, eps: 1e-3, ..Default::default() });
    Ok(booster.ema(0.5).boost(model, loader, loss)?)
}

/// Each step's loss and gradient norm.
fn two_steps<M>(trainer: &mut Trainer<M, Seeds>) -> Result<Tensor> {
    let steps = [trainer.step()?, trainer.step()?];
    Ok(Tensor::new(&steps.map(|step| [step.loss, step.grad_norm]), &Device::Cpu)?)
}

/// All the weights in a row, as an export has them.
fn exported<M>(model: &Sharded<M>, folder: &Path) -> Result<Tensor> {
    let export = Export::new(folder, model.mesh().all())?.dtype(DType::F32);
    export.save(model)?;
    let weights = candle_core::safetensors::load(folder.join("model.safetensors"), &Device::Cpu)?;
    let rows = BTreeMap::from_iter(weights).into_values().map(|weight| weight.flatten_all());
    Ok(Tensor::cat(&rows.collect::<Result<Vec<_>, _>>()?, 0)?)
}

/// `limits` are those of the losses and norms, and of the update.
fn check_job<M: Model>(
    (name, sizes): (&str, Sizes),
    (mesh, config): (Mesh, ShardConfig),
    limits: [f64; 2],
    tally: &mut Tally,
) -> Result<()> {
    let own = tempfile::tempdir()?;
    let shared = mesh.all().share(|| anyhow::Ok(own.path().to_owned()))?;
    let mut on_cpu = start::<M>(&sizes, &Mesh::sharded(&World::single()?)?, &ShardConfig::new())?;
    let initial = exported(on_cpu.model(), &own.path().join("initial"))?;
    let want = Tensor::cat(&[two_steps(&mut on_cpu)?, two_steps(&mut on_cpu)?], 0)?;
    let want_update = (exported(on_cpu.model(), &own.path().join("cpu"))? - &initial)?;

    let mut unbroken = start::<M>(&sizes, &mesh, &config)?;
    let mut checkpoints = Checkpoints::create(shared.join("saved"), mesh.all())?.asynchronous(true);
    let first = two_steps(&mut unbroken)?;
    checkpoints.save(unbroken.steps(), &[("trainer", &unbroken)])?;
    let second = two_steps(&mut unbroken)?;
    let weights = exported(unbroken.model(), &shared.join("unbroken"))?;
    let (steps, update) = (Tensor::cat(&[&first, &second], 0)?, (&weights - initial)?);
    tally.add(&format!("the steps of {name}"), error(&steps, &want), limits[0]);
    tally.add(&format!("the export of {name}"), error(&update, &want_update), limits[1]);

    let mut resumed = start::<M>(&sizes, &mesh, &config)?;
    checkpoints.resume(&mut [("trainer", &mut resumed)])?.context("no checkpoint was saved")?;
    tally.add(
        &format!("the resumed steps of {name}"),
        error(&two_steps(&mut resumed)?, &second),
        0.,
    );
    let again = exported(resumed.model(), &shared.join("resumed"))?;
    tally.add(&format!("the resumed weights of {name}"), error(&again, &weights), 0.);
    // Rank 0's folder must outlast the others' reads.
    Ok(mesh.all().barrier()?)
}

pub fn check(world: &World) -> Result<()> {
    candle_fsdp::use_deterministic_algorithms(true);
    let mut tally = Tally::default();
    let in_bf16 = || {
        let config = ShardConfig::new().mixed_precision(MixedPrecision::bf16());
        anyhow::Ok((Mesh::sharded(world)?, config.activation_checkpointing(true)))
    };
    check_job::<Wan>(("Wan", Sizes::wan(128)), in_bf16()?, [3e-2, 0.1], &mut tally)?;
    check_job::<Decoder>(("Llama", Sizes::llama(64)), in_bf16()?, [3e-2, 0.1], &mut tally)?;
    // In f32, since rounding would send tokens to other experts.
    let split =
        ShardConfig::new().parallel_plan(ParallelPlan::new().shard("*.experts.*.weight", 0));
    let experts = (Mesh::sharded(world)?.with_experts(world.size().min(2))?, split);
    check_job::<Decoder>(("Qwen3-MoE", Sizes::qwen3_moe()), experts, [2e-4, 2e-3], &mut tally)?;
    tally.finish()
}
