//! LoRA in checkpoints and exports. `benches/check_adapters.py` loads the same files in PEFT and diffusers.

use std::path::Path;

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor};
use candle_fsdp::checkpoint::{Checkpoint, Checkpoints, Import};
use candle_fsdp::{Export, Lora, ModelFiles, ShardConfig, Sharded, Source, World};
use candle_fsdp_models::llama::Llama;
use candle_nn::{Optimizer, SGD};
use serde_json::json;

use crate::support::*;
use crate::toy::*;

fn adapted(alpha: f64) -> ShardConfig {
    ShardConfig::new().lora(Lora::new(3).alpha(alpha).target("*.q_proj").target("*.down_proj"))
}

fn logits(model: &Sharded<Llama>) -> candle_core::Result<Tensor> {
    model.forward(&Tensor::new(&[[3u32, 1, 4, 1, 5]], &Device::Cpu)?)
}

#[test]
fn adapters_are_saved_alone_or_merged_and_a_checkpoint_holds_no_base() -> Result<()> {
    let (base, folder) = (fixture("llama-indexed/model"), tempfile::tempdir()?);
    let at = |name: &str| folder.path().join(name);
    let (want, matrix) = on_mesh(2, 2, |mesh| {
        let (files, model) = llama(&base, mesh, adapted(6.))?;
        let mut checkpoints = Checkpoints::create(at("run"), mesh.all())?.origin(&model, &files)?;
        let mut optimizer = SGD::new(model.vars(), 0.5)?;
        for _ in 0..2 {
            optimizer.backward_step(&logits(&model)?.sqr()?.mean_all()?)?;
        }
        checkpoints.save(2, &[("model", &model)])?;
        Export::like(&files, at("adapter"))?.save_adapter(&model)?;
        Export::like(&files, at("behind"))?.asynchronous()?.save_adapter(&model)?;
        Export::like(&files, at("merged"))?.dtype(DType::F32).save(&model)?;
        Ok((
            logits(&model)?.detach(),
            model.full_tensor("model.layers.1.mlp.down_proj.lora_B.weight")?,
        ))
    })?
    .remove(0);

    let (adapter, config) =
        (read_weights(&at("adapter")), read_json(&at("adapter/adapter_config.json")));
    assert_eq!(
        names_in(&at("adapter")),
        ["README.md", "adapter_config.json", "adapter_model.safetensors", "generation_config.json"]
    );
    assert_eq!(
        values(&adapter["base_model.model.model.layers.1.mlp.down_proj.lora_B.weight"]),
        values(&matrix)
    );
    assert_eq!((adapter.len(), config["target_modules"].as_array().unwrap().len()), (8, 4));
    assert_eq!(
        [&config["r"], &config["lora_alpha"], &config["task_type"]],
        [&json!(3), &json!(6), &json!("CAUSAL_LM")]
    );
    assert_same_files(&at("behind"), &at("adapter"));
    assert!(
        read_weights(&at("run/step-00000002"))
            .keys()
            .all(|key| key.contains("lora_") || key.contains("files/"))
    );

    on_mesh(3, 3, |mesh| {
        let plain = |folder: &Path| {
            anyhow::Ok(logits(&llama(folder, mesh, ShardConfig::new())?.1)?.detach())
        };
        assert_close(&plain(&at("merged"))?, &want, 1e-5, "the merged model's logits");
        assert!(distance(&plain(&base)?, &want) > 0.1);
        for (alpha, warnings) in
            [(6., vec![]), (2., vec!["the LoRA alpha of `model` was 6 and is 2"])]
        {
            let (_, mut model) = llama(&base, mesh, adapted(alpha))?;
            assert_eq!(
                Checkpoint::load(at("run"), mesh.all(), &mut [("model", &mut model)])?.warnings,
                warnings
            );
            assert_eq!(distance(&logits(&model)?.detach(), &want) == 0., alpha == 6.);
        }
        let import = Import::new(&ModelFiles::open(Source::new(at("adapter")), mesh.all())?);
        let into = |config| anyhow::Ok(llama(&base, mesh, config)?.1);
        assert_fails(import.load_adapter(&into(adapted(2.))?), &["alpha 6", "are 3 and 2"]);
        let everywhere = ShardConfig::new().lora(Lora::new(3).alpha(6.));
        assert_fails(
            import.load_adapter(&into(everywhere)?),
            &["missing: [model.layers.0.mlp.gate_proj.lora_A"],
        );
        let model = into(adapted(6.))?;
        import.load_adapter(&model)?;
        assert_eq!(values(&logits(&model)?), values(&want));

        Ok(())
    })?;

    let (world, checkpoint) = (World::single()?, Checkpoint::open(at("run"))?);
    checkpoint.convert_adapter(&Export::new(at("converted"), &world)?)?;
    assert_same_files(&at("converted"), &at("adapter"));
    let files = ModelFiles::open(Source::new(&base), &world)?;
    checkpoint.base(&files).convert(&Export::new(at("whole"), &world)?.dtype(DType::F32))?;
    assert_same_files(&at("whole"), &at("merged"));
    Ok(())
}
