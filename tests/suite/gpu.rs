//! The GPU path without a GPU: its kernels on the host, and a side stream that runs late.

use anyhow::Result;
use candle_core::{Device, Module, Tensor};
use candle_fsdp::{Export, Mesh, ShardConfig, ShardedVarBuilder, World, on_emulated_gpus};
use candle_fsdp_models::llama::Llama;

use crate::support::*;

fn on_gpus<T: Send>(
    ranks: usize,
    shard_size: usize,
    body: impl Fn(&Mesh) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    World::threads(ranks, |world| {
        on_emulated_gpus(world, |world| body(&Mesh::hybrid(world, shard_size)?))?
    })
}

#[test]
fn gpu_check_passes_on_emulated_gpus() {
    assert_says(
        &succeeds(program("gpu-check").arg("--emulated")),
        &["emulated: 10 passed, 0 failed"],
    );
}

#[test]
fn without_a_gpu_the_programs_fail_and_say_why() {
    let why = if cfg!(feature = "cuda") { "no GPU can be used" } else { "--features cuda" };
    assert_says(&fails(program("gpu-check").env("CUDA_VISIBLE_DEVICES", "")), &["FAIL", why]);
    let mut finetune = program("finetune");
    finetune
        .args(["--device", "cuda", "--data", "x.txt", "--model", "./x"])
        .env("CUDA_VISIBLE_DEVICES", "");
    assert_says(&fails(&mut finetune), &[why]);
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
        Ok(model.forward(&ids)?.detach())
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
    let masked = |_: &Mesh| {
        candle_fsdp::RandomState::new(3).install();
        // More than one piece of the CPU's kernel, and not whole ChaCha blocks.
        Ok(values(&candle_fsdp::nn::ops::dropout(&noise(70_001, 0), 0.25)?))
    };
    assert!(on_gpus(1, 1, masked)? == on_mesh(1, 1, masked)?);
    Ok(())
}

#[test]
fn gpu_ranks_that_disagree_or_leave_get_an_error_not_a_hang() {
    let other_unit = on_gpus(2, 2, |mesh| {
        let model = seeded(mesh, ShardConfig::new(), linears(2))?;
        Ok(model.run(|chain| chain.0[mesh.all().rank()].forward(&noise((1, 4), 0)))?)
    });
    assert_fails(
        other_unit,
        &["rank 0 is at the call of unit `0`", "rank 1 is at the call of unit `1`"],
    );

    let no_backward = on_gpus(2, 2, |mesh| {
        let model = seeded(mesh, ShardConfig::new(), linears(2))?;
        Ok((model.forward(&noise((1, 4), 0))?.sum_all()? * mesh.all().rank() as f64)?.backward()?)
    });
    assert_fails(
        no_backward,
        &["ranks disagree", "the end of its program", "all-gather of unit `1`"],
    );
}

#[test]
fn the_switch_to_candles_ops_trains_alike() {
    for (case, data) in [("wan", "clips"), ("llama-tied", "rows.safetensors")] {
        let norms = |kernels: &str| {
            let (metrics, case) = (tempfile::NamedTempFile::new().unwrap(), fixture(case));
            let mut finetune = program("finetune");
            finetune
                .args(["--nproc", "2", "--steps", "3", "--lr", "1e-3", "--weight-decay", "1"])
                .env("CANDLE_FSDP_KERNELS", kernels);
            succeeds(
                finetune
                    .arg("--model")
                    .arg(case.join("model"))
                    .arg("--data")
                    .arg(case.join(data))
                    .arg("--metrics")
                    .arg(metrics.path()),
            );
            Tensor::from_iter(
                read_lines(metrics.path()).iter().filter_map(|step| step["grad_norm"].as_f64()),
                &Device::Cpu,
            )
            .unwrap()
        };
        let (ours, candles) = (norms(""), norms("candle"));
        assert_ne!(values(&ours), values(&candles), "the switch did nothing");
        assert_close(&candles, &ours, 1e-4, "the gradient norms");
    }
}
