//! Trained rows of tokens and whole modules beside LoRA's matrices, against what PEFT saves and computes.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor};
use candle_fsdp::checkpoint::{Adapters, Checkpoint, Checkpoints};
use candle_fsdp::{
    BaseDtype, Export, Lora, Mesh, MixedPrecision, ModelFiles, Placement, ShardConfig, Sharded,
    Source, World, nn,
};
use candle_fsdp_models::llama::Llama;
use candle_nn::{Optimizer, SGD};
use serde_json::json;

use crate::support::*;
use crate::toy::*;

const CASES: [(&str, &str); 3] =
    [("tied-rows", "llama-tied"), ("untied-rows", "llama-indexed"), ("tied-whole", "llama-tied")];
const ROWS: &str = "token_adapter.trainable_tokens_delta";

fn load(path: &Path) -> Result<HashMap<String, Tensor>> {
    Ok(candle_core::safetensors::load(path, &Device::Cpu)?)
}

fn with_adapter(
    base: &Path,
    adapter: &Path,
    mesh: &Mesh,
    config: ShardConfig,
) -> Result<(ModelFiles, Sharded<Llama>)> {
    let adapters =
        Adapters::open(Source::new(adapter), &ModelFiles::open(Source::new(base), mesh.all())?)?;
    let (files, model) = llama(base, mesh, config.lora(adapters.lora()))?;
    adapters.load(&model)?;
    Ok((files, model))
}

fn fused_loss(model: &Sharded<Llama>, ids: &Tensor) -> Result<Tensor> {
    Ok(model.run(|llama| llama.loss_sum(ids, ids))?)
}

fn loss_of_logits(model: &Sharded<Llama>, ids: &Tensor) -> Result<Tensor> {
    let counted = ids.dim(1)? - 1;
    let logits = model.forward(ids)?.narrow(1, 0, counted)?;
    Ok((nn::loss::cross_entropy(&logits, &ids.narrow(1, 1, counted)?)? * counted as f64)?)
}

fn has_pefts_gradients(mesh: &Mesh, config: &ShardConfig, limit: f64) -> Result<()> {
    for (case, base) in CASES {
        let (adapter, base) = (fixture("adapters").join(case), fixture(base).join("model"));
        let mut run = BTreeMap::from_iter(load(&adapter.join("run.safetensors"))?);
        let (ids, want) = (run.remove("ids").unwrap(), run.remove("loss").unwrap());
        let (_, model) = with_adapter(&base, &adapter, mesh, config.clone())?;
        assert_eq!(model.vars().len(), run.len(), "{case}");
        for loss in [fused_loss, loss_of_logits] {
            let loss = loss(&model, &ids)?;
            assert_close(&loss, &want, limit, case);
            let gradients = loss.backward()?;
            for (name, want) in &run {
                assert_close(&model.full_gradient(&gradients, name)?.unwrap(), want, limit, name);
            }
        }
    }
    Ok(())
}

