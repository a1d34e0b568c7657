//! That `finetune --plan` says what real runs hold and send.

use std::path::Path;
use std::process::Command;

use candle_core::{DType, Device, Tensor};
use candle_fsdp::train::Rehearsal;
use candle_fsdp::{Mesh, ShardConfig};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

const GIB: f64 = (1 << 30) as f64;

fn folder_of(config: Value) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

fn llama(width: usize, inner: usize, layers: usize) -> TempDir {
    folder_of(json!({
        "model_type": "llama", "vocab_size": 64, "hidden_size": width, "intermediate_size": inner,
        "num_hidden_layers": layers, "num_attention_heads": 1,
    }))
}

/// diffusers' defaults are the 14B model.
fn wan(blocks: usize) -> TempDir {
    folder_of(json!({"_class_name": "WanTransformer3DModel", "num_layers": blocks}))
}

fn finetune(model: &Path, flags: &str) -> Command {
    let mut command = program("finetune");
    command.arg("--model").arg(model).args(flags.split_whitespace());
    command
}

fn plan(model: &Path, flags: &str) -> Value {
    serde_json::from_str(&succeeds(finetune(model, flags).arg("--plan=json"))).unwrap()
}

fn number(plan: &Value, pointer: &str) -> f64 {
    plan.pointer(pointer).and_then(Value::as_f64).unwrap_or_else(|| panic!("{pointer} in {plan}"))
}

/// Trains on rows of `tokens`. Returns what it printed, and the last step's metrics.
fn train(model: &Path, tokens: usize, flags: &str) -> (String, Value) {
    let (rows, metrics) = (model.join("rows.safetensors"), tempfile::NamedTempFile::new().unwrap());
    let ids = Tensor::ones((1, tokens), DType::I64, &Device::Cpu).unwrap();
    ids.save_safetensors("input_ids", &rows).unwrap();
    let mut command = finetune(model, flags);
    command.args(["--steps=2", "--data"]).arg(rows).arg("--metrics").arg(metrics.path());
    (succeeds(&mut command), read_lines(metrics.path()).remove(1))
}

#[test]
fn the_bytes_of_a_step_are_those_that_a_run_counts() {
    let model = llama(16, 4096, 2);
    for flags in [
        "--nproc 3 --batch-size 11 --activation-checkpointing --param-dtype bf16",
        "--nproc 4 --shard-size 2 --batch-size 12 --defer-all-reduce --fp8-communication",
        "--nproc 2 --batch-size 6 --sharding-strategy grad-op --no-sync --reduce-dtype bf16",
        "--nproc 2 --batch-size 2 --lora-rank 2 --gathered-budget 1",
        "--nproc 2 --batch-size 4 --sharding-strategy none",
        "--nproc 4 --batch-size 4 --sequence-parallel 2 --lora-rank 2 --base-dtype int8",
        "--nproc 3 --batch-size 3 --optimizer adamw-8bit --token-tiles 2",
    ] {
        let flags = format!("--random-init {flags}");
        let planned = plan(model.path(), &format!("{flags} --seq-len 4"));
        assert_eq!(
            planned["sent"]["total"],
            train(model.path(), 4, &flags).1["sent_bytes"],
            "{flags}"
        );
    }
}

/// The peak that a run prints, less that of the program with next to no model.
#[test]
fn the_peak_is_within_a_tenth_of_a_runs() {
    let peak = |model: &Path, tokens, flags: &str| {
        let printed = train(model, tokens, flags).0;
        let before = printed.rsplit_once(" MiB of RAM").unwrap().0;
        before.rsplit(' ').next().unwrap().parse::<f64>().unwrap() * f64::from(1 << 20)
    };
    let program = peak(llama(2, 2, 1).path(), 2, "--random-init");
    for (model, tokens, flags, most) in [
        (llama(32, 128, 24), 32, "--batch-size 128 --micro-batch-size 128", "activations"),
        (llama(512, 1024, 6), 2, "--batch-size 2 --param-dtype bf16", "optimizer"),
        (llama(512, 1024, 12), 2, "--batch-size 2 --optimizer adamw-8bit", "weights"),
        (llama(512, 2048, 24), 2, "--batch-size 1 --lora-rank 1 --base-dtype int8", "weights"),
        (
            llama(64, 1024, 16),
            32,
            "--batch-size 256 --micro-batch-size 256 --token-tiles 512",
            "activations",
        ),
    ] {
        let flags = format!("--random-init {flags}");
        let planned = plan(model.path(), &format!("{flags} --seq-len {tokens}"));
        let (total, measured) =
            (number(&planned, "/peak/total"), peak(model.path(), tokens, &flags) - program);
        println!("{flags}: {total} bytes planned, {measured} measured");
        assert!((total / measured - 1.).abs() < 0.1, "{measured} bytes, against {planned:#}");
        assert!(number(&planned, &format!("/peak/{most}")) > 0.35 * total, "{planned:#}");
    }
}

