//! Wan's layouts and LoRA spellings, in and out. `benches/check_wan_files.py` loads the outputs in diffusers.

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_fsdp::checkpoint::Adapters;
use candle_fsdp::{Export, Lora, Mesh, ShardConfig, Source, World};
use candle_fsdp_models::wan;
use serde_json::json;

use crate::support::*;
use crate::toy::{assert_same_files, names_in};
use crate::wan_variants::{Tensors, WEIGHTS, build, predict, read_tensors, variant};

fn finetune(folder: &Path, model: &Path, flags: &str) -> Command {
    let mut command = program("finetune");
    command.current_dir(folder).arg("--model").arg(model).arg("--data").arg(fixture("wan/clips"));
    command
        .args("--nproc 2 --batch-size 7 --no-shuffle --lr 1e-2".split(' '))
        .args(flags.split(' '));
    command
}

fn convert(folder: &Path, arguments: &str) {
    let mut command = program("candle-fsdp-checkpoint");
    succeeds(command.current_dir(folder).arg("convert").args(arguments.split(' ')));
}

fn losses(path: &Path) -> Vec<f64> {
    read_lines(path).iter().map(|line| line["loss"].as_f64().unwrap()).collect()
}

fn sorted_names(tensors: &Tensors) -> Vec<&String> {
    let mut names: Vec<_> = tensors.keys().collect();
    names.sort();
    names
}

#[track_caller]
fn assert_same_tensors(got: &Path, want: &Path, limit: f64) {
    let (got, want) = (read_tensors(got), read_tensors(want));
    assert_eq!(sorted_names(&got), sorted_names(&want));
    want.iter().for_each(|(name, want)| assert_close(&got[name], want, limit, name));
}

fn save_changed(from: &Path, to: &Path, change: impl FnOnce(&mut Tensors)) {
    let mut tensors = read_tensors(from);
    change(&mut tensors);
    candle_core::safetensors::save(&tensors, to).unwrap();
}

#[test]
fn the_original_layout_is_exported_as_it_came() -> Result<()> {
    let (folder, original) = (tempfile::tempdir()?, variant("i2v/original"));
    on_mesh(3, 3, |mesh| {
        let opened = wan::open(Source::new(&original), None, mesh.all())?;
        let model = build(&opened, mesh, ShardConfig::new())?;
        Export::like(&opened.0, folder.path().join("whole"))?.save(&model)?;
        let split = folder.path().join("split");
        Export::like(&opened.0, &split)?.max_file_size(9000).asynchronous()?.save(&model)?;
        mesh.all().barrier()?;
        let again =
            build(&wan::open(Source::new(&split), None, mesh.all())?, mesh, ShardConfig::new())?;
        let run = read_tensors(&variant("i2v/run.safetensors"));
        assert_close(&predict(&again, &run)?, &run["prediction"], 1e-5, "from split files");
        let part = Source::new(split.join(&names_in(&split)[1]));
        assert_fails(wan::open(part, None, mesh.all()), &["one of several"]);
        Ok(())
    })?;
    assert_same_tensors(&folder.path().join("whole").join(WEIGHTS), &original.join(WEIGHTS), 0.);
    assert_eq!(
        read_json(&folder.path().join("whole/config.json")),
        read_json(&original.join("config.json"))
    );
    Ok(())
}

