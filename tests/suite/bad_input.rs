//! What `finetune` says about input that it cannot use: one message, with the cause, before it trains.

use std::path::{Path, PathBuf};
use std::process::Command;

use candle_core::{DType, Device, Tensor};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

/// A copy of a fixture that a test can damage.
struct Job {
    folder: TempDir,
    data: PathBuf,
}

impl Job {
    fn llama() -> Self {
        let folder = tempfile::tempdir().unwrap();
        llama_with_tokenizer(&folder.path().join("model"));
        Self { folder, data: fixture("llama-indexed/rows.safetensors") }
    }

    fn wan() -> Self {
        let folder = tempfile::tempdir().unwrap();
        ["model", "clips"]
            .iter()
            .for_each(|part| copy_folder(&fixture("wan").join(part), &folder.path().join(part)));
        Self { folder, data: "clips".into() }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn with_file(self, name: &str, change: impl FnOnce(&Path)) -> Self {
        change(&self.path(name));
        self
    }

    fn with_json(self, name: &str, change: impl FnOnce(&mut Value)) -> Self {
        self.with_file(name, |path| {
            let mut json = read_json(path);
            change(&mut json);
            std::fs::write(path, json.to_string()).unwrap();
        })
    }

    fn with_data(self, name: &str, write: impl FnOnce(&Path)) -> Self {
        Self { data: name.into(), ..self.with_file(name, write) }
    }

    fn command(&self, flags: &str) -> Command {
        let mut command = program("finetune");
        command
            .current_dir(self.folder.path())
            .args(["--nproc", "2", "--model", "model", "--data"])
            .arg(&self.data)
            .args(flags.split_whitespace());
        command
    }

    #[track_caller]
    fn is_refused(&self, flags: &str, parts: &[&str]) {
        let output = fails(&mut self.command(flags));
        assert_says(&output, parts);
        assert!(
            output.lines().filter(|line| line.starts_with("error")).count() == 1
                && !output.contains("panicked")
                && !output.contains("step 1"),
            "{output}"
        );
    }
}

fn truncate(path: &Path) {
    let bytes = std::fs::read(path).unwrap();
    std::fs::write(path, &bytes[..bytes.len() - 1]).unwrap();
}

#[test]
fn a_config_option_that_is_not_implemented_is_refused_by_name() {
    let llama_options = [
        ("hidden_act", json!("gelu"), "hidden_act"),
        ("attention_dropout", json!(1.5), "attention_dropout"),
        ("sliding_window", json!(8), "sliding_window"),
        ("rope_scaling", json!({"type": "dynamic", "factor": 2}), "dynamic"),
        ("rope_scaling", json!("yarn"), "rope_scaling"),
        ("pad_token_id", json!(37), "pad_token_id"),
        ("model_type", json!("falcon"), "falcon"),
        ("num_key_value_heads", json!(5), "num_key_value_heads"),
        ("num_hidden_layers", json!(1_000_000_000), "num_hidden_layers"),
        ("intermediate_size", json!(8), "mlp.gate_proj.weight"),
    ];
    for (option, value, named) in llama_options {
        Job::llama()
            .with_json("model/config.json", |config| config[option] = value)
            .is_refused("", &[named]);
    }
    for (option, value) in [
        ("image_dim", json!(1280)),
        ("qk_norm", json!("layer_norm")),
        ("vace_layers", json!([0])),
        ("patch_size", json!([0, 2, 2])),
    ] {
        Job::wan()
            .with_json("model/config.json", |config| config[option] = value)
            .is_refused("", &[option]);
    }
    Job::wan()
        .with_json("model/config.json", |config| {
            config["enable_mcp"] = true.into();
            config["mcp_hidden_collect_layers"] = json!([0]);
        })
        .is_refused("", &["enable_mcp"]);
}

#[test]
fn absurd_sizes_are_refused_even_with_no_weights_to_contradict_them() {
    Job::llama()
        .with_json("model/config.json", |config| {
            config["vocab_size"] = json!(1 << 24);
            config["hidden_size"] = json!(3 << 22);
        })
        .is_refused("--random-init", &["embed_tokens.weight", "past the limit"]);
}

#[test]
fn an_unused_tensor_is_refused_unless_it_is_a_known_leftover_or_that_is_allowed() {
    let folder = Folder::with("llama-tied");
    folder.change_tensors("model/model.safetensors", |tensors| {
        tensors.insert("model.layers.0.self_attn.rotary_emb.inv_freq".into(), noise(2, 0));
    });
    assert!(!succeeds(&mut folder.finetune("--steps 1")).contains("inv_freq"));
    folder.change_json("model/config.json", |config| config["attention_bias"] = false.into());
    assert_says(&fails(&mut folder.finetune("--nproc 2")), &["q_proj.bias", "--allow-unused"]);
    let printed = succeeds(&mut folder.finetune("--nproc 2 --steps 1 --allow-unused"));
    assert_eq!(printed.matches("does not use").count(), 1, "{printed}");
}

#[test]
fn damaged_model_files_are_named() {
    const WEIGHTS: &str = "model/diffusion_pytorch_model.safetensors";
    const INDEX: &str = "model/model.safetensors.index.json";
    Job::wan().with_file(WEIGHTS, truncate).is_refused("", &[WEIGHTS, "its header describes"]);
    Job::wan()
        .with_file(WEIGHTS, |path| std::fs::write(path, "version of a pointer file").unwrap())
        .is_refused("", &[WEIGHTS, "not a whole"]);
    Job::wan()
        .with_file(WEIGHTS, |path| std::fs::remove_file(path).unwrap())
        .is_refused("", &["has no model.safetensors"]);
    Job::wan()
        .with_file("model/config.json", |path| std::fs::write(path, "{").unwrap())
        .is_refused("", &["config.json", "line 1"]);
    for (file, cause) in [
        ("../x.safetensors", "outside the model's folder"),
        ("x.safetensors", "has no x.safetensors"),
    ] {
        Job::llama()
            .with_json(INDEX, |index| index["weight_map"]["lm_head.weight"] = file.into())
            .is_refused("", &[cause]);
    }
    Job::llama().is_refused("--model ./nowhere", &["no folder ./nowhere"]);
}

#[test]
fn unusable_data_is_named() {
    let rows = |path: &Path| {
        Tensor::new(&[[1u32, 2], [3, 999]], &Device::Cpu)
            .unwrap()
            .save_safetensors("input_ids", path)
            .unwrap()
    };
    let text = |content: &'static [u8]| move |path: &Path| std::fs::write(path, content).unwrap();
    Job::llama().with_data("rows.safetensors", rows).is_refused("", &["row 1", "token id 999"]);
    Job::llama()
        .with_data("rows.safetensors", rows)
        .with_file("rows.safetensors", truncate)
        .is_refused("", &["rows.safetensors", "not a whole safetensors file"]);
    for shape in [(0, 5), (1 << 40, 0)] {
        let empty = |path: &Path| {
            Tensor::zeros(shape, DType::U32, &Device::Cpu)
                .unwrap()
                .save_safetensors("input_ids", path)
                .unwrap()
        };
        Job::llama().with_data("rows.safetensors", empty).is_refused("", &["no token to predict"]);
    }
    Job::llama().with_data("a.txt", text(b" \n")).is_refused("", &["a.txt", "no token to predict"]);
    Job::llama().with_data("a.txt", text(b"caf\xe9")).is_refused("", &["a.txt", "UTF-8"]);
    Job::llama()
        .with_data("a.jsonl", text(b"{\"text\": \"a\"}\n\n{\"txt\": \"b\"}"))
        .is_refused("", &["a.jsonl", "line 3"]);
    Job::llama().with_data("a.csv", text(b"a")).is_refused("", &["a.csv", ".jsonl"]);
    Job::llama().with_data("absent.txt", |_| ()).is_refused("", &["absent.txt"]);

    let clip = |path: &Path| {
        candle_core::safetensors::save(
            &[("latents", noise((3, 1, 3, 4), 0)), ("prompt_embeds", noise((2, 10), 0))].into(),
            path,
        )
        .unwrap()
    };
    Job::wan()
        .with_file("clips/9.safetensors", clip)
        .is_refused("", &["9.safetensors", "[1, 3, 4]", "whole patches"]);
    Job::wan()
        .with_file("clips/4.safetensors", truncate)
        .is_refused("", &["4.safetensors", "not a whole safetensors file"]);
    let bad_sigma = |path: &Path| {
        let mut tensors = candle_core::safetensors::load(path, &Device::Cpu).unwrap();
        tensors.insert("sigma".into(), Tensor::new(&[1.5f64], &Device::Cpu).unwrap());
        candle_core::safetensors::save(&tensors, path).unwrap()
    };
    Job::wan()
        .with_file("clips/6.safetensors", bad_sigma)
        .is_refused("--no-shuffle --batch-size 1 --steps 1", &["6.safetensors", "`sigma` is 1.5"]);
    Job::wan()
        .with_data("empty", |path| std::fs::create_dir(path).unwrap())
        .is_refused("", &["no .safetensors files"]);
}

#[test]
fn flags_that_cannot_work_are_refused() {
    let job = Job::llama();
    job.is_refused("--output model/../model", &["overwrite the original"]);
    job.is_refused("--output model/config.json", &["is a file"]);
    job.is_refused("--metrics model", &["cannot write metrics"]);
    job.is_refused("--batch-size 1048576 --micro-batch-size 1048576", &["--micro-batch-size"]);
    job.is_refused("--checkpoint-dir model/config.json", &["is a file"]);
    job.is_refused("--resume", &["--checkpoint-dir"]);
    job.is_refused("--timeout 0", &["--timeout"]);
    job.is_refused("--shard-size 3", &["shard size of 3", "2 rank(s)"]);
    job.is_refused("--defer-all-reduce", &["no replicas"]);
    job.is_refused("--sharding-strategy none --reshard-after-forward yes", &["nothing to reshard"]);
    job.is_refused("--lora-rank 2 --lora-merge", &["--output"]);
    job.is_refused("--lora-rank 2 --output out --max-file-size 1", &["never split"]);
    job.is_refused("--lora-rank 2 --output out --random-init", &["--random-init", "--lora-merge"]);
    job.is_refused("--lora-alpha 2", &["--lora-rank"]);
    job.is_refused("--lora-rank 2 --lora-target *.q_proj,*.query", &["`*.query`"]);
    job.is_refused("--expert-parallel 2", &["--expert-parallel needs a model with experts"]);
    job.is_refused("--load-balancing 0.1", &["--load-balancing needs a model with experts"]);
    job.is_refused("--ema-decay 2", &["from 0 to 1"]);
    job.is_refused("--seq-len 8", &["--seq-len"]);
    job.is_refused("--loss-scale 8", &["--loss-scale needs"]);
    job.is_refused("--param-group *.bias,lr=1", &["`*.bias` matches no trainable weight"]);
    job.is_refused("--param-group *,rate=1", &["--param-group", "lr=RATE"]);
    job.is_refused("--lr -1", &["--lr"]);
    job.is_refused("--batch-size 0", &["--batch-size"]);
}

#[test]
fn the_top_of_a_pipeline_is_no_place_for_the_output() {
    let job = Job::wan().with_file("pipeline", |path| {
        copy_folder(&fixture("wan/model"), &path.join("transformer"));
        std::fs::write(path.join("model_index.json"), "{}").unwrap();
    });
    job.is_refused("--model pipeline --output pipeline", &["diffusers pipeline"]);
}

#[test]
fn a_run_that_diverges_stops_and_saves_nothing() {
    let job = Job::llama();
    assert_says(
        &fails(&mut job.command("--lr 1e38 --steps 5 --output out")),
        &["in step 2", "weights were left as they were"],
    );
    assert_eq!(job.path("out").read_dir().unwrap().count(), 0);
}

#[test]
fn a_full_disk_is_named_and_leaves_only_what_is_whole() {
    if !Command::new("unshare").args(["-rm", "true"]).status().is_ok_and(|status| status.success())
    {
        return eprintln!("skipped: this user cannot make a mount namespace");
    }
    let job = Job::llama().with_file("disk", |path| std::fs::create_dir(path).unwrap());
    // The larger disk has room for one checkpoint, but not for two.
    let cases = [
        ("8k", "--output disk", "before"),
        ("40k", "--output disk --ema-decay 0.5", "before"),
        ("8k", "--checkpoint-dir disk --checkpoint-every 3 --output out", "left: []"),
        (
            "8k",
            "--checkpoint-dir disk --checkpoint-every 2 --async-checkpoints",
            "saving step 3 failed",
        ),
        ("200k", "--checkpoint-dir disk --checkpoint-every 1 --keep-checkpoints 1", "1]"),
        ("200k", "--checkpoint-dir disk --checkpoint-every 1 --async-checkpoints", "1]"),
    ];
    for (size, flags, left) in cases {
        let script =
            r#"mount -t tmpfs -o size=$0 tmpfs disk && ! "$@" && echo "left: [$(ls disk)]""#;
        let finetune = job.command(&format!("--steps 3 {flags}"));
        let mut command = Command::new("unshare");
        command.current_dir(job.folder.path()).args(["-rm", "sh", "-c", script, size]);
        let output = succeeds(command.arg(finetune.get_program()).args(finetune.get_args()));
        match left {
            "before" => {
                assert!(output.contains("has no room") && !output.contains("step 1/"), "{output}")
            }
            _ => assert_says(&output, &["disk", "No space left on device", left]),
        }
        assert_eq!(output.matches("error on").count(), 1, "{output}");
    }
    assert!(!read_weights(&job.path("out")).is_empty(), "the failed checkpoint cost the output");
}
