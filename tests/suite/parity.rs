//! `finetune` against runs recorded from unsharded PyTorch by `fixtures/record.py`.

use std::path::Path;
use std::process::Command;

use candle_core::DType;

use crate::run::Run;
use crate::support::*;

/// Relative errors of the loss, the gradient norm, and how far each weight moved.
const F32_LIMITS: [f64; 3] = [2e-6, 2e-5, 1e-3];
const BF16_LIMITS: [f64; 3] = [2e-3, 1e-2, 0.2];
const F16_LIMITS: [f64; 3] = [5e-4, 2e-3, 0.05];

const RUNS: [&str; 12] = [
    "--nproc 1",
    "--nproc 2 --micro-batch-size 2",
    "--nproc 3 --shared-disk",
    "--nproc 7 --reshard-after-forward no",
    "--nproc 4 --shard-size 2",
    "--nproc 2 --activation-checkpointing",
    "--nproc 3 --activation-checkpointing --keep-attention",
    "--nproc 2 --sharding-strategy grad-op --no-sync --cpu-offload --activation-checkpointing-every 2",
    "--nproc 3 --sharding-strategy none --backward-prefetch off",
    "--nproc 4 --shard-size 2 --defer-all-reduce --gathered-budget 1 --forward-prefetch 2 --max-file-size 0.01",
    "--nproc 4 --param-dtype bf16 --reduce-dtype bf16 --activation-checkpointing",
    "--nproc 3 --param-dtype f16 --reduce-dtype f16 --loss-scale 1024",
];

fn check(case: &str) {
    check_runs(case, &RUNS, || program("finetune"));
}

pub fn check_runs(case: &str, runs: &[&str], finetune: impl Fn() -> Command) {
    compare(&fixture(case), &fixture(case), runs, finetune);
}

/// A model trained with the further flags of a folder of `fixtures/record_recipes.py`.
fn check_recipe(recipe: &str, case: &str, runs: &[&str]) {
    check_recipe_with(recipe, case, runs, || program("finetune"));
}

pub fn check_recipe_with(recipe: &str, case: &str, runs: &[&str], finetune: impl Fn() -> Command) {
    compare(&fixture(case), &fixture("recipes").join(recipe), runs, finetune);
}

/// In a run, " then " starts another job, which resumes the one before it.
fn compare(case: &Path, recorded: &Path, runs: &[&str], finetune: impl Fn() -> Command) {
    let folder = tempfile::tempdir().unwrap();
    let initial =
        Some(recorded.join("initial")).filter(|path| path.exists()).unwrap_or(case.join("model"));
    let (before, want) = (read_weights(&initial), read_weights(&recorded.join("trained")));
    let flags = [fixture("flags.txt"), recorded.join("flags.txt")]
        .map(|path| std::fs::read_to_string(path).unwrap_or_default())
        .concat();
    let want_steps = read_lines(&recorded.join("metrics.jsonl"));
    for (at, run) in runs.iter().enumerate() {
        let (output, metrics) =
            (folder.path().join(at.to_string()), folder.path().join(format!("{at}.jsonl")));
        for part in run.split(" then ") {
            let mut command = finetune();
            command.args(flags.split_whitespace()).args(part.split(' ')).args([
                "--save-dtype",
                "f32",
                "--no-dither",
            ]);
            if part != *run {
                command.arg("--resume").arg("--checkpoint-dir").arg(output.with_extension("saved"));
            }
            command.arg("--model").arg(case.join("model")).arg("--data").arg(data_of(case));
            succeeds(command.arg("--output").arg(&output).arg("--metrics").arg(&metrics));
        }

        let [loss_limit, norm_limit, update_limit] = if run.contains("bf16") {
            BF16_LIMITS
        } else if run.contains("f16") {
            F16_LIMITS
        } else {
            F32_LIMITS
        };
        let steps = read_lines(&metrics);
        assert_eq!(steps.len(), want_steps.len());
        for (got, want) in steps.iter().zip(&want_steps) {
            for (key, limit) in [("step", 0.), ("loss", loss_limit), ("grad_norm", norm_limit)] {
                let error = (got[key].as_f64().unwrap() / want[key].as_f64().unwrap() - 1.).abs();
                assert!(error <= limit, "{run}: `{key}` is off by {error:e} in {got}");
            }
        }
        let got = read_weights(&output);
        assert_eq!(got.len(), want.len());
        for (name, want) in &want {
            let error = distance(&got[name], want) / distance(&before[name], want);
            assert!(error <= update_limit, "{run}: the update of `{name}` is off by {error:e}");
        }
    }
}