#[test]
fn a_repack_with_no_config_trains_as_its_folder_does_and_comes_out_as_one_file() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let at = |name: &str| folder.path().join(name);
    let run =
        |model: &str, flags: &str| succeeds(&mut finetune(folder.path(), model.as_ref(), flags));
    let config = json!({
        "model_type": "t2v", "dim": 256, "num_heads": 2, "num_layers": 1, "ffn_dim": 5, "freq_dim": 6,
        "in_dim": 3, "out_dim": 3, "text_dim": 10, "patch_size": [1, 2, 1],
    });
    std::fs::create_dir(at("sizes"))?;
    std::fs::write(at("sizes/config.json"), config.to_string())?;
    run("sizes", "--random-init --steps 0 --output original");
    let repack = |from: &str, to: &str| {
        save_changed(&at(from).join(WEIGHTS), &at(to), |tensors| {
            *tensors = tensors
                .drain()
                .map(|(name, value)| (format!("model.diffusion_model.{name}"), value))
                .collect();
        })
    };
    repack("original", "wan.safetensors");

    let lora = "--steps 2 --batch-size 2 --lora-rank 2 --lora-merge";
    run("original", &format!("{lora} --metrics folder.jsonl --output merged"));
    run(
        "wan.safetensors",
        &format!("{lora} --metrics file.jsonl --output out --checkpoint-dir run"),
    );
    assert_eq!(losses(&at("file.jsonl")), losses(&at("folder.jsonl")));
    repack("merged", "want.safetensors");
    assert_same_tensors(&at("out/wan.safetensors"), &at("want.safetensors"), 0.);
    assert!(!at("out/config.json").exists());

    convert(folder.path(), "run converted --base wan.safetensors");
    assert_eq!(names_in(&at("converted")), ["wan.safetensors"]);
    assert_same_tensors(&at("converted/wan.safetensors"), &at("want.safetensors"), 0.);
    let over_itself = fails(&mut finetune(
        folder.path(),
        ".".as_ref(),
        "--model-file wan.safetensors --output .",
    ));
    assert_says(&over_itself, &["would overwrite the original"]);
    Ok(())
}

#[test]
fn an_export_of_one_file_replaces_only_an_earlier_export() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let at = |name: &str| folder.path().join(name);
    for name in ["download", "stock"] {
        copy_folder(&variant("t2v/original"), &at(name));
        std::fs::rename(at(name).join(WEIGHTS), at(name).join("wan.safetensors"))?;
    }
    let command = |from: &str, flags: &str| {
        finetune(folder.path(), &at(from).join("wan.safetensors"), &format!("--steps 1 {flags}"))
    };
    let refusal = ["stock/wan.safetensors", "not an earlier export"];
    let printed = fails(&mut command("download", "--output stock"));
    assert_says(&printed, &refusal);
    assert!(!printed.contains("step 1/1"), "{printed}");

    succeeds(&mut command("download", "--output out --checkpoint-dir run"));
    let first = std::fs::read(at("out/wan.safetensors"))?;
    succeeds(&mut command("download", "--output out"));
    assert!(first == std::fs::read(at("out/wan.safetensors"))?);
    let mut converter = program("candle-fsdp-checkpoint");
    converter.current_dir(folder.path()).args(["convert", "run", "stock"]);
    assert_says(&fails(&mut converter), &refusal);
    assert_same_files(&at("stock"), &at("download"));

    std::fs::remove_file(at("download/wan.safetensors"))?;
    std::os::unix::fs::symlink(at("out/wan.safetensors"), at("download/wan.safetensors"))?;
    assert_says(&fails(&mut command("download", "--output out")), &["is the original model"]);
    Ok(())
}

#[test]
fn an_expert_is_not_saved_over_the_other_or_above_both() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for name in ["high_noise_model", "low_noise_model"] {
        copy_folder(
            &variant("a14b-t2v/original").join(name),
            &folder.path().join("a14b").join(name),
        );
    }
    let command = |output: &str| {
        finetune(
            folder.path(),
            "a14b".as_ref(),
            &format!("--expert high --steps 0 --output {output}"),
        )
    };
    for (output, cause) in [
        ("a14b", "it has A14B's high_noise_model/"),
        ("a14b/low_noise_model", "named after the low-noise model"),
        ("pipeline/transformer_2/", "named after the low-noise model"),
    ] {
        assert_says(&fails(&mut command(output)), &[cause]);
    }
    succeeds(&mut command("tuned/high_noise_model"));
    Ok(())
}