#[test]
fn wan_14b_on_512_gpus_is_planned_in_little_memory() {
    let model = wan(40);
    let flags = "--device cuda --nproc 8 --world-size 512 --batch-size 512 --clip-size 1x480x832";
    let planned = plan(model.path(), &format!("{flags} --shard-size 8 --activation-checkpointing"));
    // As diffusers counts them.
    let parameters = 14_288_491_584.;
    assert_eq!(number(&planned, "/parameters"), parameters);
    assert_eq!(number(&planned, "/tokens"), 30. * 52.);
    assert_eq!(planned["units"].as_array().unwrap().len(), 3 + 40 * 4);
    for (pointer, bytes) in [
        ("/peak/weights", 4. / 8.),
        ("/peak/optimizer", 8. / 8.),
        ("/sent/reduce_scatter", 4. * 7. / 8.),
        ("/sent/all_reduce", 2. * 4. / 8. * 63. / 64.),
        ("/sent/between_hosts", 2. * 4. / 8. * 63. / 64.),
    ] {
        let ratio = number(&planned, pointer) / (bytes * parameters);
        assert!((ratio - 1.).abs() < 1e-3, "{pointer} is off by a factor of {ratio}");
    }
}

#[test]
fn each_flag_moves_the_memory_that_it_should() {
    let model = wan(4);
    let plan = |flags: &str| {
        plan(model.path(), &format!("--device cuda --nproc 8 --clip-size 5x480x832 {flags}"))
    };
    let usual = plan("");
    let shards = number(&usual, "/peak/weights");
    for (flags, pointer, least, most) in [
        ("--activation-checkpointing", "/highest/activations", 0.3, 0.8),
        ("--batch-size 16 --micro-batch-size 2", "/highest/activations", 1.5, 2.),
        ("--sharding-strategy grad-op", "/highest/gathered", 4., 6.),
        ("--ema-decay 0.9", "/peak/optimizer", 1.499, 1.501),
        ("--batch-size 16 --no-sync", "/highest/gradients", 2., 9.),
        ("--lora-rank 1 --stored-dtype bf16", "/peak/weights", 0.5, 0.501),
    ] {
        let ratio = number(&plan(flags), pointer) / number(&usual, pointer);
        assert!((least..most).contains(&ratio), "{flags} multiplies {pointer} by {ratio}");
    }
    let offloaded = plan("--cpu-offload");
    assert_eq!(number(&offloaded, "/peak/weights") + number(&offloaded, "/peak/optimizer"), 0.);
    assert!((4. ..4.4).contains(&(number(&offloaded, "/host/total") / shards)), "{offloaded:#}");
    // Two micro-batches are read ahead, each with a caption, noisy latents and their flow.
    let read_ahead = 2. * 4. * (512. * 4096. + 2. * 16. * 2. * 60. * 104.);
    assert!((0. ..0.01 * shards).contains(&(number(&usual, "/host/total") - read_ahead)));
}

