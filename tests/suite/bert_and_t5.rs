//! The example `bert-and-t5`, against transformers' losses.

use std::collections::HashMap;
use std::path::Path;

use crate::support::*;

/// The printed losses: one for each step, then that of validation.
fn losses(model: &Path, output: &Path, flags: &str) -> Vec<f64> {
    let (mut command, data) = (program("bert-and-t5"), fixture("bert-and-t5/data.jsonl"));
    command.arg("--model").arg(model).arg("--output").arg(output);
    command.arg("--data").arg(&data).arg("--validation-data").arg(&data);
    let printed =
        succeeds(command.args("--batch-size 4 --lr 1e-2".split(' ')).args(flags.split(' ')));
    printed
        .split("loss ")
        .skip(1)
        .map(|rest| rest.split_whitespace().next().unwrap().parse().unwrap())
        .collect()
}

#[test]
fn both_train_to_the_losses_of_transformers_and_export_the_result() {
    let recorded = std::fs::read(fixture("bert-and-t5/losses.json")).unwrap();
    let recorded: HashMap<String, Vec<f64>> = serde_json::from_slice(&recorded).unwrap();
    for (name, want) in &recorded {
        let (folder, model) = (tempfile::tempdir().unwrap(), fixture("bert-and-t5").join(name));
        let [tuned, again] = ["tuned", "again"].map(|name| folder.path().join(name));
        for (flags, limit) in [("--nproc 2 --bf16", 2e-2), ("--nproc 3", 2e-5)] {
            let got = losses(&model, &tuned, &format!("--steps 3 --no-randomness {flags}"));
            let is_close = |(got, want): (&f64, &f64)| (got / want - 1.).abs() < limit;
            assert!(
                got.len() == 4 && got.iter().zip(want).all(is_close),
                "{name} {flags}: {got:?}, not {want:?}"
            );
        }
        // Dropout is on here, but not in evaluation.
        assert!((losses(&tuned, &again, "--steps 0")[0] / want[3] - 1.).abs() < 2e-5, "{name}");
        let with_dropout = losses(&model, &again, "--steps 3 --nproc 2 --lora-rank 2");
        assert!(
            with_dropout.iter().all(|loss| loss.is_finite())
                && again.join("adapter_config.json").exists()
        );
    }
}