#[test]
fn files_that_cannot_be_trained_are_refused_with_the_cause() -> Result<()> {
    let (folder, world) = (tempfile::tempdir()?, World::single()?);
    let (original, file) = (variant("t2v/original"), folder.path().join("wan.safetensors"));
    let open = || wan::open(Source::new(&file), None, &world);
    assert_fails(open(), &["there is no file"]);
    for (added, removed, cause) in [
        ("blocks.0.ffn.0.scale_weight", "", "not in fp8"),
        ("blocks.0.ffn.0.weight_scale", "", "not in fp8"),
        (
            "vace_patch_embedding.weight",
            "",
            "`vace_patch_embedding.weight`, so it is a kind of Wan",
        ),
        ("head.head.bias", "patch_embedding.weight", "no Wan transformer"),
        ("head.head.bias", "head.head.weight", "no `head.head.weight`"),
        ("head.head.bias", "", "width of 12 is not whole heads of 128"),
    ] {
        save_changed(&original.join(WEIGHTS), &file, |tensors| {
            tensors.insert(added.into(), noise(1, 0));
            tensors.remove(removed);
        });
        assert_fails(open(), &["wan.safetensors", cause]);
    }
    for (key, value, cause) in [
        ("num_layers", json!(2), "`num_layers` is 2 in its config.json, but 1 in its weights"),
        ("num_heads", json!(5), "must divide `dim`"),
        ("model_type", json!("vace"), "`model_type` is \"vace\""),
        ("window_size", json!([4, 4]), "`window_size`"),
    ] {
        let mut config = read_json(&original.join("config.json"));
        config[key] = value;
        std::fs::write(folder.path().join("config.json"), config.to_string())?;
        assert_fails(open(), &[cause]);
    }
    Ok(())
}

#[test]
fn a_scaled_fp8_file_under_wans_own_names_loads() -> Result<()> {
    let (folder, world) = (tempfile::tempdir()?, World::single()?);
    let (original, file) = (variant("t2v/original"), folder.path().join("wan.safetensors"));
    std::fs::copy(original.join("config.json"), folder.path().join("config.json"))?;
    let codes = (&read_tensors(&original.join(WEIGHTS))["blocks.0.ffn.0.weight"] * 64.)?
        .to_dtype(DType::F8E4M3)?;
    save_changed(&original.join(WEIGHTS), &file, |tensors| {
        tensors.insert("blocks.0.ffn.0.weight".into(), codes.clone());
        let scale = Tensor::new(1f32 / 64., &candle_core::Device::Cpu).unwrap();
        tensors.extend(
            ["scale_weight", "scale_input"]
                .map(|name| (format!("blocks.0.ffn.0.{name}"), scale.clone())),
        );
        tensors.insert("scaled_fp8".into(), noise(2, 0).to_dtype(DType::F8E4M3).unwrap());
    });
    let opened = wan::open(Source::new(&file), None, &world)?;
    let model = build(
        &opened,
        &Mesh::sharded(&world)?,
        ShardConfig::new().lora(candle_fsdp::Lora::new(2)),
    )?;
    let want = (codes.to_dtype(DType::F32)? / 64.)?;
    assert_eq!(values(&model.full_tensor("blocks.0.ffn.net.0.proj.weight")?), values(&want));
    Ok(())
}

