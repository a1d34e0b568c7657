//! What `finetune` writes keeps what was learned, and harms neither an input nor an earlier result.

use std::os::unix::fs::{PermissionsExt, symlink};

use anyhow::Result;
use candle_core::{DType, Tensor};
use rustix::process::Signal;

use crate::run::Started;
use crate::support::*;
use crate::toy::{assert_same_files, names_in};

const WEIGHTS: &str = "out/model.safetensors";

/// The weights of a folder, in the order of their names.
fn flat(folder: &Folder, name: &str) -> Vec<f64> {
    let weights = std::collections::BTreeMap::from_iter(read_weights(&folder.path(name)));
    weights.values().flat_map(values).collect()
}

#[test]
fn an_export_in_16_bits_keeps_small_updates_and_a_conversion_rounds_alike() {
    for flags in ["", "--lora-rank 4 --lora-merge --lr 2e-4", "--param-dtype bf16"] {
        let folder = Folder::with("llama-indexed");
        let run = |more: &str| succeeds(&mut folder.finetune(&format!("--steps 5 {flags} {more}")));
        run("--output exact --save-dtype f32 --no-dither");
        run("--output out --checkpoint-dir run --nproc 2");
        let [before, exact, saved] = ["model", "exact", "out"].map(|name| flat(&folder, name));
        // The share of the exact update that the file has. Rounding to the nearest keeps under half.
        let along = |after: &[f64]| -> f64 {
            let term = |at: usize| (after[at] - before[at]) * (exact[at] - before[at]).signum();
            (0..before.len()).filter(|at| exact[*at] != before[*at]).map(term).sum()
        };
        let kept = along(&saved) / along(&exact);
        assert!((0.85..1.15).contains(&kept), "{flags}: {kept}");
        assert!(
            read_weights(&folder.path("out")).values().all(|weight| weight.dtype() == DType::BF16)
        );
        succeeds(&mut folder.run("candle-fsdp-checkpoint", "convert run converted --base model"));
        assert_eq!(flat(&folder, "converted"), saved, "{flags}");
    }
}

#[test]
fn bf16_is_dithered_unless_that_is_turned_off_and_a_resume_follows_its_checkpoint() {
    let folder = Folder::with("llama-indexed");
    let run = |flags: &str| succeeds(&mut folder.finetune(&format!("--param-dtype bf16 {flags}")));
    folder.write("run.toml", "dither = false");
    for (flags, is_dithered) in [
        ("", true),
        ("--no-dither", false),
        ("--config run.toml", false),
        ("--config run.toml --dither", true),
    ] {
        run(&format!("--steps 0 --output start --save-dtype f32 {flags}"));
        assert_eq!(flat(&folder, "start") != flat(&folder, "model"), is_dithered, "{flags}");
    }
    for (at, [first, second]) in [["--no-dither", ""], ["", "--no-dither"]].into_iter().enumerate()
    {
        run(&format!("--steps 4 --output unbroken {first}"));
        run(&format!("--steps 2 --checkpoint-dir run-{at} {first}"));
        run(&format!("--steps 4 --checkpoint-dir run-{at} --resume --output resumed {second}"));
        assert_eq!(flat(&folder, "resumed"), flat(&folder, "unbroken"));
    }
}

#[test]
fn another_model_is_refused_and_an_earlier_result_is_kept() -> Result<()> {
    let folder = Folder::with("llama-tied");
    copy_folder(&fixture("moe/model"), &folder.path("out"));
    std::fs::set_permissions(folder.path(WEIGHTS), PermissionsExt::from_mode(0o600))?;
    let run = |flags: &str| folder.finetune(&format!("--steps 1 --output out {flags}"));
    let refused = fails(&mut run(""));
    assert!(refused.contains("`--overwrite`") && !refused.contains("step 1"), "{refused}");
    assert_eq!(folder.bytes(WEIGHTS), std::fs::read(fixture("moe/model/model.safetensors"))?);

    succeeds(&mut run("--overwrite"));
    let (first, names) = (folder.bytes(WEIGHTS), names_in(&folder.path("out")));
    succeeds(&mut run("--metrics metrics"));
    assert_eq!(names_in(&folder.path("out")), names);
    assert_says(&succeeds(&mut run("--lr 1e-2")), &["end in .old"]);
    assert!(folder.bytes("out/model.safetensors.old") == first && folder.bytes(WEIGHTS) != first);
    assert!(!folder.read("out/finetune.toml.old").contains("\nlr ="));
    assert_eq!(folder.path(WEIGHTS).metadata()?.permissions().mode() & 0o777, 0o600);

    // A result whose header has no mark is known by its settings.
    folder.change_tensors(WEIGHTS, |_| ());
    assert_says(&succeeds(&mut run("--max-file-size 0.03")), &["end in .old-2"]);
    let part = folder.path("out/model-00001-of-00002.safetensors");
    assert_eq!(part.metadata()?.permissions().mode() & 0o777, 0o600);
    Ok(())
}

#[test]
fn an_adapter_sets_a_whole_model_and_an_old_average_aside() {
    let folder = Folder::with("llama-tied");
    succeeds(&mut folder.finetune("--steps 1 --output out --ema-decay 0.5"));
    copy_folder(&folder.path("out/ema"), &folder.path("average"));
    assert_says(&fails(&mut folder.finetune("--model out/ema --output out")), &["would displace"]);
    succeeds(&mut folder.finetune("--steps 1 --output out --lora-rank 2"));
    let mut names = names_in(&folder.path("out"));
    names.retain(|name| !name.ends_with(".old"));
    assert_eq!(
        names,
        [
            "README.md",
            "adapter_config.json",
            "adapter_model.safetensors",
            "finetune.toml",
            "generation_config.json"
        ]
    );
    assert_same_files(&folder.path("out/ema.old"), &folder.path("average"));
}