#[test]
fn wan() {
    check("wan");
}

#[test]
fn wan_with_odd_patches_and_no_cross_attention_norm() {
    check("wan-odd");
}

#[test]
fn llama_tied_with_biases_a_padding_id_and_an_old_config() {
    check("llama-tied");
}

#[test]
fn llama_from_indexed_bf16() {
    check("llama-indexed");
}

#[test]
fn parameter_groups_on_a_cosine_schedule_with_warm_up() {
    check_recipe("groups", "llama-indexed", &["--nproc 3"]);
}

#[test]
fn qwen3_moe_with_a_dense_layer() {
    let runs: Vec<_> = RUNS.into_iter().filter(|run| !run.contains("--param-dtype")).collect();
    check_runs("moe", &runs, || program("finetune"));
}

/// On a model whose tokens go to every expert, since elsewhere rounding sends some of them to others.
#[test]
fn qwen3_moe_in_half_precision() {
    let runs = [
        "--nproc 4 --expert-parallel 2 --param-dtype bf16 --activation-checkpointing",
        "--nproc 2 --expert-parallel 2 --param-dtype f16 --loss-scale 1024",
    ];
    check_runs("moe-smooth", &runs, || program("finetune"));
}

#[test]
fn a_run_saved_on_two_ranks_goes_on_on_other_meshes() {
    let runs = [
        "--nproc 1",
        "--nproc 3",
        "--nproc 4 --shard-size 2",
        "--nproc 4 --reshard-after-forward 2 --steps 2 then --nproc 2 --sharding-strategy none",
    ]
    .map(|mesh| format!("--nproc 2 --steps 1 then {mesh}"));
    check_runs("wan", &runs.each_ref().map(String::as_str), || program("finetune"));
}

const LORA: &str = "--lora-rank 3 --lora-alpha 5 --seed 4";

#[test]
fn lora_as_peft_trains_it() {
    let runs = [
        format!("{LORA} --nproc 3 --activation-checkpointing"),
        format!("{LORA} --nproc 2 --activation-checkpointing --keep-attention"),
        format!("{LORA} --nproc 4 --shard-size 2 --no-sync --gathered-budget 1"),
    ];
    check_recipe("lora", "llama-indexed", &runs.each_ref().map(String::as_str));
}

#[test]
fn a_merged_model_has_pefts_adapters_in_its_weights() -> anyhow::Result<()> {
    let flags = ["flags.txt", "recipes/lora/flags.txt"]
        .map(|name| std::fs::read_to_string(fixture(name)).unwrap());
    let run = Run::new("llama-indexed", &flags.concat());
    run.finish(&format!("{LORA} --nproc 2 --lora-merge"));
    let (merged, adapters) =
        (read_weights(&run.path("out")), read_weights(&fixture("recipes/lora/trained")));
    let mut adapted = 0;
    for (name, base) in read_weights(&fixture("llama-indexed/model")) {
        let matrix = |letter| {
            adapters.get(&format!(
                "base_model.model.{}",
                name.replace(".weight", &format!(".lora_{letter}.weight"))
            ))
        };
        let change = (&merged[&name] - base.to_dtype(DType::F32)?)?;
        let want = match matrix('A').zip(matrix('B')) {
            Some((a, b)) => {
                adapted += 1;
                (b.matmul(a)? * (5. / 3.))?
            }
            None => change.zeros_like()?,
        };
        assert_close(&change, &want, F32_LIMITS[2], &name);
    }
    assert_eq!(adapted, 2 * 7);
    Ok(())
}

#[test]
fn qwen3_moe_with_parallel_experts_whose_number_changes_between_checkpoints() {
    let runs = [
        "--nproc 2 --expert-parallel 2 --steps 1 then --nproc 4 --expert-parallel 4 --steps 2 then --nproc 1",
        "--nproc 2 --steps 1 then --nproc 6 --expert-parallel 2 --activation-checkpointing",
        "--nproc 4 --shard-size 2 --expert-parallel 2 --no-sync",
    ];
    check_runs("moe", &runs, || program("finetune"));
}