#[test]
fn kept_attention_is_an_output_and_a_log_sum_a_head() {
    let activations = |layers, flags: &str| {
        let flags = format!(
            "--device cuda --clip-size 5x480x832 --batch-size 1 --activation-checkpointing {flags}"
        );
        let planned = plan(wan(layers).path(), &flags);
        // Each of 40 heads has 128 outputs in bf16, and a log-sum in f32.
        let of_a_call = number(&planned, "/tokens") * 40. * (128. * 2. + 4.);
        number(&planned, "/highest/activations") / of_a_call
    };
    let kept = |layers| activations(layers, "--keep-attention") - activations(layers, "");
    // A block attends to itself and to the text.
    let per_block = (kept(6) - kept(4)) / 2.;
    assert!((per_block - 2.).abs() < 0.01, "{per_block}");
}

#[test]
fn every_kind_of_wan_is_planned_from_its_original_config() {
    let original = |kind: &str, inputs: usize, outputs: usize| {
        folder_of(json!({
            "_class_name": "WanModel", "model_type": kind, "in_dim": inputs, "out_dim": outputs, "dim": 256,
            "ffn_dim": 512, "num_heads": 2, "num_layers": 1, "freq_dim": 256, "text_len": 512, "eps": 1e-6,
        }))
    };
    for (model, flags, tokens) in [
        (original("t2v", 16, 16), "", 2. * 4. * 6.),
        (original("i2v", 36, 16), "", 2. * 4. * 6.),
        (original("ti2v", 48, 48), "--clean-first-frame", 2. * 2. * 3.),
    ] {
        let planned = plan(model.path(), &format!("--clip-size 5x64x96 --batch-size 1 {flags}"));
        assert_eq!(number(&planned, "/tokens"), tokens);
    }
}

#[test]
fn parallel_experts_get_even_loads() {
    let planned =
        plan(&fixture("moe/model"), "--nproc 2 --batch-size 2 --seq-len 32 --expert-parallel 2");
    let config = read_json(&fixture("moe/model/config.json"));
    let units = planned["units"].as_array().unwrap().iter();
    let layers = units.filter(|unit| unit["name"].as_str().unwrap().ends_with("experts")).count();
    let rows = 32. * number(&config, "/num_experts_per_tok");
    // Half of the rows leave, in each direction of each pass.
    let want = layers as f64 * 4. * rows / 2. * number(&config, "/hidden_size") * 4.;
    assert!(
        want > 0. && (number(&planned, "/sent/all_to_all") / want - 1.).abs() < 0.05,
        "{planned:#}"
    );
}

#[test]
fn the_advice_fits_and_gives_way_as_the_limit_falls() {
    let model = llama(1024, 4096, 8);
    let flags = "--device cuda --nproc 2 --world-size 4 --batch-size 8 --seq-len 8192";
    let advice_in = |limit: f64| {
        let advice =
            plan(model.path(), &format!("{flags} --memory-limit {limit}"))["advice"].take();
        let words = advice["flags"].as_array().unwrap().iter().map(|word| word.as_str().unwrap());
        let words = Vec::from_iter(words).join(" ");
        assert_eq!(plan(model.path(), &format!("{flags} {words}"))["peak"], advice["peak"]);
        assert!(number(&advice, "/peak/total") <= 0.9 * limit * GIB);
        words
    };
    let roomy = advice_in(80.);
    assert!(
        roomy.contains("--micro-batch-size 2 --shard-size 2") && !roomy.contains("checkpointing"),
        "{roomy}"
    );
    let limit_for = |more: &str| {
        number(&plan(model.path(), &format!("{flags} {more}")), "/peak/total") / 0.9 / GIB
    };
    let tight = advice_in(1.01 * limit_for("--activation-checkpointing"));
    assert!(tight.contains("--activation-checkpointing") && !tight.contains("offload"), "{tight}");
    assert!(!tight.contains("--keep-attention"), "{tight}");
    let keeping = advice_in(1.01 * limit_for("--activation-checkpointing --keep-attention"));
    assert_says(&keeping, &["--activation-checkpointing --keep-attention"]);
    let tighter = advice_in(0.99 * limit_for("--activation-checkpointing"));
    assert!(
        tighter.contains("--offload-activations") && !tighter.contains("--cpu-offload"),
        "{tighter}"
    );
    let lean = "--offload-activations --no-prefetch --sequence-parallel 2 --token-tiles";
    assert_says(&advice_in(0.99 * limit_for(lean)), &["--cpu-offload"]);
    let refusal = fails(&mut finetune(model.path(), &format!("{flags} --plan --memory-limit 0.1")));
    assert_says(&refusal, &["model.layers.*", "do not fit", "None do", "no settings fit"]);
}

