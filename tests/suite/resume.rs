//! `finetune --resume`, after a run that ended by itself.

use std::io::Write;

use candle_fsdp::checkpoint::Checkpoints;

use crate::run::Run;
use crate::support::*;
use crate::toy::names_in;

#[test]
fn a_resumed_run_equals_an_unbroken_one_to_the_bit() {
    let cases = [
        (
            "wan",
            "--nproc 2 --lr 1e-2 --batch-size 3 --warmup-steps 4 --param-group *.bias,lr=1e-3 --ema-decay 0.5",
        ),
        ("llama-indexed", "--nproc 2 --lr 1e-2 --batch-size 3 --lora-rank 2 --no-sync"),
        // The scale is still falling at the checkpoint.
        (
            "llama-tied",
            "--nproc 3 --lr 1e-2 --batch-size 5 --param-dtype f16 --loss-scale 2097152 --async-checkpoints",
        ),
    ];
    for (case, flags) in cases {
        let [unbroken, resumed] = [(); 2].map(|()| Run::new(case, flags));
        unbroken.finish("--steps 8");
        assert_says(&resumed.finish("--steps 2 --resume"), &["starts afresh"]);
        let printed = resumed.finish("--steps 8 --resume");
        assert!(
            printed.contains("resuming after step 2") && !printed.contains("settings differ"),
            "{printed}"
        );
        resumed.assert_equals(&unbroken);
        let skipped =
            Vec::from_iter(unbroken.result().0.iter().map(|line| line["skipped"] == true));
        assert_eq!([skipped[0], skipped[7]], [flags.contains("f16"), false]);
    }
}

#[test]
fn a_damaged_checkpoint_is_passed_over_and_its_metrics_are_dropped() {
    let run = Run::new(
        "llama-tied",
        "--nproc 2 --steps 7 --batch-size 2 --checkpoint-every 2 --keep-checkpoints 2",
    );
    run.finish("");
    let (want, saved) = (run.result(), run.saved());
    assert!(saved.len() == 2 && saved[0].ends_with('6') && saved[1].ends_with('7'), "{saved:?}");
    let damage = |name: &String| {
        let files =
            run.path("saved").join(name).read_dir().unwrap().map(|entry| entry.unwrap().path());
        let largest = files.max_by_key(|path| path.metadata().unwrap().len()).unwrap();
        std::fs::write(largest, "cut").unwrap();
    };
    damage(&saved[1]);
    let mut metrics =
        std::fs::File::options().append(true).open(run.path("metrics.jsonl")).unwrap();
    metrics.write_all(b"{\"step\":8,\"lo").unwrap();
    assert_says(&run.finish("--resume"), &["damaged", "resuming after step 6"]);
    assert!(run.result() == want);

    saved.iter().for_each(damage);
    assert_says(&fails(&mut run.command("--resume")), &["every checkpoint", "damaged"]);
    assert_eq!(run.logged_steps(), 7);
}

#[test]
fn other_settings_get_a_warning_and_apply_but_another_run_or_model_is_refused() {
    let run = Run::new("llama-tied", "--nproc 2 --steps 2 --batch-size 2 --lr 1e-3");
    run.finish("");
    let refused = |flags: &str, parts: &[&str]| {
        assert_says(&fails(&mut run.command(flags)), parts);
        assert_eq!(run.logged_steps(), 2);
    };
    refused("", &["checkpoints of an earlier run"]);
    refused("--resume --steps 1", &["end at step 1", "step 2"]);
    refused("--resume --random-init", &["other weights"]);
    refused(
        &format!("--resume --model {}", fixture("llama-indexed/model").display()),
        &["another model"],
    );

    let other_data = fixture("llama-indexed/rows.safetensors");
    let printed = run.finish(&format!(
        "--resume --accept-changes --steps 3 --lr 2e-3 --batch-size 3 --micro-batch-size 2 --data {}",
        other_data.display()
    ));
    assert_says(&printed, &["lr was 0.001 and is 0.002", "batch-size was 2 and is 3", "data was"]);
    assert!(
        printed.matches("settings differ").count() == 1 && !printed.contains("micro-batch"),
        "{printed}"
    );
    let last = &run.result().0[2];
    assert!(last["lr"] == 2e-3 && last["samples"] == 3, "{last}");
}

#[test]
fn weights_that_blow_up_do_not_replace_the_last_good_ones() {
    let run = Run::new(
        "llama-tied",
        "--nproc 2 --batch-size 2 --checkpoint-every 1 --keep-checkpoints 1",
    );
    run.finish("--steps 1");
    let good = (run.saved(), run.result().1);
    assert_says(
        &fails(&mut run.command("--resume --steps 2 --lr 1e38")),
        &["norm of the weights", "step 2"],
    );
    assert!((run.saved(), run.result().1) == good);
}

#[test]
fn a_resume_leaves_the_metrics_of_other_runs() {
    let run = Run::new("llama-tied", "--batch-size 1");
    run.finish("--steps 3 --checkpoint-dir other");
    run.finish("--steps 1 --resume");
    run.finish("--steps 2 --resume");
    let steps = Vec::from_iter(run.result().0.iter().map(|line| line["step"].as_u64().unwrap()));
    assert_eq!(steps, [1, 2, 3, 1, 2]);
}

#[test]
fn with_load_balancing_another_split_of_the_batch_gets_a_warning() {
    let run = Run::new("moe", "--batch-size 2 --load-balancing 0.1 --resume");
    run.finish("--steps 1");
    assert_says(
        &run.finish("--steps 2 --nproc 2 --micro-batch-size 2"),
        &["micro-batch-size was 1 and is 2", "ranks was 1 and is 2"],
    );
}

