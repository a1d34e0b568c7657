//! A frozen base in eight bits, files in fp8, and AdamW's moments in eight bits.

use std::collections::HashMap;

use anyhow::Result;
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor};
use candle_fsdp::optim::{OptimizerConfig, ParamsAdamW8bit};
use candle_fsdp::{BaseDtype, Lora, Mesh, ShardConfig, Sharded, ShardedVarBuilder, nn};
use candle_fsdp_models::decoder::Decoder;
use candle_nn::{Optimizer, ParamsAdamW};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;

use crate::support::*;

const WEIGHTS: &str = "model/model.safetensors";
const UP: &str = "model.layers.0.mlp.up_proj";
const LORA: &str = "--lora-rank 2 --batch-size 3 --lr 1e-2 --no-shuffle";

/// A folder with a model in f32, whose matrices are large enough for 8-bit moments.
fn model_of(extra: serde_json::Value) -> Folder {
    let folder = Folder::with("llama-tied");
    let mut config = json!({
        "model_type": "llama", "vocab_size": 37, "hidden_size": 128, "intermediate_size": 67,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1
    });
    config.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    folder.write("random/config.json", config.to_string());
    std::fs::remove_dir_all(folder.path("model")).unwrap();
    let flags = "--model random --random-init --data rows.safetensors --steps 0 --output model";
    succeeds(&mut folder.run("finetune", flags));
    folder
}