#[test]
fn a_wan_14b_lora_fits_small_cards() {
    let (model, flags) =
        (wan(40), "--device cuda --lora-rank 32 --batch-size 1 --offload-activations");
    for (more, limit) in [
        ("--clip-size 81x480x832 --cpu-offload --token-tiles", 8.),
        ("--clip-size 81x720x1280 --cpu-offload --token-tiles --no-prefetch", 12.),
        ("--clip-size 81x720x1280 --nproc 8 --sequence-parallel 8 --no-prefetch", 8.),
    ] {
        let peak = number(&plan(model.path(), &format!("{flags} {more}")), "/peak/total") / GIB;
        assert!(peak <= 0.9 * limit, "{more} needs {peak} GiB");
    }
}

#[test]
fn a_plan_is_for_a_rank_with_the_most_heads() {
    let model = folder_of(
        json!({"_class_name": "WanTransformer3DModel", "num_layers": 1, "num_attention_heads": 1}),
    );
    let planned =
        plan(model.path(), "--clip-size 1x64x64 --batch-size 1 --nproc 2 --sequence-parallel 2");
    let again = plan(
        model.path(),
        "--clip-size 1x64x64 --batch-size 1 --nproc 2 --sequence-parallel 2 --activation-checkpointing",
    );
    // The rank that has the one head sends back half of its output in a forward pass, and nothing else.
    assert_eq!(
        number(&again, "/sent/all_to_all") - number(&planned, "/sent/all_to_all"),
        8. * 128. * 4.
    );
}

#[test]
fn a_run_plans_with_the_dtype_of_its_files() {
    let folder = Folder::with("llama-indexed");
    let held = || {
        let printed = succeeds(&mut folder.finetune("--lora-rank 1 --memory-limit 1 --steps 1"));
        printed.lines().find(|line| line.starts_with("to fit")).unwrap().to_owned()
    };
    let truly = held();
    folder.change_json("model/config.json", |config| config["dtype"] = "float32".into());
    assert_eq!(held(), truly);
}

#[test]
fn when_nothing_fits_the_plan_gives_the_longest_clip_that_would() {
    let (model, flags) =
        (wan(1), "--device cuda --lora-rank 4 --batch-size 1 --memory-limit 3 --plan=json");
    let advice = |size: &str| {
        let output = finetune(model.path(), &format!("{flags} {size}")).output().unwrap();
        serde_json::from_slice::<Value>(&output.stdout).unwrap()["advice"].take()
    };
    let longest = advice("--clip-size 81x480x832")["longest"].as_str().unwrap().to_owned();
    let frames: usize = longest.split([' ', 'x']).nth(1).unwrap().parse().unwrap();
    assert_eq!(advice(&longest)["fits"], true);
    assert_eq!(advice(&format!("--clip-size {}x480x832", frames + 4))["fits"], false);
}

#[test]
fn a_run_applies_the_choice_and_keeps_flags_of_its_own_that_fit() {
    let (model, flags) = (llama(32, 512, 8), "--random-init --nproc 2 --batch-size 2");
    let peak = |more: &str| {
        number(&plan(model.path(), &format!("{flags} --seq-len 256 {more}")), "/peak/total") / GIB
    };
    let (plain, limit) =
        (train(model.path(), 256, flags).1, 1.01 * peak("--activation-checkpointing") / 0.9);
    let (printed, step) = train(model.path(), 256, &format!("{flags} --memory-limit {limit}"));
    assert_says(&printed, &["to fit in", "--activation-checkpointing"]);
    assert_eq!(step["loss"], plain["loss"]);
    let printed = train(model.path(), 256, &format!("{flags} --memory-limit 1 --no-prefetch")).0;
    assert!(!printed.contains("to fit in"), "{printed}");
    let mut too_little = finetune(model.path(), &format!("{flags} --memory-limit 0.001 --data"));
    let refusal = fails(too_little.arg(model.path().join("rows.safetensors")));
    assert_says(&refusal, &["no settings fit", "--optimizer adamw-8bit"]);
}

