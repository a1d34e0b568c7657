//! The programs, used as the README says.

use std::path::Path;

use candle_core::DType;
use serde_json::json;

use crate::support::*;

const TEXT: &str = "the cat sat on the mat.\nthe dog sat on the log.\n";

fn losses(model: &Path, data: &Path, flags: &str) -> Vec<f64> {
    let metrics = tempfile::NamedTempFile::new().unwrap();
    succeeds(
        program("finetune")
            .arg("--model")
            .arg(model)
            .arg("--data")
            .arg(data)
            .arg("--metrics")
            .arg(metrics.path())
            .args(flags.split(' ')),
    );
    read_lines(metrics.path()).iter().map(|step| step["loss"].as_f64().unwrap()).collect()
}

#[test]
fn a_llama_learns_a_text_and_recites_it() {
    let folder = tempfile::tempdir().unwrap();
    let [model, text, output] = ["model", "text.txt", "out"].map(|name| folder.path().join(name));
    llama_with_tokenizer(&model);
    std::fs::write(&text, TEXT).unwrap();
    let losses = losses(
        &model,
        &text,
        &format!("--nproc 2 --steps 80 --batch-size 1 --lr 1e-2 --output {}", output.display()),
    );
    assert!(losses[79] < 0.05 * losses[0], "{losses:?}");
    assert!(read_weights(&output).values().all(|weight| weight.dtype() == DType::BF16));
    assert_eq!(
        succeeds(program("generate").arg(&output).args(["the cat", "--tokens", "40"])),
        TEXT
    );
    let split = output.with_extension("split");
    let mut again = program("finetune");
    again
        .arg("--model")
        .arg(&output)
        .arg("--output")
        .arg(&split)
        .arg("--data")
        .arg(fixture("llama-indexed/rows.safetensors"));
    succeeds(again.args(["--steps", "0", "--max-file-size", "0.01"]));
    assert!(split.join("model.safetensors.index.json").exists());
    assert_eq!(succeeds(program("generate").arg(&split).args(["the cat", "--tokens", "40"])), TEXT);
    assert_says(
        &succeeds(
            program("load-hub")
                .arg("--model")
                .arg(&output)
                .args(["--nproc", "2", "--prompt", "the cat", "--tokens", "40"]),
        ),
        &[TEXT],
    );
}

#[test]
fn a_text_trains_alike_however_it_was_saved() {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("model");
    llama_with_tokenizer(&model);
    let train = |name: &str, content: String| {
        std::fs::write(folder.path().join(name), content).unwrap();
        losses(&model, &folder.path().join(name), "--seq-len 10 --batch-size 2")
    };
    let clean = train("clean.txt", TEXT.into());
    assert_eq!(clean.len(), 3, "48 tokens are five rows, and so three steps");
    assert_eq!(
        train("WINDOWS.TXT", format!("\u{feff} \r\n{}\r\n", TEXT.replace('\n', "\r\n"))),
        clean
    );
    assert_eq!(
        train(
            "lines.jsonl",
            format!("\u{feff}\r\n{}\r\n\r\n", json!({"id": 1, "text": TEXT.trim()}))
        ),
        clean
    );
}

#[test]
fn shuffling_drawn_noise_and_random_weights_depend_on_the_seed_not_on_the_mesh() {
    let clips = tempfile::tempdir().unwrap();
    for at in 0..5 {
        let clip = [
            ("latents", noise((3, 1 + at % 2, 2, 4), at as u64)),
            ("prompt_embeds", noise((2, 10), at as u64)),
        ];
        candle_core::safetensors::save(
            &clip.into(),
            clips.path().join(format!("{at}.safetensors")),
        )
        .unwrap();
    }
    let train = |flags| {
        losses(
            &fixture("wan/model"),
            clips.path(),
            &format!("--random-init --steps 4 --batch-size 4 --lr 1e-3 {flags}"),
        )
    };
    let (alone, spread, other) =
        (train("--nproc 1"), train("--nproc 3 --micro-batch-size 2"), train("--seed 2"));
    for step in 0..4 {
        assert!(
            (spread[step] / alone[step] - 1.).abs() < 1e-5
                && (other[step] / alone[step] - 1.).abs() > 1e-3,
            "{alone:?} {spread:?} {other:?}"
        );
    }
    assert_eq!(train("--nproc 3 --micro-batch-size 2"), spread, "a run repeats bit for bit");
}

#[test]
fn the_readmes_own_model_learns() {
    assert!(
        include_str!("../../README.md")
            .contains(include_str!("../../examples/src/bin/own-model.rs")),
        "the README's copy differs"
    );
    let output = succeeds(
        program("candle-fsdp-run").args(["--nproc", "2"]).arg(program("own-model").get_program()),
    );
    let losses: Vec<f64> =
        output.lines().map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect();
    assert!(losses[3] < 0.2 * losses[0], "{output}");
}

#[test]
fn a_student_learns_from_its_teacher_and_its_average_follows() {
    let output = succeeds(
        program("candle-fsdp-run").args(["--nproc", "2"]).arg(program("distill").get_program()),
    );
    let column = |word: usize| -> Vec<f64> {
        output
            .lines()
            .map(|line| line.split([' ', ',']).nth(word).unwrap().parse().unwrap())
            .collect()
    };
    let (critic, average) = (column(4), column(8));
    assert!(critic[1] < 0.5 * critic[0] && average[6] < 0.05 * average[0], "{output}");
}
