//! Folders of clips: musubi-tuner's cache, image conditioning, sizes and timesteps.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_fsdp_models::wan::{Timesteps, Wan};
use candle_nn::VarBuilder;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::run::Run;
use crate::support::*;

pub fn save<S: AsRef<str> + Ord + std::fmt::Display>(
    path: &Path,
    architecture: Option<&str>,
    tensors: impl IntoIterator<Item = (S, Tensor)>,
) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    let metadata = architecture.map(|name| HashMap::from([("architecture".into(), name.into())]));
    safetensors::serialize_to_file(tensors, metadata, path).unwrap();
}

/// Plain clips for the `wan` fixture, with these numbers of frames and no noise of their own.
pub fn save_clips(folder: &Path, frames: &[usize]) {
    for (at, frames) in frames.iter().enumerate() {
        let (latents, text) = (noise((3, *frames, 2, 4), at as u64), noise((2, 10), at as u64));
        let path = folder.join(format!("{at}.safetensors"));
        save(&path, None, [("latents", latents), ("prompt_embeds", text)]);
    }
}

pub fn column(run: &Run, key: &str) -> Vec<f64> {
    read_lines(&run.path("metrics.jsonl")).iter().filter_map(|line| line[key].as_f64()).collect()
}

#[track_caller]
pub fn assert_alike(got: &[f64], want: &[f64]) {
    let is_close = |(got, want): (&f64, &f64)| (got / want - 1.).abs() < 1e-5;
    assert!(
        !want.is_empty() && got.len() == want.len() && got.iter().zip(want).all(is_close),
        "{got:?} is not {want:?}"
    );
}

/// A run on `clips`, of the `wan` fixture's model with other settings and random weights.
fn variant(settings: Value, flags: &str) -> Run {
    let run = Run::new("wan", &format!("--model model --random-init --data clips {flags}"));
    let mut config = read_json(&fixture("wan/model/config.json"));
    config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    std::fs::create_dir(run.path("model")).unwrap();
    std::fs::write(run.path("model/config.json"), config.to_string()).unwrap();
    run
}

fn image_to_video(flags: &str) -> Run {
    variant(json!({"in_channels": 23, "image_dim": 6, "added_kv_proj_dim": 28}), flags)
}

/// The model that a run saved, unsharded.
fn saved_model(run: &Run) -> Result<Wan> {
    let config = serde_json::from_value(read_json(&run.path("model/config.json")))?;
    let vb = VarBuilder::from_tensors(read_weights(&run.path("out")), DType::F32, &Device::Cpu);
    Ok(Wan::new(&config, vb)?)
}

/// Writes an image-to-video cache as musubi-tuner does in `cache`, and the same clips plainly in `clips`.
fn save_twins(run: &Run, channels: usize) -> Result<()> {
    let rounded = |shape: &[usize], seed| noise(shape, seed).to_dtype(DType::BF16).unwrap();
    // A folder, the stem of the caption, the rest of the name, the size and the tokens of text.
    let items = [
        ("images", "a_00000-001", "_0640x0480", [1, 4, 2], 3),
        ("images", "my_1x2_cat", "_12000x0480", [1, 2, 4], 512),
        ("videos", "猫 runs_2", "_00000-009_1920x1080", [3, 2, 4], 5),
        ("videos", "猫 runs_2", "_00009-009_1920x1080", [3, 2, 4], 5),
        ("videos", "猫 runs_3", "_00000-005-01_1920x1080", [2, 2, 2], 1),
    ];
    for (at, (folder, stem, rest, [f, h, w], tokens)) in items.into_iter().enumerate() {
        let (seed, folder) = (at as u64 * 3, run.path("cache").join(folder));
        let (latents, first) =
            (rounded(&[channels, f, h, w], seed), rounded(&[20, f, h, w], seed + 1));
        let clip = noise((7, 6), seed + 2).to_dtype(DType::F16)?;
        let text = noise((tokens, 10), tokens as u64);
        let cached = [
            (format!("latents_{f}x{h}x{w}_bfloat16"), latents.clone()),
            (format!("latents_image_{f}x{h}x{w}_bfloat16"), first.clone()),
            ("clip_bfloat16".into(), clip.clone()),
        ];
        save(&folder.join(format!("{stem}{rest}_wan.safetensors")), Some("wan"), cached);
        let twice = [
            ("varlen_t5_bfloat16", text.to_dtype(DType::BF16)?),
            ("varlen_t5_float32", text.clone()),
        ];
        save(&folder.join(format!("{stem}_wan_te.safetensors")), Some("wan"), twice);

        let zeros = Tensor::zeros((512 - tokens, 10), DType::F32, &Device::Cpu)?;
        let plain = [
            ("latents", latents),
            ("prompt_embeds", Tensor::cat(&[text, zeros], 0)?),
            ("image_latents", first),
            ("image_embeds", clip),
        ];
        save(&run.path(&format!("clips/{at}.safetensors")), None, plain);
    }
    Ok(())
}