#[test]
fn the_advice_overrides_a_shard_size_that_it_does_not_keep() {
    let (model, flags) = (llama(8, 8, 1), "--nproc 4 --batch-size 4 --seq-len 4 --shard-size 2");
    let advice = plan(model.path(), &format!("{flags} --memory-limit 1"))["advice"].take();
    let words = advice["flags"].as_array().unwrap().iter().map(|word| word.as_str().unwrap());
    let words = Vec::from_iter(words).join(" ");
    assert_says(&words, &["--shard-size 4"]);
    assert_eq!(plan(model.path(), &format!("{flags} {words}"))["peak"], advice["peak"]);
}

#[test]
fn a_plan_takes_the_longest_row_of_the_data() {
    let (chat, rows) = (fixture("chat"), fixture("inputs/padded.safetensors"));
    let recorded = read_json(&chat.join("expected.json"));
    let lengths = recorded["chats"].as_array().unwrap().iter().map(|row| number(row, "/tokens"));
    for (flags, tokens) in [
        (format!("--data {}", chat.join("chats.jsonl").display()), lengths.fold(0., f64::max)),
        (format!("--data {}", rows.display()), 7.),
        ("--data absent.jsonl --seq-len 8".into(), 8.),
        ("--data absent.txt".into(), 512.),
    ] {
        assert_eq!(number(&plan(&chat.join("model"), &flags), "/tokens"), tokens, "{flags}");
    }
}

#[test]
fn a_plan_does_not_advise_what_is_on() {
    let model = llama(256, 256, 4);
    let advice = |flags: &str| {
        let printed =
            fails(&mut finetune(model.path(), &format!("--plan --memory-limit 0.0001 {flags}")));
        printed.split_once("These settings").unwrap().1.to_owned()
    };
    assert_says(&advice(""), &["--activation-checkpointing", "LoRA", "--param-dtype bf16"]);
    let rest = advice("--lora-rank 2 --param-dtype bf16 --activation-checkpointing --no-prefetch");
    assert!(["--activation", "LoRA", "bf16"].iter().all(|way| !rest.contains(way)), "{rest}");
    assert_says(&rest, &["leanest already", "more ranks"]);
}

#[test]
fn a_plan_writes_nothing_and_refuses_what_cannot_run() {
    let (wan, llama) = (wan(1), llama(8, 8, 1));
    let flags = "--plan --data missing --output out --metrics m --checkpoint-dir c --tensorboard t";
    let printed = succeeds(finetune(llama.path(), flags).current_dir(llama.path()));
    assert_says(&printed, &["the plan assumes rows of", "cannot train on missing"]);
    assert_eq!(llama.path().read_dir().unwrap().count(), 1);
    for (model, flags, message) in [
        (&wan, "--plan", "needs --clip-size"),
        (&wan, "--plan --clip-size 80x480x832", "1, 5, 9"),
        (&wan, "--plan --clip-size 480x832", "frames, height and width"),
        (&wan, "--plan --clip-size 4001x1600x1600", "at most 1048576"),
        (&wan, "--plan --clip-size 1x16x16 --seq-len 8", "--seq-len is for"),
        (&wan, "--data . --clip-size 1x16x16", "--plan"),
        (&llama, "", "--data"),
        (&llama, "--plan --clip-size 1x16x16", "--clip-size is for"),
        (&llama, "--plan --world-size 12 --nproc 8", "--world-size of 12"),
        (&llama, "--plan --world-size 1000000", "1 to 16384"),
        (&llama, "--plan --world-size 8 --shard-size 3", "does not divide"),
        (&llama, "--plan --memory-limit 80GB", "no unit"),
    ] {
        assert_says(&fails(&mut finetune(model.path(), flags)), &[message]);
    }
}

#[test]
fn a_rehearsal_needs_the_librarys_allocator() {
    let forecast =
        Rehearsal::new(2).run(Mesh::sharded, ShardConfig::new(), linears(1), |model| model.skip());
    assert_fails(forecast, &["ReusingAllocator"]);
}