#[test]
fn a_lora_in_any_spelling_predicts_what_peft_does_and_is_saved_for_comfyui() -> Result<()> {
    let (run, loras) = (read_tensors(&variant("i2v/run.safetensors")), variant("i2v/lora"));
    let want = &read_tensors(&loras.join("run.safetensors"))["prediction"];
    assert!(distance(want, &run["prediction"]) > 1.);
    for (spelling, layout, alpha) in [
        ("peft", "original", 5.),
        ("diffusers", "original", 5.),
        ("kohya.safetensors", "diffusers", 5.),
        ("comfyui.safetensors", "diffusers", 2.),
        ("diffsynth.safetensors", "original", 2.),
    ] {
        let folder = tempfile::tempdir()?;
        on_mesh(2, 2, |mesh| {
            let opened = wan::open(Source::new(variant("i2v").join(layout)), None, mesh.all())?;
            let open = || Adapters::open(Source::new(loras.join(spelling)), &opened.0);
            let adapters = open()?;
            assert_eq!((adapters.rank(), adapters.alpha()), (2, alpha));
            let model = build(&opened, mesh, ShardConfig::new().lora(adapters.lora()))?;
            adapters.load(&model)?;
            assert_close(&predict(&model, &run)?, want, 1e-5, spelling);
            Export::like(&opened.0, folder.path())?.save_adapter(&model)?;

            let other = build(&opened, mesh, ShardConfig::new().lora(Lora::new(2).alpha(3.)))?;
            assert_fails(open()?.load(&other), &["the model's are 2 and 3"]);
            Ok(())
        })?;
        let saved = folder.path().join("comfyui_lora.safetensors");
        assert_same_tensors(&saved, &loras.join("comfyui.safetensors"), 1e-6);
        if alpha == 5. {
            let [got, want] =
                [folder.path().join("musubi_lora.safetensors"), loras.join("kohya.safetensors")]
                    .map(|path| read_tensors(&path));
            assert_eq!(sorted_names(&got), sorted_names(&want));
            want.iter().for_each(|(name, want)| assert_close(&got[name], want, 1e-6, name));
        }
    }
    Ok(())
}

#[test]
fn an_alpha_is_stated_or_given_and_is_never_assumed_for_peft() -> Result<()> {
    let (folder, world) = (tempfile::tempdir()?, World::single()?);
    let (base, _) = wan::open(Source::new(variant("i2v/original")), None, &world)?;
    let loras = variant("i2v/lora");
    let bare = folder.path().join("adapter_model.safetensors");
    std::fs::copy(loras.join("peft/adapter_model.safetensors"), &bare)?;
    assert_fails(Adapters::open(Source::new(&bare), &base), &["adapter_config.json"]);

    let finetrainers = folder.path().join("finetrainers.safetensors");
    let config =
        json!({"r": 2, "lora_alpha": 6, "init_lora_weights": true, "target_modules": ".*"});
    let metadata = HashMap::from([("lora_config".to_owned(), format!("{config:#}"))]);
    let tensors = read_tensors(&loras.join("diffusers/pytorch_lora_weights.safetensors"));
    safetensors::serialize_to_file(tensors, Some(metadata), &finetrainers)?;
    for (file, alpha) in [
        (bare, 9.),
        (loras.join("diffsynth.safetensors"), 9.),
        (loras.join("peft"), 5.),
        (finetrainers, 6.),
    ] {
        assert_eq!(Adapters::open_with_alpha(Source::new(file), &base, 9.)?.alpha(), alpha);
    }
    Ok(())
}

#[test]
fn a_lora_that_would_not_compute_the_same_is_refused() -> Result<()> {
    let (folder, world) = (tempfile::tempdir()?, World::single()?);
    let (base, _) = wan::open(Source::new(variant("i2v/original")), None, &world)?;
    let (file, layer) = (folder.path().join("lora.safetensors"), "lora_unet_blocks_1_ffn_0");
    let zeros = |shape: &[usize]| Tensor::zeros(shape, DType::F32, &Device::Cpu).unwrap();
    for (name, shape, cause) in [
        (format!("{layer}.lora_up.weight"), &[7, 3][..], "are [2, 12] and [7, 3]"),
        (format!("{layer}.dora_scale"), &[7], "dora_scale` is neither"),
        (format!("{layer}.lora_A.weight"), &[2, 12], "under two names"),
        ("diffusion_model.head.head.lora_A.weight".into(), &[2, 12], "`proj_out` lacks one"),
        ("lora_unet_double_blocks_0_qkv.alpha".into(), &[], "no layer of this model"),
    ] {
        save_changed(&variant("i2v/lora/kohya.safetensors"), &file, |tensors| {
            tensors.insert(name, zeros(shape));
        });
        assert_fails(Adapters::open(Source::new(&file), &base), &["lora.safetensors", cause]);
    }
    save_changed(&variant("i2v/lora/kohya.safetensors"), &file, |tensors| {
        tensors.insert(format!("{layer}.alpha"), Tensor::new(f32::NAN, &Device::Cpu).unwrap());
    });
    assert_fails(Adapters::open(Source::new(&file), &base), &["the alpha of", "is NaN"]);
    Ok(())
}

