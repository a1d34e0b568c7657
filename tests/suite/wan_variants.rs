//! Each kind of Wan in each layout, against what diffusers recorded.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use candle_core::{Device, Tensor};
use candle_fsdp::{
    Mesh, ModelFiles, ShardConfig, Sharded, ShardedVarBuilder, Source, Strictness, World,
};
use candle_fsdp_models::wan::{self, Expert, Wan, WanConfig};
use serde_json::json;

use crate::support::*;

pub type Tensors = HashMap<String, Tensor>;

pub const WEIGHTS: &str = "diffusion_pytorch_model.safetensors";
const CASES: [(&str, Option<Expert>); 7] = [
    ("t2v", None),
    ("i2v", None),
    ("ti2v", None),
    ("a14b-t2v", Some(Expert::High)),
    ("a14b-t2v", Some(Expert::Low)),
    ("a14b-i2v", Some(Expert::High)),
    ("a14b-i2v", Some(Expert::Low)),
];

pub fn variant(path: &str) -> PathBuf {
    fixture("wan-variants").join(path)
}

pub fn read_tensors(path: &Path) -> Tensors {
    candle_core::safetensors::load(path, &Device::Cpu).unwrap()
}

fn recorded(case: &str, expert: Option<Expert>) -> Tensors {
    let level = expert.map_or(String::new(), |expert| format!("-{expert}"));
    read_tensors(&variant(&format!("{case}/run{level}.safetensors")))
}

pub fn build(
    (files, config): &(ModelFiles, WanConfig),
    mesh: &Mesh,
    sharding: ShardConfig,
) -> Result<Sharded<Wan>> {
    let builder = ShardedVarBuilder::from_files(files, mesh, sharding);
    Ok(builder.strictness(Strictness::Strict).build(|vb| Wan::new(config, vb))?)
}

pub fn predict(model: &Sharded<Wan>, run: &Tensors) -> candle_core::Result<Tensor> {
    let device = model.mesh().all().device();
    let input = |name: &str| run[name].to_device(&device);
    let text = input("text")?.repeat((1, 512 / run["text"].dim(1)?, 1))?;
    let image = run.contains_key("image").then(|| input("image")).transpose()?;
    model.run(|wan| {
        wan.forward_with_image(&input("latents")?, &input("timestep")?, &text, image.as_ref())
    })
}

fn check_parity(
    case: &str,
    layout: &str,
    expert: Option<Expert>,
    mesh: &Mesh,
    sharding: ShardConfig,
) -> Result<()> {
    let opened = wan::open(Source::new(variant(case).join(layout)), expert, mesh.all())?;
    let (model, run) = (build(&opened, mesh, sharding)?, recorded(case, expert));
    let (prediction, what) = (predict(&model, &run)?, format!("{case}, {layout}, {expert:?}"));
    assert_close(&prediction, &run["prediction"], 1e-5, &what);
    let gradients = (prediction * mesh.all().upload(&run["direction"])?)?.sum_all()?.backward()?;
    let mut names: Vec<_> = run.keys().filter_map(|key| key.strip_prefix("gradient.")).collect();
    names.sort();
    assert_eq!(names.len(), model.vars().len());
    for name in names {
        let got = whole_gradient(&model, &gradients, name)?.expect(name);
        assert_close(&got, &run[&format!("gradient.{name}")], 1e-4, &format!("{what}: {name}"));
    }
    Ok(())
}