#[test]
fn no_output_is_an_input() -> Result<()> {
    let folder = Folder::with("llama-tied");
    copy_folder(&folder.path("model"), &folder.path("store"));
    std::fs::create_dir(folder.path("linked"))?;
    for name in names_in(&folder.path("store")) {
        symlink(format!("../store/{name}"), folder.path("linked").join(&name))?;
    }
    std::fs::hard_link(folder.path("rows.safetensors"), folder.path("twin"))?;
    folder.write("run.toml", "steps = 1");
    folder.write("data/model.safetensors", folder.bytes("rows.safetensors"));
    for (flags, cause) in [
        ("--output model/new/.. --overwrite", "the original model"),
        ("--model linked --output store --overwrite", "the original model"),
        ("--data data/model.safetensors --output data --overwrite", "the input"),
        ("--metrics rows.safetensors", "the run reads"),
        ("--timeline twin", "the run reads"),
        ("--timeline model/new/../model.safetensors", "the run reads"),
        ("--config run.toml --metrics run.toml", "the run reads"),
        ("--output out --metrics out/config.json", "one of the files of --output"),
        ("--metrics log --timeline ./log", "are both"),
    ] {
        assert_says(&fails(&mut folder.finetune(flags)), &[cause]);
    }
    for copy in ["model", "store"] {
        assert_same_files(&folder.path(copy), &fixture("llama-tied/model"));
    }
    assert_eq!(
        folder.bytes("rows.safetensors"),
        std::fs::read(fixture("llama-tied/rows.safetensors"))?
    );
    Ok(())
}

#[test]
fn a_second_job_is_kept_out_and_a_removed_folder_is_made_again() {
    let folder = Folder::with("llama-tied");
    let mut job = Started::new(
        &mut folder.finetune("--steps 1000 --batch-size 1 --output out --metrics metrics.jsonl"),
        &folder.path(""),
    );
    job.wait_for_step(1);
    job.signal_all(Signal::STOP);
    assert_says(&fails(&mut folder.finetune("--output out")), &["another job"]);
    std::fs::remove_dir_all(folder.path("out")).unwrap();
    job.signal_all(Signal::CONT);
    assert!(job.end().0.success() && folder.path(WEIGHTS).exists());
}

#[test]
fn weights_that_overflow_f16_are_refused_and_kept_in_f32() {
    let folder = Folder::with("llama-tied");
    folder.change_tensors("model/model.safetensors", |all| {
        let name = "model.norm.weight";
        all.insert(name.into(), (Tensor::ones_like(&all[name]).unwrap() * 1e5).unwrap());
    });
    let printed = fails(&mut folder.finetune("--steps 1 --nproc 2 --output out --save-dtype f16"));
    assert_says(
        &printed,
        &["`model.norm.weight`", "overflows f16", "`--save-dtype`", "out/interrupted"],
    );
    assert!(
        !folder.path(WEIGHTS).exists()
            && flat(&folder, "out/interrupted").iter().all(|value| value.is_finite())
    );
}

#[test]
fn a_run_with_nowhere_to_save_says_so_and_gets_a_folder_if_it_lasts() {
    let folder = Folder::with("llama-tied");
    let before = names_in(&folder.path(""));
    assert_says(&succeeds(&mut folder.finetune("--steps 2")), &["nothing is saved"]);
    assert!(!succeeds(&mut folder.finetune("--steps 2 --no-output")).contains("saved"));
    assert_eq!(names_in(&folder.path("")), before);
    succeeds(&mut folder.finetune("--steps 2 --nproc 2 --output named"));
    for name in ["finetuned", "finetuned-2"] {
        assert_says(
            &succeeds(&mut folder.finetune("--steps 2 --nproc 2 --output-after-minutes 0")),
            &[&format!("saved in {name}\n")],
        );
        assert_eq!(flat(&folder, name), flat(&folder, "named"));
    }
}

#[test]
fn an_adapter_of_weights_that_were_drawn_names_no_base() {
    let folder = Folder::with("llama-tied");
    for (name, flags, base) in [("drawn", "--random-init", None), ("loaded", "", Some("model"))] {
        succeeds(
            &mut folder
                .finetune(&format!("--steps 1 --lora-rank 2 --checkpoint-dir {name} {flags}")),
        );
        succeeds(
            &mut folder
                .run("candle-fsdp-checkpoint", &format!("convert {name} {name}/adapter --adapter")),
        );
        assert_eq!(read_json(&folder.path(name).join("adapter/adapter_config.json"))["base_model_name_or_path"].as_str(), base);
    }
}

#[test]
fn warnings_are_printed_with_another_filter_and_with_no_subscriber() {
    let folder = Folder::with("llama-tied");
    succeeds(&mut folder.finetune("--steps 1 --output out --checkpoint-dir run"));
    let mut again = folder.finetune("--steps 1 --lr 1e-2 --output out");
    assert_says(&succeeds(again.env("RUST_LOG", "myapp=debug")), &["end in .old"]);
    assert_says(
        &succeeds(&mut folder.run("candle-fsdp-checkpoint", "convert run out")),
        &["warning: ", "end in .old-2"],
    );
}