#[test]
fn a_musubi_cache_trains_as_the_same_plain_clips_do() -> Result<()> {
    let flags = "--steps 3 --batch-size 4 --lr 1e-2 --nproc 2 --micro-batch-size 2";
    let text_to_video = |flags: &str| variant(json!({}), flags);
    for model in [text_to_video, image_to_video] {
        let (plain, cached) = (model(flags), model(flags));
        save_twins(&plain, 3)?;
        plain.finish("");
        let printed = cached.finish(&format!("--data {}", plain.path("cache").display()));
        assert_says(&printed, &["3 clip(s) and 2 image(s) in 4 size(s)"]);
        cached.assert_equals(&plain);
    }
    Ok(())
}

#[test]
fn what_a_cache_lacks_or_has_in_vain_is_named() -> Result<()> {
    let run = image_to_video("--data cache --steps 0 --resume --skip-unusable");
    save_twins(&run, 3)?;
    let file = |name: &str| run.path(&format!("cache/videos/{name}.safetensors"));
    let latents = || ("latents_1x2x2_float32", noise((3, 1, 2, 2), 0));
    save(&file("b_0064x0064_hv"), Some("hunyuan_video"), [latents()]);
    save(&file("b_0064x0064_wan"), Some("wan"), [latents()]);
    assert_says(
        &run.finish("--validation-data cache/images --validation-timesteps 1"),
        &[
            "3 clip(s) and 0 image(s)",
            "b_0064x0064_wan.safetensors, have no _wan_te",
            "another kind",
        ],
    );

    let is_refused = |parts: &[&str]| assert_says(&fails(&mut run.command("")), parts);
    let text = |tokens| [("varlen_t5_float32", noise((tokens, 10), 0))];
    save(&file("b_wan_te"), Some("wan"), text(513));
    is_refused(&["b_0064x0064_wan", "513 tokens"]);
    save(&file("b_wan_te"), Some("wan"), text(2));
    is_refused(&["b_0064x0064_wan", "--i2v"]);
    for (extra, cause) in [
        ("latents_image_1x2x2_float32", "--clip"),
        ("latents_control_1x2x2_float32", "Fun-Control"),
    ] {
        save(&file("b_0064x0064_wan"), Some("wan"), [latents(), (extra, noise((20, 1, 2, 2), 0))]);
        is_refused(&["b_0064x0064_wan", cause]);
    }
    save(&file("a"), Some("wan"), [latents()]);
    is_refused(&["a.safetensors", "_WIDTHxHEIGHT_wan"]);
    Ok(())
}

#[test]
fn a_broken_link_an_empty_subfolder_and_a_name_that_is_not_text_are_named() -> Result<()> {
    let run = Run::new("wan", "--data data --steps 0 --resume");
    save_clips(&run.path("data/videos"), &[1]);
    save_clips(&run.path("data/images/deeper"), &[1]);
    assert_says(
        &fails(&mut run.command("")),
        &["data/images/deeper/0.safetensors", "--skip-unusable"],
    );
    assert_says(
        &run.finish("--skip-unusable"),
        &["data/images has no .safetensors files", "1 image(s)"],
    );

    std::os::unix::fs::symlink("unmounted", run.path("data/more"))?;
    assert_says(&fails(&mut run.command("")), &["data/more is a link that leads nowhere"]);
    std::fs::remove_file(run.path("data/more"))?;

    let latin_1 = run.path("data/videos").join(OsStr::from_bytes(b"caf\xe9.safetensors"));
    std::fs::rename(run.path("data/videos/0.safetensors"), latin_1)?;
    assert_says(&fails(&mut run.command("")), &["data/videos/caf", "not UTF-8"]);
    Ok(())
}