#[test]
fn a_checkpoint_is_not_converted_over_a_model_that_was_named_from_elsewhere() {
    let run = Run::new("llama-tied", "--model model --steps 1 --batch-size 1");
    copy_folder(&fixture("llama-tied/model"), &run.path("model"));
    run.finish("");
    let mut convert = program("candle-fsdp-checkpoint");
    convert.args(["convert", "--overwrite"]).args([run.path("saved"), run.path("model")]);
    assert_says(&fails(&mut convert), &["would overwrite the original"]);
}

/// The first release wrote it, and went on to the metrics and the average beside it. If this fails,
/// mend the code: the fixture must never change.
#[test]
fn the_committed_checkpoint_of_finetune_goes_on_as_its_run_did() {
    let recorded = fixture("format-1/finetune");
    let run = Run::new("llama-tied", &std::fs::read_to_string(recorded.join("flags.txt")).unwrap());
    copy_folder(&recorded.join("step-00000003"), &run.path("saved/step-00000003"));
    let printed = run.finish("--resume --nproc 3");
    assert!(!printed.contains("not loaded") && !printed.contains("data was"), "{printed}");

    let (got, want) = (run.result().0, read_lines(&recorded.join("metrics.jsonl")));
    assert_eq!(got.len(), want.len());
    for (got, want) in got.iter().zip(want) {
        for (key, limit) in
            [("step", 0.), ("loss_scale", 0.), ("lr", 1e-12), ("loss", 5e-4), ("grad_norm", 2e-3)]
        {
            let ratio = got[key].as_f64().unwrap() / want[key].as_f64().unwrap();
            assert!((ratio - 1.).abs() <= limit, "{key}: {got}, but was {want}");
        }
    }
    let average = read_weights(&run.path("out/ema"));
    for (name, want) in read_weights(&recorded.join("ema")) {
        assert_close(&average[&name], &want, 1e-2, &name);
    }
}

/// A checkpoint holds only a position, so a release of `rand` that drew otherwise would change resumed runs.
#[test]
fn the_noise_and_sigma_of_a_seed_stay_those_of_the_first_release() {
    let run = Run::new("wan", "--data clips --steps 1 --batch-size 1 --seed 5");
    let mut clip = candle_core::safetensors::load(
        fixture("wan/clips/0.safetensors"),
        &candle_core::Device::Cpu,
    )
    .unwrap();
    clip.retain(|name, _| name != "noise" && name != "sigma");
    std::fs::create_dir(run.path("clips")).unwrap();
    candle_core::safetensors::save(&clip, run.path("clips/0.safetensors")).unwrap();
    run.finish("");
    let loss = run.result().0[0]["loss"].as_f64().unwrap();
    assert!((loss / 2.3096087 - 1.).abs() < 1e-5, "{loss}");
}

#[test]
fn a_resume_that_would_pass_for_another_run_is_refused_and_removes_nothing() {
    let folder = Folder::with("wan");
    let run = |flags: &str| {
        folder.finetune(&format!(
            "--checkpoint-dir saved --resume --batch-size 1 --output out {flags}"
        ))
    };
    succeeds(&mut run("--steps 5 --ema-decay 0.5 --checkpoint-every 1 --keep-checkpoints 100"));
    let kept = || names_in(&folder.path("saved")).len();
    let refused = |flags: &str, cause: &str| {
        assert_says(
            &fails(&mut run(&format!("--keep-checkpoints 1 {flags}"))),
            &[cause, "--accept-changes"],
        );
        assert_eq!(kept(), 5);
    };
    refused("--steps 6", "ema-decay was 0.5 and is unset");
    refused("--steps 5 --ema-decay 0.5 --lr 1", "no step is left");
    succeeds(&mut run("--steps 5 --ema-decay 0.5"));
    assert_eq!(kept(), 5);
    folder.change_tensors("clips/3.safetensors", |clip| {
        clip.insert("latents".into(), noise(clip["latents"].shape(), 99));
    });
    refused("--steps 6 --ema-decay 0.5", "data-contents");
    assert_says(
        &succeeds(&mut run("--steps 6 --ema-decay 0.5 --lr 1e-3 --accept-changes")),
        &["data-contents"],
    );
    assert_eq!(kept(), 6);
}

#[test]
fn a_checkpoint_that_does_not_say_how_many_are_kept_loses_none_to_a_resume() -> anyhow::Result<()> {
    let (folder, world) = (tempfile::tempdir()?, candle_fsdp::World::single()?);
    let mut checkpoints = Checkpoints::open(folder.path(), &world)?;
    (1..=5).try_for_each(|step| checkpoints.save(step, &[]))?;
    drop(checkpoints);
    Checkpoints::open(folder.path(), &world)?.keep_by_default(3)?.resume(&mut [])?;
    assert_eq!(names_in(folder.path()).len(), 5);
    Ok(())
}

#[test]
fn any_spelling_of_the_folder_is_the_same_run_in_the_metrics() {
    let run = Run::new("llama-tied", "--batch-size 1 --steps 4 --checkpoint-every 2");
    run.finish("");
    for spelling in
        ["./saved".into(), run.path("out/../saved").display().to_string(), "saved/".into()]
    {
        std::fs::remove_dir_all(run.path("saved/step-00000004")).unwrap();
        run.finish(&format!("--resume --checkpoint-dir {spelling}"));
        assert_eq!(run.logged_steps(), 4, "{spelling}");
    }
}