fn mixture() -> Folder {
    model_of(
        json!({"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 10, "head_dim": 32}),
    )
}

fn load(folder: &Folder, mesh: &Mesh, config: ShardConfig) -> Result<Sharded<Decoder>> {
    let builder = ShardedVarBuilder::from_folder(folder.path("model"), mesh, config)?;
    let config = builder.model_config()?;
    Ok(builder.build(|vb| Decoder::new(&config, vb))?)
}

fn with_lora() -> ShardConfig {
    ShardConfig::new().lora(Lora::new(2))
}

/// Rounds each 64 elements with candle's ops.
fn rounded(weight: &Tensor, dtype: BaseDtype) -> Result<Tensor> {
    let blocks = weight.reshape(((), 64))?;
    let in_blocks = |largest: f64, round: fn(Tensor) -> candle_core::Result<Tensor>| {
        let scales = (blocks.abs()?.max_keepdim(1)? / largest)?;
        round(blocks.broadcast_div(&scales)?)?.broadcast_mul(&scales)?.reshape(weight.shape())
    };
    Ok(match dtype {
        BaseDtype::Int8 => in_blocks(127., |x| x.round())?,
        BaseDtype::Fp8 => in_blocks(448., |x| x.to_dtype(DType::F8E4M3)?.to_dtype(DType::F32))?,
        _ => weight.to_dtype(DType::BF16)?.to_dtype(DType::F32)?,
    })
}

#[test]
fn a_base_is_rounded_block_by_block_and_alike_on_every_mesh() -> Result<()> {
    let (folder, name) = (model_of(json!({})), format!("{UP}.weight"));
    let stored = read_weights(&folder.path("model"));
    let plain = on_mesh(1, 1, |mesh| Ok(load(&folder, mesh, with_lora())?.stats().shard_bytes))?[0];
    for (dtype, most) in [(BaseDtype::Bf16, 0.58), (BaseDtype::Fp8, 0.37), (BaseDtype::Int8, 0.37)]
    {
        let held = |mesh: &Mesh| {
            let model = load(&folder, mesh, with_lora().base_dtype(dtype))?;
            Ok((
                model.full_tensor(&name)?,
                model.full_tensor("lm_head.weight")?,
                model.stats().shard_bytes,
            ))
        };
        let (alone, head, bytes) = on_mesh(1, 1, held)?.remove(0);
        assert_close(&alone, &rounded(&stored[&name], dtype)?, 2e-4, &name);
        assert!(
            distance(&alone, &stored[&name]) > 0.
                && values(&head) == values(&stored["lm_head.weight"])
        );
        assert!((bytes as f64) < most * plain as f64, "{dtype:?} holds {bytes} of {plain} bytes");
        for (ranks, shards) in [(3, 3), (4, 2), (7, 7)] {
            assert!(
                on_mesh(ranks, shards, held)?
                    .iter()
                    .all(|(weight, ..)| values(weight) == values(&alone))
            );
        }
    }
    Ok(())
}

/// Trains, and returns the loss of each step and the bytes that the last one sent.
fn train(folder: &Folder, flags: &str) -> (Vec<f64>, f64) {
    let flags = format!("{flags} --metrics metrics");
    if !flags.contains("--resume") {
        folder.write("metrics", "");
    }
    succeeds(&mut folder.finetune(&flags));
    let steps = read_lines(&folder.path("metrics"));
    let sent = steps.last().unwrap()["sent_bytes"].as_f64().unwrap();
    (steps.iter().map(|step| step["loss"].as_f64().unwrap()).collect(), sent)
}

#[track_caller]
fn assert_losses(got: &[f64], want: &[f64], limit: f64) {
    let are_close = got.iter().zip(want).all(|(got, want)| (got / want - 1.).abs() <= limit);
    assert!(got.len() == want.len() && are_close, "{got:?} against {want:?}");
}

#[test]
fn codes_travel_and_train_as_the_weights_that_they_stand_for() {
    for (folder, mesh) in
        [(model_of(json!({})), "--nproc 3"), (mixture(), "--nproc 4 --expert-parallel 2")]
    {
        let flags = format!("{LORA} --steps 3");
        let (exact, all_bytes) = train(&folder, &format!("{flags} {mesh}"));
        let (losses, bytes) = train(&folder, &format!("{flags} {mesh} --base-dtype int8"));
        assert!(losses != exact && bytes < 0.7 * all_bytes, "{bytes} of {all_bytes} bytes");
        assert_losses(&losses, &exact, 1e-2);
        // With nothing learned yet, a merged model is the base as it is held.
        succeeds(&mut folder.finetune(&format!(
            "{LORA} {mesh} --steps 0 --base-dtype int8 --lora-merge --output held"
        )));
        assert_losses(&train(&folder, &format!("{flags} --model held")).0, &losses, 1e-5);
    }
}

#[test]
fn a_rounded_base_resumes_on_another_mesh_and_converts_with_the_exact_one() {
    let (folder, flags) =
        (model_of(json!({})), format!("{LORA} --base-dtype fp8 --checkpoint-dir run --resume"));
    let unbroken = train(&folder, &format!("{LORA} --base-dtype fp8 --steps 3")).0;
    folder.write("metrics", "");
    train(&folder, &format!("{flags} --steps 1 --nproc 2"));
    assert_losses(&train(&folder, &format!("{flags} --steps 3 --nproc 3")).0, &unbroken, 1e-5);
    assert_says(
        &succeeds(&mut folder.finetune(&format!("{flags} --steps 4 --base-dtype int8"))),
        &["base-dtype"],
    );
    succeeds(&mut folder.run("candle-fsdp-checkpoint", "convert run merged --base model"));
}

#[test]
fn computing_in_bf16_holds_an_f32_base_in_bf16_with_the_same_result_and_checkpoints() {
    let (folder, flags) =
        (model_of(json!({})), format!("{LORA} --param-dtype bf16 --checkpoint-dir run --resume"));
    let weights = |flags: &str| {
        let plan = succeeds(
            &mut folder
                .finetune(&format!("{LORA} --param-dtype bf16 --plan json --seq-len 8 {flags}")),
        );
        serde_json::from_str::<serde_json::Value>(&plan).unwrap()["peak"]["weights"]
            .as_f64()
            .unwrap()
    };
    assert!(weights("") < 0.55 * weights("--lora-merge --output out"));
    let unbroken =
        train(&folder, &format!("{LORA} --param-dtype bf16 --steps 2 --lora-merge --output out")).0;
    folder.write("metrics", "");
    train(&folder, &format!("{flags} --steps 1 --lora-merge --output out"));
    assert_eq!(train(&folder, &format!("{flags} --steps 2")).0, unbroken);
}

/// A tensor of a file: its dtype, shape and bytes.
type Stored = (Dtype, Vec<usize>, Vec<u8>);

fn stored(tensor: &Tensor) -> Stored {
    let mut bytes = Vec::new();
    tensor.write_bytes(&mut bytes).unwrap();
    (tensor.dtype().into(), tensor.dims().into(), bytes)
}

/// Saves the folder's model with `changes`, whose names are within the layer [`UP`].
fn save_with(folder: &Folder, weights: &HashMap<String, Tensor>, changes: Vec<(&str, Stored)>) {
    let mut all: HashMap<_, _> =
        weights.iter().map(|(name, weight)| (name.clone(), stored(weight))).collect();
    for (name, tensor) in changes {
        all.insert(if name == "scaled_fp8" { name.into() } else { format!("{UP}.{name}") }, tensor);
    }
    let views = all.iter().map(|(name, (dtype, shape, bytes))| {
        (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
    });
    folder.write(WEIGHTS, safetensors::serialize(views, None).unwrap());
}

fn declared(json: serde_json::Value) -> (&'static str, Stored) {
    let bytes = json.to_string().into_bytes();
    ("comfy_quant", (Dtype::U8, vec![bytes.len()], bytes))
}

#[test]
fn fp8_files_load_with_their_scales_and_keep_their_codes() -> Result<()> {
    let folder = model_of(json!({}));
    let weights = read_weights(&folder.path("model"));
    let numbers = (noise((67, 128), 0) * 300.)?;
    let e4m3 = numbers.to_dtype(DType::F8E4M3)?;
    // An e5m2 is the upper byte of an f16.
    let halves = stored(&numbers.to_dtype(DType::F16)?).2;
    let e5m2 = Vec::from_iter(halves.chunks(2).map(|half| half[1]));
    let widened = Vec::from_iter(e5m2.iter().flat_map(|byte| [0, *byte]));
    let e5m2 = (
        (Dtype::F8_E5M2, vec![67, 128], e5m2),
        Tensor::from_raw_buffer(&widened, DType::F16, &[67, 128], &Device::Cpu)?,
    );
    let (e4m3, marker) =
        ((stored(&e4m3), e4m3), |len| ("scaled_fp8", (Dtype::F8_E4M3, vec![len], vec![0; len])));
    let scale = |dims: &[usize]| ((noise(dims, 1).abs().unwrap() + 0.1).unwrap() * 1e-3).unwrap();
    let input = |name| (name, stored(&scale(&[])));

    let plain = on_mesh(1, 1, |mesh| Ok(load(&folder, mesh, with_lora())?.stats().shard_bytes))?[0];
    for (maker, (codes, numbers), scale, others, is_kept) in [
        ("no scale", &e4m3, None, vec![], true),
        (
            "ComfyUI",
            &e4m3,
            Some(("scale_weight", scale(&[]))),
            vec![marker(0), input("scale_input")],
            true,
        ),
        ("Kijai", &e5m2, Some(("scale_weight", scale(&[1]))), vec![marker(2)], true),
        (
            "newer ComfyUI",
            &e4m3,
            Some(("weight_scale", scale(&[]))),
            vec![input("input_scale"), declared(json!({"format": "float8_e4m3fn"}))],
            true,
        ),
        (
            "musubi",
            &e4m3,
            Some(("scale_weight", scale(&[67, 2, 1]).to_dtype(DType::BF16)?)),
            vec![],
            true,
        ),
        ("rows", &e4m3, Some(("scale_weight", scale(&[67, 1]))), vec![], true),
        ("short blocks", &e4m3, Some(("scale_weight", scale(&[67, 4, 1]))), vec![], false),
    ] {
        let mut want = numbers.to_dtype(DType::F32)?;
        let mut changes = [vec![("weight", codes.clone())], others].concat();
        if let Some((name, scale)) = scale {
            let factors = scale.to_dtype(DType::F32)?.reshape(((), 1))?;
            want = want.reshape((factors.dim(0)?, ()))?.broadcast_mul(&factors)?;
            changes.push((name, stored(&scale)));
        }
        save_with(&folder, &weights, changes);
        for (ranks, config) in [(1, with_lora()), (3, with_lora()), (2, ShardConfig::new())] {
            on_mesh(ranks, ranks, |mesh| {
                let model = load(&folder, mesh, config.clone())?;
                assert!(
                    values(&model.full_tensor(&format!("{UP}.weight"))?) == values(&want),
                    "{maker}"
                );
                assert!(ranks > 1 || (model.stats().shard_bytes < plain) == is_kept, "{maker}");
                Ok(())
            })?;
        }
    }
    Ok(())
}

#[test]
fn a_quantised_form_that_is_not_known_is_refused_by_name() {
    let folder = model_of(json!({}));
    let weights = read_weights(&folder.path("model"));
    let codes = |dtype| ("weight", (dtype, vec![67, 128], vec![1; 67 * 128]));
    let scale = |name, dims: &[usize]| (name, stored(&noise(dims, 0)));
    let in_fp8 = || codes(Dtype::F8_E4M3);
    for (changes, cause) in [
        (vec![in_fp8(), scale("weight_scale_inv", &[1, 1])], "weight_scale_inv"),
        (vec![in_fp8(), scale("weight_scale", &[2, 2])], "its scale is [2, 2]"),
        (vec![in_fp8(), declared(json!({"format": "mxfp8"}))], "mxfp8"),
        (
            vec![codes(Dtype::I8), declared(json!({"format": "int8_tensorwise", "convrot": true}))],
            "convrot",
        ),
        (vec![codes(Dtype::I8), scale("SCB", &[67])], "I8"),
    ] {
        save_with(&folder, &weights, changes);
        assert_says(&fails(&mut folder.finetune("--lora-rank 2 --allow-unused")), &[UP, cause]);
    }
}

/// How far a weight moves in many steps on noisy gradients whose sizes differ a hundredfold.
fn movement(mesh: &Mesh, in_8_bits: bool) -> Result<Tensor> {
    let config = ShardConfig::new().placement(ParamsAdamW8bit::placement);
    let model = seeded(mesh, config, |vb| nn::linear_no_bias(70, 61, vb).map(Whole))?;
    let (vars, record, params) = (model.vars(), model.records().remove(0), ParamsAdamW::default());
    let (mut ours, mut candles) = (
        ParamsAdamW8bit(params.clone()).build(vars.clone())?,
        candle_nn::AdamW::new(vars.clone(), params)?,
    );
    let (before, sizes) = (model.full_tensor("weight")?, (noise((61, 70), 0) * 2.3)?.exp()?);
    let later_sizes = (&sizes * noise((61, 70), 1).exp()?)?;
    let draws = (0..31).map(|draw| noise((61, 70), 2) + noise((61, 70), 3 + draw));
    for (step, draw) in draws.collect::<Result<Vec<_>, _>>()?.iter().cycle().take(2000).enumerate()
    {
        // The sizes change within each block, which second moments that are rounded to the nearest would miss.
        let gradient = (draw * if step < 500 { &sizes } else { &later_sizes })?;
        let mut gradients = GradStore::default();
        gradients.insert(&vars[0], record.shard_of(&gradient)?);
        if in_8_bits { ours.step(&gradients) } else { candles.step(&gradients) }?;
    }
    Ok((model.full_tensor("weight")? - before)?)
}

#[test]
fn moments_in_8_bits_follow_candles_adamw_and_do_not_depend_on_the_mesh() -> Result<()> {
    let want = on_mesh(1, 1, |mesh| movement(mesh, false))?.remove(0);
    let got = on_mesh(1, 1, |mesh| movement(mesh, true))?.remove(0);
    assert_close(&got, &want, 0.1, "the movement");
    assert!(
        distance(&got, &want) > 1e-4 * distance(&want, &want.zeros_like()?),
        "nothing was rounded"
    );
    assert!(
        on_mesh(3, 3, |mesh| movement(mesh, true))?
            .iter()
            .all(|other| values(other) == values(&got))
    );
    Ok(())
}

#[test]
fn shards_that_cut_through_blocks_of_moments_are_refused() {
    let outcome = on_mesh(2, 2, |mesh| {
        let model =
            seeded(mesh, ShardConfig::new(), |vb| nn::linear_no_bias(70, 61, vb).map(Whole))?;
        Ok(ParamsAdamW8bit::default().build(model.vars()).map(drop)?)
    });
    assert_fails(outcome, &["`weight`", "ParamsAdamW8bit::placement"]);
}

#[test]
fn checkpoints_of_8_bit_moments_reshard() {
    for (folder, meshes) in [
        (
            model_of(json!({})),
            ["--nproc 2 --async-checkpoints", "--nproc 3", "--nproc 4 --shard-size 2"],
        ),
        (
            mixture(),
            ["--nproc 2 --expert-parallel 2", "--nproc 3", "--nproc 4 --expert-parallel 2"],
        ),
    ] {
        let flags = "--batch-size 3 --lr 1e-3 --adam-eps 1e-4 --no-shuffle";
        let exact = train(&folder, &format!("{flags} --steps 7")).0;
        let flags = format!("{flags} --optimizer adamw-8bit");
        let unbroken = train(&folder, &format!("{flags} --steps 7")).0;
        assert!(unbroken != exact);
        assert_losses(&unbroken, &exact, 1e-2);
        folder.write("metrics", "");
        let resumed = |(mesh, steps): (&str, usize)| {
            train(&folder, &format!("{flags} {mesh} --steps {steps} --checkpoint-dir run --resume"))
                .0
        };
        let runs = Vec::from_iter(meshes.into_iter().zip([2, 4, 7]).map(resumed));
        assert_losses(&runs[2], &unbroken, 2e-5);
        let in_f32 = format!("{flags} --optimizer adamw --steps 8 --checkpoint-dir run --resume");
        assert_says(&fails(&mut folder.finetune(&in_f32)), &["8-bit moments"]);
    }
}