#[test]
fn an_image_goes_in_without_noise_after_the_noisy_channels() -> Result<()> {
    let run = image_to_video("--steps 1 --batch-size 1 --lr 0");
    let [latents, eps] = [0, 1].map(|seed| noise((3, 2, 2, 4), seed));
    let (image, tokens, text) = (noise((20, 2, 2, 4), 2), noise((7, 6), 3), noise((512, 10), 4));
    let sigma = Tensor::new(&[0.25f32], &Device::Cpu)?;
    let names = ["latents", "noise", "image_latents", "image_embeds", "prompt_embeds", "sigma"];
    let tensors = [&latents, &eps, &image, &tokens, &text, &sigma].map(Tensor::clone);
    save(&run.path("clips/0.safetensors"), None, names.into_iter().zip(tensors));
    run.finish("");

    let (wan, timestep) = (saved_model(&run)?, Tensor::new(&[250f32], &Device::Cpu)?);
    let (text, tokens) = (text.unsqueeze(0)?, tokens.unsqueeze(0)?);
    let (noisy, target) = (((&latents * 0.75)? + (&eps * 0.25)?)?, (&eps - &latents)?);
    let loss = |channels: [&Tensor; 2]| {
        let input = Tensor::cat(&channels, 0)?.unsqueeze(0)?;
        let flow = wan.forward_with_image(&input, &timestep, &text, Some(&tokens))?.get(0)?;
        anyhow::Ok(values(&(flow - &target)?.sqr()?.mean_all()?)[0])
    };
    let want = loss([&noisy, &image])?;
    assert_alike(&column(&run, "loss"), &[want]);
    assert!((loss([&image, &noisy])? / want - 1.).abs() > 1e-3);
    Ok(())
}

#[test]
fn a_clean_first_frame_has_no_noise_the_timestep_0_and_no_loss() -> Result<()> {
    let flags = "--steps 1 --batch-size 3 --micro-batch-size 2 --lr 0 --clean-first-frame";
    let run = variant(json!({"in_channels": 48, "out_channels": 48}), flags);
    let clips = [(3, 0.3), (3, 0.8), (1, 0.5)].map(|(frames, sigma)| {
        let seed = (sigma * 100.) as u64;
        let [latents, eps] = [seed, seed + 1].map(|seed| noise((48, frames, 2, 4), seed));
        let (text, stored) = (noise((2, 10), seed), Tensor::new(&[sigma], &Device::Cpu).unwrap());
        let names = ["latents", "noise", "prompt_embeds", "sigma"];
        let tensors = names.into_iter().zip([&latents, &eps, &text, &stored].map(Tensor::clone));
        save(&run.path(&format!("clips/{seed}.safetensors")), None, tensors);
        (frames, sigma, latents, eps, text)
    });
    run.finish("");

    let (wan, mut want) = (saved_model(&run)?, 0.);
    for (frames, sigma, latents, eps, text) in clips {
        // An image has nothing but a first frame, so that is noised.
        let clean = usize::from(frames > 1);
        let noisy = ((&latents * (1. - sigma))? + (&eps * sigma)?)?;
        let rest = |video: &Tensor| video.narrow(1, clean, frames - clean);
        let input = Tensor::cat(&[latents.narrow(1, 0, clean)?, rest(&noisy)?], 1)?;
        let by_token = (0..frames * 2).map(|at| if at < clean * 2 { 0. } else { sigma * 1e3 });
        let timesteps = Tensor::from_iter(by_token, &Device::Cpu)?.unsqueeze(0)?;
        let flow = wan.forward(&input.unsqueeze(0)?, &timesteps, &text.unsqueeze(0)?)?.get(0)?;
        want += values(&rest(&(flow - (eps - latents)?)?)?.sqr()?.mean_all()?)[0] / 3.;
    }
    assert_alike(&column(&run, "loss"), &[want]);
    Ok(())
}

#[test]
fn a_share_of_clean_first_frames_is_drawn_alike_on_every_mesh() {
    let losses = |flags: &str| {
        let run = variant(json!({"in_channels": 48, "out_channels": 48}), "--steps 1");
        let clip = [("latents", noise((48, 2, 2, 2), 0)), ("prompt_embeds", noise((2, 10), 0))];
        save(&run.path("clips/0.safetensors"), None, clip);
        run.finish(flags);
        column(&run, "loss")
    };
    let half = losses("--clean-first-frame 0.5");
    assert_alike(&losses("--clean-first-frame 0.5 --nproc 2 --micro-batch-size 4"), &half);
    assert!(half != losses("") && half != losses("--clean-first-frame"));
}