#[test]
fn every_variant_has_diffusers_predictions_and_gradients_in_both_layouts() -> Result<()> {
    on_mesh(2, 2, |mesh| {
        for (case, expert) in CASES {
            check_parity(case, "diffusers", expert, mesh, ShardConfig::new())?;
            check_parity(
                case,
                "original",
                expert,
                mesh,
                ShardConfig::new().activation_checkpointing(true),
            )?;
        }
        Ok(())
    })?;
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
fn images_and_timesteps_per_token_work_on_gpus_and_in_bf16() -> Result<()> {
    on_gpus(2, 2, |mesh| {
        for case in ["i2v", "ti2v"] {
            check_parity(case, "original", None, mesh, ShardConfig::new())?;
            let opened = wan::open(Source::new(variant(case).join("original")), None, mesh.all())?;
            let half = ShardConfig::new().mixed_precision(candle_fsdp::MixedPrecision::bf16());
            let run = recorded(case, None);
            let model = build(&opened, mesh, half)?;
            let prediction = predict(&model, &run)?;
            assert_close(&prediction, &run["prediction"], 2e-2, case);
            prediction.to_dtype(candle_core::DType::F32)?.sum_all()?.backward()?;
        }
        Ok(())
    })?;
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
fn flow_matching_has_the_same_loss_and_gradient_on_gpus() -> Result<()> {
    use candle_fsdp_models::wan::flow::{self, Example, Noised};

    fn run(mesh: &Mesh) -> Result<[Tensor; 2]> {
        let world = mesh.all();
        let opened = wan::open(Source::new(variant("i2v/original")), None, world)?;
        let model = build(&opened, mesh, ShardConfig::new())?;
        let clip = Example {
            latents: noise((16, 2, 2, 4), world.rank() as u64),
            noise: noise((16, 2, 2, 4), 2),
            sigma: 0.4,
            clean_first_frame: true,
            mask: None,
            text: noise((512, 10), 3),
            image_latents: Some(noise((20, 2, 2, 4), 4)),
            image_embeds: Some(noise((3, 6), 5)),
        };
        let loss = flow::loss_sum(&model, Noised::new(&[clip])?)?;
        let gradient = whole_gradient(&model, &loss.backward()?, "patch_embedding.weight")?;
        Ok([loss.detach().to_device(&Device::Cpu)?, gradient.unwrap().to_device(&Device::Cpu)?])
    }
    let want = on_mesh(2, 2, run)?.remove(0);
    let got = on_gpus(2, 2, run)?.remove(0);
    assert_close(&got[0], &want[0], 1e-5, "the loss");
    assert_close(&got[1], &want[1], 1e-4, "the gradient");
    Ok(())
}

#[test]
fn a_timestep_per_frame_is_one_for_each_of_its_tokens_and_misfit_inputs_are_refused() -> Result<()>
{
    // A forward pass that fails ends its job.
    let with = |case: &str, name: &str, value: Option<Tensor>| {
        let mut run = recorded(case, None);
        run.remove(name);
        run.extend(value.map(|value| (name.into(), value)));
        let world = World::single()?;
        let opened = wan::open(Source::new(variant(case).join("diffusers")), None, &world)?;
        let model = build(&opened, &Mesh::sharded(&world)?, ShardConfig::new())?;
        anyhow::Ok(predict(&model, &run)?)
    };
    let by_frame = Tensor::new(&[[1f32, 2., 3.], [0., 730., 415.]], &Device::Cpu)?;
    let want = recorded("ti2v", None)["prediction"].get(1)?;
    assert_close(&with("ti2v", "timestep", Some(by_frame))?.get(1)?, &want, 1e-5, "by frame");

    assert_fails(with("ti2v", "timestep", Some(noise((2, 4), 0))), &["4 timesteps", "6 tokens"]);
    assert_fails(with("t2v", "image", Some(noise((2, 3, 6), 0))), &["takes no image"]);
    assert_fails(with("i2v", "image", None), &["[2, tokens, 6]", "got none"]);
    assert_fails(with("i2v", "image", Some(noise((2, 3, 5), 0))), &["got [2, 3, 5]"]);
    Ok(())
}

#[test]
fn an_expert_sets_the_timesteps_and_is_never_left_out_or_mistaken() -> Result<()> {
    let (high, low) = (Some(Expert::High), Some(Expert::Low));
    let folder = tempfile::tempdir()?;
    let repack = folder.path().join("wan2.2_t2v_low_noise_14B.safetensors");
    copy_folder(&variant("a14b-t2v/original/low_noise_model"), folder.path());
    std::fs::rename(folder.path().join(WEIGHTS), &repack)?;
    let elsewhere = tempfile::tempdir()?;
    for (from, to) in [
        ("a14b-i2v/original/low_noise_model", "neutral"),
        ("a14b-t2v/diffusers/transformer_2", "transformer_2"),
        ("t2v/original", "both"),
        ("a14b-i2v/original/low_noise_model", "both/low_noise_model"),
    ] {
        copy_folder(&variant(from), &elsewhere.path().join(to));
    }
    let copy = |name: &str| Source::new(elsewhere.path().join(name));
    let inside = |folder: &str| format!("{folder}/{WEIGHTS}");
    on_mesh(2, 2, |mesh| {
        let open = |source, expert| wan::open(source, expert, mesh.all()).map(|(_, config)| config);
        let at = |path: &str| Source::new(variant(path));
        for (source, expert, sigmas) in [
            (at("t2v/original"), None, 0. ..1.),
            (at("a14b-t2v/diffusers"), high, 0.8..1.),
            (at("a14b-t2v/diffusers/transformer_2/"), low, 0. ..0.8),
            (at("a14b-t2v/diffusers").subfolder("transformer"), high, 0.8..1.),
            (at("a14b-t2v/diffusers/transformer_2").file(WEIGHTS), low, 0. ..0.8),
            (at("a14b-t2v/original"), high, 0.875..1.),
            (at("a14b-i2v").subfolder("original"), low, 0. ..0.9),
            (Source::new(&repack), low, 0. ..0.875),
            (at("a14b-t2v/diffusers").file(inside("transformer_2")), low, 0. ..0.8),
            (at("a14b-t2v/original").file(inside("high_noise_model")), high, 0.875..1.),
            (copy("neutral"), low, 0. ..0.9),
            // The model at its top is text-to-video, whose boundary is another.
            (copy("both"), low, 0. ..0.9),
        ] {
            let config = open(source, expert)?;
            assert_eq!((config.expert(), config.sigmas()), (expert, sigmas));
        }
        for (source, expert, cause) in [
            (at("a14b-t2v/diffusers"), None, "`expert: low` (transformer_2/)"),
            (at("a14b-i2v/original"), None, "`expert: high` (high_noise_model/)"),
            (at("a14b-t2v/diffusers/transformer"), None, "needs `expert: high`"),
            (at("a14b-t2v/diffusers").subfolder("transformer_2"), high, "needs `expert: low`"),
            (at("a14b-t2v/original/high_noise_model"), low, "needs `expert: high`"),
            (Source::new(&repack), None, "needs `expert: low`"),
            (
                at(&format!("a14b-i2v/original/low_noise_model/{WEIGHTS}")),
                None,
                "needs `expert: low`",
            ),
            (at("t2v/original").file("other.safetensors"), None, "no such file"),
            (at("a14b-t2v/diffusers").file(inside("transformer")), low, "needs `expert: high`"),
            (copy("transformer_2").file(WEIGHTS), None, "needs `expert: low`"),
            (copy("neutral"), None, "without CLIP"),
            (copy("both"), None, "`expert: low` (low_noise_model/)"),
            (at("t2v/diffusers"), high, "one transformer"),
            (at("i2v/original"), high, "no experts"),
            (at("ti2v/original"), low, "no experts"),
        ] {
            assert_fails(open(source, expert), &[cause]);
        }
        Ok(())
    })?;
    Ok(())
}

#[test]
fn the_released_configs_alone_give_the_released_sizes() -> Result<()> {
    let (folder, world) = (tempfile::tempdir()?, World::single()?);
    for (kind, channels, expert, image_dim, per_token) in [
        ("t2v", [16, 16], None, None, false),
        ("i2v", [36, 16], None, Some(1280), false),
        ("i2v", [36, 16], Some(Expert::Low), None, false),
        ("ti2v", [48, 48], None, None, true),
    ] {
        let config = json!({
            "_class_name": "WanModel", "_diffusers_version": "0.30.0", "model_type": kind, "dim": 5120,
            "num_heads": 40, "num_layers": 40, "ffn_dim": 13824, "freq_dim": 256, "eps": 1e-6,
            "in_dim": channels[0], "out_dim": channels[1], "text_len": 512,
        });
        std::fs::write(folder.path().join("config.json"), config.to_string())?;
        let (_, got) = wan::open_config(Source::new(folder.path()), expert, &world)?;
        assert_eq!(
            (got.image_dim(), got.has_timestep_per_token(), got.conditioning_channels()),
            (image_dim, per_token, channels[0] - channels[1])
        );
        assert_eq!((got.text_dim(), got.patch_size()), (4096, [1, 2, 2]));
        assert_fails(wan::open(Source::new(folder.path()), expert, &world), &["no weights"]);
    }
    Ok(())
}
