//! UMT5, CLIP and the cleaning of prompts, against what transformers and diffusers computed.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Tensor};
use candle_fsdp::{Hardware, ModelFiles, Result, Source, World};
use candle_fsdp_models::wan::{Clip, Umt5, clean_prompt};
use serde_json::{Map, Value, json};

use crate::support::*;

const ORIGINAL_TEXT: &str = "single-files/models_t5_umt5-xxl-enc-bf16.pth";
const ORIGINAL_CLIP: &str = "single-files/models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth";

fn part(path: &str) -> PathBuf {
    fixture("pipelines").join(path)
}

fn facts() -> Value {
    read_json(&part("encoders.json"))
}

fn recorded() -> HashMap<String, Tensor> {
    candle_core::safetensors::load(part("encoders.safetensors"), &Device::Cpu).unwrap()
}

/// Each prompt's embedding, from whichever rank made it.
fn encode(
    path: &str,
    prompts: &[Vec<u32>],
    dtype: DType,
    hardware: Hardware,
    ranks: usize,
) -> Result<Vec<Tensor>> {
    let shares = World::threads_on(hardware, ranks, |world| {
        let (files, mut own) = (ModelFiles::open(Source::new(part(path)), world)?, Vec::new());
        Umt5::open(files, world)?.encode(prompts, dtype, |index, text| {
            own.push((index, text));
            Ok(())
        })?;
        Result::Ok(own)
    })?;
    let mut all = shares.concat();
    all.sort_by_key(|(index, _)| *index);
    assert!(all.iter().map(|(index, _)| *index).eq(0..prompts.len()));
    Ok(all.into_iter().map(|(_, text)| text).collect())
}

fn token_ids() -> Vec<Vec<u32>> {
    serde_json::from_value(facts()["ids"].take()).unwrap()
}

fn check_umt5(hardware: Hardware) {
    let (want, ids) = (recorded(), token_ids());
    let cases = [
        ("parts/text_encoder", DType::F32, 1, 2e-5),
        (ORIGINAL_TEXT, DType::F32, 3, 2e-5),
        (ORIGINAL_TEXT, DType::BF16, 2, 0.1),
    ];
    for (path, dtype, ranks, limit) in cases {
        for (nth, text) in encode(path, &ids, dtype, hardware, ranks).unwrap().iter().enumerate() {
            assert_close(
                text,
                &want[&format!("text.{nth}")],
                limit,
                &format!("prompt {nth} with {path}"),
            );
        }
    }
    let in_fp8 = "single-files/umt5_xxl_fp8_e4m3fn_scaled.safetensors";
    let text = encode(in_fp8, &ids[..1], DType::F32, hardware, 2).unwrap();
    assert_close(&text[0], &want["text.fp8"], 2e-5, "ComfyUI's file");
}

fn check_clip(hardware: Hardware) {
    let want = recorded();
    for path in ["parts/image_encoder", ORIGINAL_CLIP] {
        let tokens = World::threads_on(hardware, 2, |world| {
            let clip = Clip::load(ModelFiles::open(Source::new(part(path)), world)?, DType::F32)?;
            Result::Ok(clip.encode(&want["pixels"])?)
        });
        tokens.unwrap().iter().for_each(|tokens| assert_close(tokens, &want["clip"], 2e-5, path));
    }
}

#[test]
fn umt5_is_transformers_from_every_layout() {
    check_umt5(Hardware::Cpu);
}

#[test]
fn clip_is_transformers_from_every_layout() {
    check_clip(Hardware::Cpu);
}

#[cfg(feature = "cuda")]
#[test]
fn the_encoders_agree_on_a_gpu() {
    check_umt5(Hardware::Cuda);
    check_clip(Hardware::Cuda);
}

#[test]
fn more_prompts_than_one_pass_holds_are_each_encoded_once() {
    let ids = token_ids();
    let many = Vec::from_iter((0..1500).map(|nth| ids[nth % 3].clone()));
    assert!(many.concat().len() > 16_384);
    let texts = encode(ORIGINAL_TEXT, &many, DType::F32, Hardware::Cpu, 1).unwrap();
    let want = recorded();
    for (nth, text) in texts.iter().enumerate() {
        assert_close(text, &want[&format!("text.{}", nth % 3)], 2e-5, "a prompt among many");
    }
}

#[test]
fn prompts_are_cleaned_as_with_ftfy() {
    for (prompt, cleaned) in facts()["cleaned"].as_object().unwrap() {
        assert_eq!(clean_prompt(prompt), *cleaned, "{prompt:?}");
    }
}

#[test]
fn the_wrong_files_and_tokens_are_named() {
    let on_cpu = |path, ids: Vec<u32>| encode(path, &[ids], DType::F32, Hardware::Cpu, 2);
    assert_fails(on_cpu(ORIGINAL_CLIP, vec![1]), &["as UMT5", "final_layer_norm"]);
    assert_fails(on_cpu(ORIGINAL_TEXT, vec![900]), &["token 900", "do not belong together"]);
    let files = ModelFiles::open(Source::new(part(ORIGINAL_TEXT)), &World::single().unwrap());
    assert_fails(Clip::check(files.unwrap()), &["as CLIP", "patch_embedding"]);
}

/// Writes a file with the header of a released encoder, and a hole for its data.
fn hollow(layout: &str, layers: usize, path: &Path) {
    let (mut header, mut end) = (Map::new(), 0);
    for (name, shape) in facts()["released"][layout].as_object().unwrap() {
        let bytes = 2 * shape.as_array().unwrap().iter().filter_map(Value::as_u64).product::<u64>();
        for layer in 0..if name.contains('*') { layers } else { 1 } {
            let entry =
                json!({"dtype": "BF16", "shape": shape, "data_offsets": [end, end + bytes]});
            header.insert(name.replace('*', &layer.to_string()), entry);
            end += bytes;
        }
    }
    let header = Value::Object(header).to_string();
    std::fs::write(path, [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat())
        .unwrap();
    let file = std::fs::File::options().append(true).open(path).unwrap();
    file.set_len(8 + header.len() as u64 + end).unwrap();
}

#[test]
fn the_released_names_and_shapes_are_those_that_are_asked_for() {
    let (folder, world) = (tempfile::tempdir().unwrap(), World::single().unwrap());
    let open = |layout: &str, layers| {
        let path = folder.path().join(format!("{layout}.safetensors"));
        hollow(layout, layers, &path);
        ModelFiles::open(Source::new(path), &world).unwrap()
    };
    for layout in ["umt5", "umt5.original"] {
        assert_eq!(Umt5::open(open(layout, 24), &world).unwrap().width(), 4096);
    }
    for layout in ["clip", "clip.original"] {
        assert_eq!(Clip::check(open(layout, 32)).unwrap(), [257, 1280]);
    }
}