#[test]
fn timesteps_are_distributed_as_if_drawn_again_until_in_range() -> Result<()> {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    for (is_normal, shift, range) in
        [(false, 1., 0.0..1.), (false, 5., 0.875..1.), (true, 1., 0.0..1.), (true, 3., 0.2..0.9)]
    {
        let draws = std::iter::repeat_with(|| {
            let (u, v) = random.random::<(f64, f64)>();
            let normal = (-2. * u.ln()).sqrt() * (std::f64::consts::TAU * v).cos();
            let s = if is_normal { 1. / (1. + (-(0.5 + 1.3 * normal)).exp()) } else { u };
            shift * s / (1. + (shift - 1.) * s)
        });
        let draws = Vec::from_iter(draws.filter(|sigma| range.contains(sigma)).take(40_000));
        let base =
            if is_normal { Timesteps::logit_normal(0.5, 1.3)? } else { Timesteps::uniform() };
        let timesteps = base.shift(shift)?.within(range.clone())?;
        for share in [0., 0.05, 0.3, 0.5, 0.7, 0.95, 1.] {
            let level = timesteps.quantile(share);
            let below = draws.iter().filter(|sigma| **sigma < level).count() as f64 / 40_000.;
            assert!((below - share).abs() < 0.01, "{timesteps:?}: {below} are below {level}");
            assert!((range.start..=range.end).contains(&level));
        }
    }
    assert_fails(Timesteps::logit_normal(0., 0.01)?.within(0.9..1.), &["next to none"]);
    assert_fails(Timesteps::logit_normal(0., 0.), &["positive"]);
    assert_fails(Timesteps::uniform().shift(f64::NAN), &["positive"]);
    assert_fails(Timesteps::uniform().within(0.5..1.5), &["not a range"]);
    Ok(())
}

#[test]
fn the_flags_for_timesteps_decide_sigma() -> Result<()> {
    let flags = "--timestep-sampling logit-normal --logit-mean -1 --logit-std 2 --timestep-shift 3 \
                 --min-timestep 100 --max-timestep 900";
    let timesteps = Timesteps::logit_normal(-1., 2.)?.shift(3.)?.within(0.1..0.9)?;
    let sigma = timesteps.quantile(ChaCha8Rng::seed_from_u64(4).random::<f32>().into());
    let [drawn, stored] = [(); 2].map(|()| Run::new("wan", "--data clips --batch-size 1 --seed 4"));
    save_clips(&drawn.path("clips"), &[2]);
    drawn.finish(flags);
    let mut clip = read_weights(&drawn.path("clips"));
    clip.insert("sigma".into(), Tensor::new(&[sigma], &Device::Cpu)?);
    save(&stored.path("clips/0.safetensors"), None, clip);
    assert_says(&fails(&mut stored.command(flags)), &["its own `sigma`"]);
    stored.finish("");
    stored.assert_equals(&drawn);
    assert_says(
        &drawn.finish("--resume --accept-changes"),
        &["timestep-shift was 3.0 and is unset"],
    );
    Ok(())
}

#[test]
fn flags_for_clips_that_cannot_apply_are_refused() {
    for (case, flags, cause) in [
        ("wan", "--min-timestep 0.875", "write 875"),
        ("wan", "--max-timestep 1", "write 875"),
        ("wan", "--min-timestep 600 --max-timestep 500", "no timesteps from 600 to 500"),
        ("wan", "--logit-std 2", "need --timestep-sampling logit-normal"),
        ("wan", "--clean-first-frame", "TI2V"),
        ("wan", "--validate-every 2", "--validation-data"),
        ("wan", "--validation-data nowhere", "--validation-data: cannot train on nowhere"),
        ("llama-tied", "--timestep-shift 3", "are for a Wan"),
    ] {
        assert_says(&fails(&mut Run::new(case, flags).command("")), &[cause]);
    }
}

