//! A user's own task under `finetune`'s flags, as `examples/src/bin/own-task.rs` has it.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

/// The first layer, two more and the head.
const PARAMETERS: usize = (4 * 16 + 16) + 2 * (16 * 16 + 16) + (16 + 1);

/// A model's config, and 24 points whose target is the sum of their inputs.
fn folder() -> Folder {
    let folder = Folder::with("no-fixture");
    folder.write("model/config.json", json!({"inputs": 4, "width": 16, "layers": 3}).to_string());
    folder.write("points.jsonl", points(0));
    folder
}

fn points(seed: u64) -> String {
    let inputs = values(&noise((24, 4), seed));
    inputs.chunks(4).map(|x| format!("{}\n", json!([x, x.iter().sum::<f64>()]))).collect()
}

fn own_task(folder: &Folder, flags: &str) -> Command {
    folder.run("own-task", &format!("--model model --random-init --data points.jsonl {flags}"))
}

fn column(folder: &Folder, file: &str, key: &str) -> Vec<f64> {
    read_lines(&folder.path(file)).iter().filter_map(|line| line[key].as_f64()).collect()
}

#[test]
fn the_example_is_short() {
    assert!(include_str!("../../examples/src/bin/own-task.rs").lines().count() < 100);
}

#[test]
fn the_loss_falls_and_the_saved_model_loads_again() {
    let folder = folder();
    let flags = "--validation-data points.jsonl --metrics metrics --lr 1e-2 --micro-batch-size 4";
    succeeds(&mut own_task(&folder, &format!("{flags} --nproc 2 --steps 60 --output out")));
    let (first, last) =
        (column(&folder, "metrics", "loss")[0], column(&folder, "metrics", "validation_loss")[0]);
    assert!(last < 0.1 * first, "{first} to {last}");

    let again = "--model out --data points.jsonl --batch-size 24 --metrics again";
    succeeds(&mut folder.run("own-task", again));
    assert!((column(&folder, "again", "loss")[0] / last - 1.).abs() < 1e-4);
}

#[test]
fn one_and_three_ranks_agree() {
    let folder = folder();
    let [alone, spread] = [1, 3].map(|ranks| {
        let flags = format!("--nproc {ranks} --steps 5 --batch-size 7 --lr 1e-2 --metrics {ranks}");
        succeeds(&mut own_task(&folder, &flags));
        column(&folder, &ranks.to_string(), "loss")
    });
    assert_eq!((alone.len(), spread.len()), (5, 5));
    let agree = alone.iter().zip(&spread).all(|(one, three)| (three / one - 1.).abs() < 1e-4);
    assert!(agree, "{alone:?} {spread:?}");
}

#[test]
fn a_resume_equals_an_unbroken_run_and_refuses_other_data() {
    let folder = folder();
    let run = |flags: &str| own_task(&folder, &format!("--nproc 2 --lr 1e-2 {flags}"));
    succeeds(&mut run("--steps 7 --output unbroken"));
    succeeds(&mut run("--steps 4 --checkpoint-dir run"));
    let printed = succeeds(&mut run("--steps 7 --checkpoint-dir run --resume --output resumed"));
    assert_says(&printed, &["resuming after step 4"]);
    assert!(
        folder.bytes("resumed/model.safetensors") == folder.bytes("unbroken/model.safetensors")
    );

    folder.write("points.jsonl", points(1));
    assert_says(&fails(&mut run("--steps 9 --checkpoint-dir run --resume")), &["--accept-changes"]);
}

#[test]
fn a_config_file_trains_as_its_flags_do_and_so_do_the_saved_settings() {
    let folder = folder();
    succeeds(&mut own_task(&folder, "--steps 3 --lr 1e-2 --output typed"));
    folder.write("run.toml", "steps = 3\nlr = 1e-2\noutput = 'filed'\n");
    succeeds(&mut own_task(&folder, "--config run.toml"));
    succeeds(&mut folder.run("own-task", "--config typed/finetune.toml --output saved"));
    for other in ["filed/model.safetensors", "saved/model.safetensors"] {
        assert!(folder.bytes(other) == folder.bytes("typed/model.safetensors"), "{other}");
    }
    assert!(!folder.read("typed/finetune.toml").contains("skip-unusable"));
}

#[test]
fn a_plan_takes_its_samples_from_the_data() {
    let folder = folder();
    let flags = "--nproc 2 --batch-size 8 --micro-batch-size 2";
    let printed = succeeds(&mut own_task(&folder, &format!("{flags} --plan json")));
    let plan: Value = serde_json::from_str(&printed).unwrap();
    assert_eq!((&plan["parameters"], &plan["micro_batches"]), (&json!(PARAMETERS), &json!(2)));
    assert!(plan["sent"]["all_gather"].as_u64().unwrap() > 0, "{plan}");
    assert_says(
        &succeeds(&mut own_task(&folder, &format!("{flags} --plan --memory-limit 1"))),
        &["2 micro-batch(es) of 2 sample(s)", "These settings fit"],
    );
    assert_says(&fails(&mut folder.run("own-task", "--model model --plan")), &["needs --data"]);
}

#[test]
fn a_model_with_no_blocks_is_advised_no_recomputation() {
    let folder = folder();
    folder.write("model/config.json", json!({"inputs": 4, "width": 4, "layers": 0}).to_string());
    let printed = fails(&mut own_task(&folder, "--plan --memory-limit 1e-8"));
    assert_says(&printed, &["no settings fit"]);
    assert!(!printed.contains("--activation-checkpointing"), "{printed}");
}

#[test]
fn the_flags_of_the_built_in_models_are_refused_by_name() {
    let folder = folder();
    let help = succeeds(program("own-task").arg("--help"));
    assert!(!help.contains("Wan") && !help.contains("Llama"), "{help}");
    for flags in [
        "--seq-len 8",
        "--chat-template chat.jinja",
        "--timestep-shift 3",
        "--clean-first-frame",
        "--validation-timesteps 2",
        "--skip-unusable",
        "--expert high",
        "--clip-size 1x16x16",
        "--load-balancing 0.1",
        "--expert-parallel 1",
    ] {
        assert_says(&fails(&mut own_task(&folder, flags)), &[flags.split(' ').next().unwrap()]);
    }
    folder.write("run.toml", "seq-len = 8\n");
    assert_says(&fails(&mut own_task(&folder, "--config run.toml")), &["--seq-len", "built-in"]);
}

#[test]
fn a_log_cannot_overwrite_the_data() {
    let folder = folder();
    assert_says(&fails(&mut own_task(&folder, "--metrics points.jsonl")), &["would overwrite"]);
    assert_eq!(folder.read("points.jsonl"), points(0));
}