#[test]
fn finetune_goes_on_from_each_file_that_it_wrote_and_the_converter_writes_the_same() -> Result<()> {
    let (folder, model) = (tempfile::tempdir()?, variant("t2v/original"));
    let at = |name: &str| folder.path().join(name);
    let command = |flags: &str| finetune(folder.path(), &model, flags);
    let lora = "--lora-rank 3 --lora-alpha 7 --lora-target *.to_q,*.net.2,proj_out --checkpoint-dir run --metrics first";
    succeeds(&mut command(&format!("{lora} --steps 2 --output out")));
    convert(folder.path(), "run converted --adapter");
    for name in names_in(&at("converted")).iter().filter(|name| name.ends_with(".safetensors")) {
        assert_same_tensors(&at("converted").join(name), &at("out").join(name), 0.);
    }
    assert_eq!(names_in(&at("converted")).len(), 6, "four files of tensors, a config and a card");
    // A base in the other layout has the same weights, and the run's layout comes out.
    convert(folder.path(), &format!("run a --base {}", model.display()));
    convert(folder.path(), &format!("run b --base {}", variant("t2v/diffusers").display()));
    assert_same_files(&at("a"), &at("b"));
    assert!(read_weights(&at("b")).contains_key("head.head.weight"));

    succeeds(&mut command(&format!("{lora} --steps 3 --resume")));
    let first = losses(&at("first"));
    assert!((first[2] / first[0] - 1.).abs() > 1e-3);
    for file in [
        "",
        "comfyui_lora.safetensors",
        "musubi_lora.safetensors",
        "pytorch_lora_weights.safetensors",
    ] {
        succeeds(&mut command(&format!("--lora-init out/{file} --steps 1 --metrics {file}.jsonl")));
        let loss = losses(&at(&format!("{file}.jsonl")))[0];
        assert!((loss / first[2] - 1.).abs() < 1e-6, "{file}: {loss}, against {first:?}");
    }
    assert_says(&fails(&mut command("--lora-init out --lora-rank 4")), &["rank 3 and alpha 7"]);
    for (flags, cause) in [
        ("--lora-init out/comfyui_lora.safetensors --lora-alpha 7", "rank 3 and alpha 3"),
        ("--lora-init out --output out", "which is the input"),
        ("--lora-init out/comfyui_lora.safetensors --output ./out", "which is the input"),
    ] {
        assert_says(&fails(&mut command(flags)), &[cause]);
    }

    std::fs::remove_file(at("out/adapter_config.json"))?;
    assert_says(&fails(&mut command("--lora-init out")), &["--lora-alpha"]);
    let given = "--lora-init out --lora-alpha 7 --steps 1 --metrics given";
    assert_says(&succeeds(&mut command(given)), &["rank 3 and alpha 7"]);
    assert!((losses(&at("given"))[0] / first[2] - 1.).abs() < 1e-6);
    Ok(())
}