#[test]
fn bucketed_clips_train_alike_on_any_mesh_and_resume_exactly() {
    let run = |parts: &[&str]| {
        let flags = "--data clips --steps 6 --batch-size 3 --lr 1e-3 --timestep-shift 3 --resume";
        let run = Run::new("wan", flags);
        save_clips(&run.path("clips"), &[1, 3, 2, 1, 3, 3, 1, 2]);
        parts.iter().for_each(|flags| drop(run.finish(flags)));
        run
    };
    let unbroken = run(&["--nproc 2"]);
    run(&["--nproc 2 --steps 4", "--nproc 2"]).assert_equals(&unbroken);
    let want = column(&unbroken, "loss");
    assert_alike(&column(&run(&["--nproc 3 --steps 2", "--micro-batch-size 2"]), "loss"), &want);
    assert!((column(&run(&["--no-buckets --steps 1"]), "loss")[0] / want[0] - 1.).abs() > 1e-3);
    assert_says(
        &unbroken.finish("--no-buckets --accept-changes"),
        &["buckets was true and is unset"],
    );
}

#[test]
fn the_original_layout_with_a_musubi_cache_trains_as_diffusers_layout_with_plain_clips()
-> Result<()> {
    for (variant, channels, flags) in [
        ("t2v", 3, ""),
        ("i2v", 16, ""),
        ("a14b-i2v", 16, "--expert high --min-timestep 900"),
        ("ti2v", 48, "--clean-first-frame"),
    ] {
        let [original, diffusers] = ["original", "diffusers"].map(|layout| {
            let model = fixture("wan-variants").join(variant).join(layout);
            let common = "--nproc 2 --steps 3 --batch-size 3 --lr 1e-2 --timestep-shift 3";
            Run::new("wan", &format!("{common} {flags} --model {}", model.display()))
        });
        save_twins(&diffusers, channels)?;
        diffusers.finish("--data clips");
        original.finish(&format!("--data {}", diffusers.path("cache").display()));
        for key in ["loss", "grad_norm"] {
            assert_eq!(column(&original, key).len(), 3);
            assert_eq!(column(&original, key), column(&diffusers, key), "{variant}");
        }
    }
    Ok(())
}

#[test]
fn an_expert_is_trained_at_its_own_timesteps() {
    let model = fixture("wan-variants/a14b-t2v/original");
    let run = |flags: &str| {
        let run = Run::new("wan", &format!("--data clips --model {} {flags}", model.display()));
        save_clips(&run.path("clips"), &[1, 2]);
        (run.finish(""), column(&run, "loss"))
    };
    let (printed, losses) = run("--expert high");
    assert!(printed.contains("timesteps 875 to 1000") && !printed.contains("WARN"), "{printed}");
    let (printed, widened) = run("--expert high --min-timestep 0");
    assert_says(&printed, &["used only at timesteps 875 to 1000"]);
    assert_ne!(losses, widened);
    assert_says(&run("--expert low").0, &["timesteps 0 to 875"]);
}

#[test]
fn clips_that_would_be_left_out_are_refused_and_folders_add_up() -> Result<()> {
    let run = variant(json!({}), "--steps 0 --resume --accept-changes");
    save_twins(&run, 3)?;
    std::fs::remove_file(run.path("cache/videos/猫 runs_3_wan_te.safetensors"))?;
    assert_says(&fails(&mut run.command("--data cache")), &["no _wan_te", "--skip-unusable"]);

    let folder = Folder::with("wan");
    save_clips(&folder.path("clips/more"), &[1, 1]);
    assert_says(
        &fails(&mut folder.finetune("--steps 0")),
        &["2 file(s)", "clips/more/0.safetensors"],
    );
    // A run's own results and other models are no clips.
    for _ in 0..2 {
        let both = "--data clips --data clips/more --steps 1 --output clips/out --checkpoint-dir clips/run --resume";
        assert_says(&succeeds(&mut folder.finetune(both)), &["9 sample(s)"]);
    }
    assert_says(&succeeds(&mut folder.finetune("--steps 0 --skip-unusable")), &["7 sample(s)"]);
    assert_says(
        &fails(&mut folder.finetune("--skip-unusable --output clips")),
        &["folder of the clips"],
    );
    Ok(())
}

#[test]
fn the_text_of_a_released_width_is_padded_to_the_length_that_wan_was_trained_with() -> Result<()> {
    let results = [7, 16].map(|tokens| {
        let run = variant(json!({"text_dim": 4096, "text_len": 16}), "--steps 1 --batch-size 1");
        let text = noise((7, 4096), 1).pad_with_zeros(0, 0, tokens - 7).unwrap();
        save(
            &run.path("clips/0.safetensors"),
            None,
            [("latents", noise((3, 1, 2, 4), 0)), ("prompt_embeds", text)],
        );
        run.finish("");
        run.result()
    });
    assert!(results[0] == results[1]);
    Ok(())
}
