//! Training on GPU ranks gives PyTorch's results, and the CPU's.

use std::process::Command;

use anyhow::Result;
use candle_core::{Device, Module, Tensor};
use candle_fsdp::{Export, Mesh, ShardConfig, ShardedVarBuilder};
use candle_fsdp_models::llama::Llama;

use crate::parity::{check_recipe_with, check_runs};
use crate::run::Run;
use crate::support::*;

fn finetune() -> Command {
    let mut command = program("finetune");
    command.args(["--device", "cuda"]);
    command
}

/// One and three ranks, with and without recompute and offload.
fn check_parity(case: &str, dtypes: &[&str]) {
    let mut runs = Vec::new();
    for (ranks, dtype) in
        [1, 3].into_iter().flat_map(|ranks| dtypes.iter().map(move |dtype| (ranks, dtype)))
    {
        for recompute in ["", " --activation-checkpointing"] {
            for offload in ["", " --cpu-offload"] {
                runs.push(format!("--nproc {ranks} --param-dtype {dtype}{recompute}{offload}"));
            }
        }
    }
    check_runs(case, &Vec::from_iter(runs.iter().map(String::as_str)), finetune);
}

#[test]
fn wan() {
    check_parity("wan", &["f32", "bf16"]);
}

/// Its heads are of a size that cuDNN takes.
#[test]
fn llama() {
    check_parity("llama-indexed", &["f32", "bf16"]);
}

#[test]
fn qwen3_moe() {
    check_parity("moe", &["f32"]);
    check_parity("moe-smooth", &["bf16"]);
}

#[test]
fn other_meshes_and_options() {
    let runs = [
        "--param-dtype f32 --nproc 4 --shard-size 2 --defer-all-reduce --micro-batch-size 2",
        "--param-dtype f32 --nproc 2 --steps 1 then --param-dtype f32 --nproc 3 --cpu-offload",
        "--param-dtype bf16 --nproc 2 --activation-checkpointing --keep-attention --deterministic",
        "--param-dtype f16 --nproc 2 --reduce-dtype f16 --loss-scale 1024",
    ];
    check_runs("llama-tied", &runs, finetune);
    check_runs("moe", &["--param-dtype f32 --nproc 4 --expert-parallel 2 --no-sync"], finetune);
    let lora = "--param-dtype f32 --nproc 2 --lora-rank 3 --lora-alpha 5 --seed 4";
    check_recipe_with("lora", "llama-indexed", &[lora], finetune);
}

#[test]
fn shared_samples_tiles_and_offloaded_activations() {
    let runs = [
        "--param-dtype f32 --nproc 2 --sequence-parallel 2 --micro-batch-size 2 --token-tiles 4",
        "--param-dtype f32 --nproc 5 --sequence-parallel 5 --offload-activations --keep-attention",
    ];
    ["wan", "llama-indexed", "moe"].into_iter().for_each(|case| check_runs(case, &runs, finetune));
}

#[test]
fn a_deterministic_run_resumes_to_the_last_bit() {
    let run =
        || Run::new("llama-indexed", "--device cuda --nproc 2 --deterministic --ema-decay 0.9");
    let (unbroken, broken) = (run(), run());
    unbroken.finish("--steps 4");
    broken.finish("--steps 2 --async-checkpoints");
    broken.finish("--steps 4 --resume");
    broken.assert_equals(&unbroken);
}

#[test]
fn gpu_ranks_load_through_rank_0_and_export() -> Result<()> {
    let (folder, saved) = (fixture("llama-indexed/model"), tempfile::tempdir()?);
    let ids = Tensor::new(&[[3u32, 1, 4, 1, 5]], &Device::Cpu)?;
    let run = |mesh: &Mesh| {
        let builder = ShardedVarBuilder::from_folder(&folder, mesh, ShardConfig::new())?;
        let config = builder.model_config()?;
        let model = builder.build(|vb| Llama::new(&config, vb))?;
        Export::new(saved.path(), mesh.all())?.save(&model)?;
        Ok(model.forward(&ids)?.detach().to_device(&Device::Cpu)?)
    };
    let want = on_mesh(1, 1, run)?.remove(0);
    on_gpus(6, 3, run)?.iter().for_each(|logits| assert_close(logits, &want, 1e-5, "the logits"));
    let saved = read_weights(saved.path());
    assert!(
        read_weights(&folder).iter().all(|(name, weight)| values(&saved[name]) == values(weight))
    );
    Ok(())
}

#[test]
fn a_gpu_draws_the_cpus_dropout_masks() -> Result<()> {
    let masked = |mesh: &Mesh| {
        candle_fsdp::RandomState::new(3).install();
        // More than one piece of the CPU's kernel, and not whole ChaCha blocks.
        Ok(values(&candle_fsdp::nn::ops::dropout(&mesh.all().upload(&noise(70_001, 0))?, 0.25)?))
    };
    assert!(on_gpus(1, 1, masked)? == on_mesh(1, 1, masked)?);
    Ok(())
}