#[test]
fn wrappers_and_wan_funs_spelling_make_no_difference() -> Result<()> {
    let folder = Folder::with("wan");
    copy_folder(&variant("t2v/original"), &folder.path("original"));
    let lora = "--model original --lora-rank 2 --lr 1e-1 --steps 1 --output out";
    succeeds(&mut folder.finetune(lora));
    let flags = "--model original --lora-init out/musubi_lora.safetensors --steps 1";
    let want = folder.losses(flags);
    let rename = |file: &str, rename: fn(&str) -> String| {
        folder.change_tensors(file, |all| {
            *all = all.drain().map(|(name, tensor)| (rename(&name), tensor)).collect()
        })
    };
    rename("out/musubi_lora.safetensors", |name| name.replace("lora_unet_", "lora_unet__"));
    rename(&format!("original/{WEIGHTS}"), |name| {
        format!(
            "module._orig_mod.{}",
            name.replace(".self_attn", "._checkpoint_wrapped_module.self_attn")
        )
    });
    assert_eq!(folder.losses(flags), want);
    Ok(())
}

#[test]
fn a_repack_keeps_its_other_models_and_an_unknown_kind_is_refused_beside_a_config() -> Result<()> {
    let folder = Folder::with("wan");
    copy_folder(&variant("t2v/original"), &folder.path("repack"));
    std::fs::rename(folder.path("repack").join(WEIGHTS), folder.path("repack/all.safetensors"))?;
    let others = [
        ("vae.scale", noise((3, 5), 0).to_dtype(DType::F16)?),
        ("text_encoders.ids", Tensor::new(&[7u8], &Device::Cpu)?),
    ];
    folder.change_tensors("repack/all.safetensors", |all| {
        *all = all
            .drain()
            .map(|(name, tensor)| (format!("model.diffusion_model.{name}"), tensor))
            .collect();
        all.extend(others.clone().map(|(name, tensor)| (name.to_owned(), tensor)));
    });
    succeeds(&mut folder.finetune(
        "--model repack/all.safetensors --nproc 2 --steps 1 --output out --checkpoint-dir run",
    ));
    succeeds(
        &mut folder
            .run("candle-fsdp-checkpoint", "convert run converted --base repack/all.safetensors"),
    );
    for saved in ["out", "converted"].map(|name| read_weights(&folder.path(name))) {
        assert_eq!(saved.len(), read_weights(&folder.path("repack")).len());
        others.iter().for_each(|(name, want)| assert_close(&saved[*name], want, 0., name));
    }
    folder.change_tensors("repack/all.safetensors", |all| {
        all.insert("model.diffusion_model.img_emb.emb_pos".into(), noise(3, 0));
    });
    let flags = "--model repack/all.safetensors --allow-unused";
    assert_says(&fails(&mut folder.finetune(flags)), &["img_emb.emb_pos", "not implemented"]);
    Ok(())
}

#[test]
fn an_exported_expert_says_which_it_is_and_is_not_saved_over_the_other() -> Result<()> {
    let folder = Folder::with("wan");
    let run = |flags: &str| {
        let both = variant("a14b-t2v/original");
        folder.finetune(&format!("--model {} --steps 1 {flags}", both.display()))
    };
    succeeds(&mut run("--expert high --output tuned --checkpoint-dir run"));
    let convert = |to: &str| folder.run("candle-fsdp-checkpoint", &format!("convert run {to}"));
    succeeds(&mut convert("converted"));
    for model in ["tuned", "converted"] {
        assert_says(&succeeds(&mut run(&format!("--model {model}"))), &["timesteps 875 to 1000"]);
    }
    assert_says(&fails(&mut run("--model tuned --expert low")), &["needs `--expert high`"]);
    assert_says(
        &fails(&mut run("--expert low --output tuned --overwrite")),
        &["`wan_expert` is high"],
    );
    for name in ["transformer_2", "Wan2.2-low-noise", "A14B_v2_LOW"] {
        assert_says(&fails(&mut convert(name)), &["named after the low-noise model"]);
    }
    let world = World::single()?;
    let (files, _) = wan::open(Source::new(folder.path("tuned")), None, &world)?;
    assert_fails(
        Export::like(&files, folder.path("low_noise_model")),
        &["named after the low-noise"],
    );
    Ok(())
}