#[test]
fn rows_and_whole_modules_have_pefts_loss_and_gradients() -> Result<()> {
    let bf16 = ShardConfig::new().mixed_precision(MixedPrecision::bf16());
    for (ranks, config, limit) in [
        (1, ShardConfig::new(), 1e-5),
        (3, ShardConfig::new().activation_checkpointing(true), 1e-5),
        (2, bf16.base_dtype(BaseDtype::Bf16), 5e-2),
    ] {
        on_mesh(ranks, ranks, |mesh| has_pefts_gradients(mesh, &config, limit))?;
    }
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
fn rows_and_whole_modules_have_pefts_loss_and_gradients_on_gpus() -> Result<()> {
    let bf16 = ShardConfig::new().mixed_precision(MixedPrecision::bf16());
    for (config, limit) in [(ShardConfig::new(), 1e-5), (bf16, 5e-2)] {
        on_gpus(2, 2, |mesh| has_pefts_gradients(mesh, &config, limit))?;
    }
    Ok(())
}

#[test]
fn rows_and_whole_modules_are_saved_as_peft_saves_them_and_merged() -> Result<()> {
    for (case, base) in CASES {
        let (adapter, base) = (fixture("adapters").join(case), fixture(base).join("model"));
        let (run, folder) = (load(&adapter.join("run.safetensors"))?, tempfile::tempdir()?);
        let at = |name: &str| folder.path().join(name);
        on_mesh(2, 2, |mesh| {
            let (files, model) = with_adapter(&base, &adapter, mesh, ShardConfig::new())?;
            let mut checkpoints =
                Checkpoints::create(at("run"), mesh.all())?.origin(&model, &files)?;
            checkpoints.save(1, &[("model", &model)])?;
            Export::like(&files, at("adapter"))?.save_adapter(&model)?;
            Export::like(&files, at("merged"))?.dtype(DType::F32).save(&model)?;
            let merged = llama(&at("merged"), mesh, ShardConfig::new())?.1;
            let again = with_adapter(&base, &at("adapter"), mesh, ShardConfig::new())?.1;
            for model in [merged, again] {
                assert_close(&fused_loss(&model, &run["ids"])?, &run["loss"], 1e-5, case);
            }
            Ok(())
        })?;
        let [ours, theirs] = [at("adapter"), adapter].map(|folder| {
            let tensors = load(&folder.join("adapter_model.safetensors")).unwrap();
            BTreeMap::from_iter(tensors.into_iter().map(|(name, tensor)| (name, values(&tensor))))
        });
        assert_eq!(ours, theirs);
        let config = read_json(&at("adapter/adapter_config.json"));
        let keys = ["trainable_token_indices", "modules_to_save", "ensure_weight_tying"];
        let want = match case {
            "tied-rows" => json!([{"model.embed_tokens": [36, 7, 8, 5, 0]}, ["model.norm"], null]),
            "untied-rows" => {
                json!([{"lm_head": [9, 1, 2], "model.embed_tokens": [7, 8, 3]}, null, null])
            }
            _ => json!([null, ["lm_head", "model.embed_tokens"], true]),
        };
        assert_eq!(json!(keys.map(|key| &config[key])), want);

        let (world, checkpoint) = (World::single()?, Checkpoint::open(at("run"))?);
        checkpoint.convert_adapter(&Export::new(at("converted"), &world)?)?;
        assert_same_files(&at("converted"), &at("adapter"));
        let checkpoint = checkpoint.base(&ModelFiles::open(Source::new(&base), &world)?);
        checkpoint.convert(&Export::new(at("whole"), &world)?.dtype(DType::F32))?;
        assert_same_files(&at("whole"), &at("merged"));
    }
    Ok(())
}

#[test]
fn adapters_that_peft_saved_with_an_embedding_or_a_head_have_its_loss_also_merged() -> Result<()> {
    for case in ["grown", "grown-whole", "grown-rows", "grown-tied", "grown-head"] {
        let folder =
            Folder::with(if case == "grown-tied" { "llama-tied" } else { "llama-indexed" });
        copy_folder(&fixture("adapters").join(case), &folder.path("adapter"));
        let run = load(&folder.path("adapter/run.safetensors"))?;
        succeeds(&mut folder.run(
            "finetune",
            "--model model --lora-init adapter --lora-merge --save-dtype f32 --nproc 2 --output merged",
        ));
        on_mesh(1, 1, |mesh| {
            let merged = llama(&folder.path("merged"), mesh, ShardConfig::new())?.1;
            assert_close(&fused_loss(&merged, &run["ids"])?, &run["loss"], 1e-5, case);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn new_rows_start_as_the_bases_and_cost_only_their_own_memory() -> Result<()> {
    let ids = Tensor::new(&[[3u32, 30, 4, 1, 17]], &Device::Cpu)?;
    let by_columns = |_: &str, shape: &candle_core::Shape| Placement::Dimension(shape.rank() - 1);
    for (base, layers) in [
        ("llama-tied", &["model.embed_tokens"][..]),
        ("llama-indexed", &["model.embed_tokens", "lm_head"]),
    ] {
        for (ranks, shards, config) in [
            (1, 1, ShardConfig::new()),
            (6, 3, ShardConfig::new()),
            (2, 2, ShardConfig::new().placement(by_columns)),
        ] {
            on_mesh(ranks, shards, |mesh| {
                let [plain, model] = [Lora::new(1), Lora::new(1).train_tokens([30, 12, 4, 12])]
                    .map(|lora| {
                        llama(&fixture(base).join("model"), mesh, config.clone().lora(lora))
                            .unwrap()
                            .1
                    });
                let mut elements = 0;
                for layer in layers {
                    let rows = model.full_tensor(&format!("{layer}.{ROWS}"))?;
                    let table = model.full_tensor(&format!("{layer}.weight"))?;
                    let want =
                        table.index_select(&Tensor::new(&[4u32, 12, 30], table.device())?, 0)?;
                    assert_eq!(values(&rows), values(&want));
                    elements += rows.elem_count();
                }
                let [before, after] = [&plain, &model].map(|model| {
                    let loss = fused_loss(model, &ids).unwrap();
                    model.accumulate(&loss).unwrap();
                    (loss, model.stats().gradient_bytes)
                });
                assert_close(&after.0, &before.0, 1e-6, "the first loss");
                assert_eq!(after.1 - before.1, 4 * elements / shards);
                Ok(())
            })?;
        }
    }
    Ok(())
}

#[test]
fn other_tokens_are_refused_but_more_can_be_added() -> Result<()> {
    let (base, folder) = (fixture("llama-tied/model"), tempfile::tempdir()?);
    on_mesh(1, 1, |mesh| {
        let with = |lora: Lora| llama(&base, mesh, ShardConfig::new().lora(lora));
        assert_fails(with(Lora::new(1).train_tokens([37])), &["token 37", "has 37 rows"]);
        let (_, model) = with(Lora::new(1).train_tokens([1, 2]))?;
        Checkpoints::create(folder.path(), mesh.all())?.save(1, &[("model", &model)])?;
        let (files, mut other) = with(Lora::new(1).train_tokens([1, 3]))?;
        let loaded = Checkpoint::load(folder.path(), mesh.all(), &mut [("model", &mut other)]);
        assert_fails(loaded, &["tokens [1, 2], not [1, 3]"]);

        let adapters = Adapters::open(Source::new(fixture("adapters/tied-rows")), &files)?;
        let lora = Lora::new(2).alpha(5.).target("v_proj").train_tokens([0, 5, 7, 8]);
        assert_fails(adapters.load(&with(lora)?.1), &["tokens [36, 7, 8, 5, 0]"]);

        let adapters = Adapters::open(Source::new(fixture("adapters/tied-rows")), &files)?;
        let (_, with_more) = with(adapters.lora().train_tokens([1, 7]))?;
        adapters.load(&with_more)?;
        let run = load(&fixture("adapters/tied-rows/run.safetensors"))?;
        assert_close(&fused_loss(&with_more, &run["ids"])?, &run["loss"], 1e-5, "the loss");
        assert_eq!(with_more.full_tensor(&format!("model.embed_tokens.{ROWS}"))?.dims(), [6, 24]);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn an_adapters_template_wins_even_if_it_is_in_its_tokenizers_config() -> Result<()> {
    let (world, folder) = (World::single()?, tempfile::tempdir()?);
    copy_folder(&fixture("adapters/tied-rows"), folder.path());
    std::fs::write(folder.path().join("tokenizer_config.json"), r#"{"chat_template": "own"}"#)?;
    let base = ModelFiles::open(Source::new(fixture("chat/model")), &world)?;
    let files = Adapters::open(Source::new(folder.path()), &base)?.apply_to(base)?;
    assert_eq!(files.read("chat_template.jinja")?, b"own");
    Ok(())
}

#[test]
fn what_pefts_file_cannot_hold_is_refused_before_training() -> Result<()> {
    let (base, folder) = (fixture("llama-tied/model"), tempfile::tempdir()?);
    on_mesh(1, 1, |mesh| {
        let with = |lora: Lora| llama(&base, mesh, ShardConfig::new().lora(lora));
        let (files, model) = with(Lora::new(2).also_train("*.0.mlp.up_proj.bias"))?;
        let export = Export::like(&files, folder.path())?;
        assert_fails(export.reserve_adapter(&model), &["model.layers.0.mlp.up_proj", "merged"]);
        export.reserve(&model)?;

        // PEFT asks for the whole of a module, so its frozen weight goes with its trained bias.
        let lora = Lora::new(2).target("q_proj").also_train("*.0.mlp.up_proj.bias");
        export.save_adapter(&with(lora)?.1)?;
        let saved = read_weights(folder.path());
        assert!(saved.contains_key("base_model.model.model.layers.0.mlp.up_proj.weight"));
        assert_eq!(saved.len(), 4 + 2);
        assert_fails(with(Lora::new(2).modules_to_save("head")), &["`head`", "lm_head"]);
        Ok(())
    })?;
    Ok(())
}

#[test]
fn an_adapter_names_a_task_only_if_pefts_wrapper_for_it_can_call_the_model() -> Result<()> {
    for (class, task) in [("MT5", json!("SEQ_2_SEQ_LM")), ("Whisper", json!(null))] {
        let folder = Folder::with("llama-tied");
        folder.change_json("model/config.json", |config| {
            config["architectures"] = json!([format!("{class}ForConditionalGeneration")]);
        });
        on_mesh(1, 1, |mesh| {
            let (files, model) =
                llama(&folder.path("model"), mesh, ShardConfig::new().lora(Lora::new(1)))?;
            Ok(Export::like(&files, folder.path("adapter"))?.save_adapter(&model)?)
        })?;
        assert_eq!(read_json(&folder.path("adapter/adapter_config.json"))["task_type"], task);
    }
    Ok(())
}

#[test]
fn targets_take_pefts_spellings_and_a_miss_lists_the_layers() -> Result<()> {
    on_mesh(1, 1, |mesh| {
        let trained = |lora: Lora| {
            let (_, model) =
                llama(&fixture("llama-indexed/model"), mesh, ShardConfig::new().lora(lora))?;
            let names = model.var_map().data().lock().unwrap().keys().cloned().collect();
            anyhow::Ok::<std::collections::BTreeSet<String>>(names)
        };
        let of = |target: &str| trained(Lora::new(1).target(target));
        assert_eq!(of("q_proj")?, of("*.q_proj")?);
        assert_eq!(of("1.mlp.up_proj")?.len(), 2);
        assert_eq!(of("all-linear")?, trained(Lora::new(1))?);
        assert_fails(of("proj"), &["`proj`", "q_proj, k_proj, v_proj, o_proj", "lm_head"]);
        let whole = trained(Lora::new(1).modules_to_save("mlp"))?;
        assert!(whole.iter().all(|name| name.contains("mlp") != name.contains("lora_")));
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_grown_vocabulary_starts_at_the_mean_and_reaches_exports_and_conversions() -> Result<()> {
    let (base, folder) = (fixture("llama-tied/model"), tempfile::tempdir()?);
    let (at, ids) =
        (|name: &str| folder.path().join(name), Tensor::new(&[[3u32, 38, 37, 1]], &Device::Cpu)?);
    let stored = read_weights(&base).remove("model.embed_tokens.weight").unwrap();
    let mean = stored.mean_keepdim(0)?;
    on_mesh(3, 3, |mesh| {
        let files = ModelFiles::open(Source::new(&base), mesh.all())?.grow_vocabulary(39)?;
        let (sizes, config) =
            (files.config()?, ShardConfig::new().lora(Lora::new(1).train_tokens([37, 38])));
        let builder = candle_fsdp::ShardedVarBuilder::from_files(&files, mesh, config);
        let model = builder.shared_disk(true).build(|vb| Llama::new(&sizes, vb))?;
        let want = Tensor::cat(&[&stored, &mean, &mean], 0)?;
        assert_close(&model.full_tensor("model.embed_tokens.weight")?, &want, 1e-7, "the table");
        let mut checkpoints = Checkpoints::create(at("run"), mesh.all())?.origin(&model, &files)?;
        SGD::new(model.vars(), 0.1)?.backward_step(&fused_loss(&model, &ids)?)?;
        checkpoints.save(1, &[("model", &model)])?;
        Export::like(&files, at("merged"))?.save(&model)?;
        let merged = llama(&at("merged"), mesh, ShardConfig::new())?.1;
        assert_close(&fused_loss(&merged, &ids)?, &fused_loss(&model, &ids)?, 1e-5, "the loss");
        Ok(())
    })?;
    let files = ModelFiles::open(Source::new(&base), &*World::single()?)?;
    Checkpoint::open(at("run"))?.base(&files).convert(&Export::like(&files, at("converted"))?)?;
    assert_same_files(&at("converted"), &at("merged"));
    Ok(())
}
