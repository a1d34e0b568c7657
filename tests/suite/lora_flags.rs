//! `finetune` with the habits of TRL and PEFT: tokens, whole modules, the best checkpoint, merging and evaluating.

use candle_core::Tensor;
use serde_json::json;

use crate::support::*;
use crate::toy::names_in;

const ROWS: &str = "base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta";
const LORA: &str = "--data chats.jsonl --lora-rank 2 --lr 3e-2 --batch-size 2";

fn chat() -> Folder {
    let folder = Folder::with("chat");
    std::fs::copy(fixture("chat/chats.jsonl"), folder.path("chats.jsonl")).unwrap();
    folder
}

fn column(folder: &Folder, key: &str) -> Vec<f64> {
    read_lines(&folder.path("metrics")).iter().filter_map(|line| line[key].as_f64()).collect()
}

/// The loss that a run with no training data prints.
#[track_caller]
fn evaluated(folder: &Folder, flags: &str) -> f64 {
    let printed = succeeds(&mut folder.run("finetune", flags));
    let (_, rest) = printed.split_once("validation loss ").unwrap();
    rest.split_whitespace().next().unwrap().parse().unwrap()
}

#[track_caller]
fn assert_near(got: f64, want: f64) {
    assert!((got / want - 1.).abs() < 1e-5, "{got}, not {want}");
}

#[test]
fn a_lora_trains_the_templates_tokens_and_its_folder_is_ready_to_use() {
    let folder = chat();
    let run = format!("{LORA} --steps 3 --nproc 3 --validation-data chats.jsonl --metrics metrics");
    succeeds(
        &mut folder
            .finetune(&format!("{run} --lora-dropout 0.05 --base-dtype bf16 --output tuned")),
    );
    let config = read_json(&folder.path("tuned/adapter_config.json"));
    assert_eq!(config["trainable_token_indices"], json!({"model.embed_tokens": [0, 1, 2]}));
    assert_eq!(config["lora_dropout"], 0.05);
    let table = read_weights(&folder.path("model")).remove("model.embed_tokens.weight").unwrap();
    let moved =
        distance(&read_weights(&folder.path("tuned"))[ROWS], &table.narrow(0, 0, 3).unwrap());
    assert!((0.03..0.5).contains(&moved), "{moved}");
    for name in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"] {
        assert_eq!(folder.read(&format!("tuned/{name}")), folder.read(&format!("model/{name}")));
    }
    // Validation has no dropout, so it is the loss of the adapter that was saved.
    let evaluate =
        "--model model --lora-init tuned --base-dtype bf16 --validation-data chats.jsonl";
    assert_near(evaluated(&folder, evaluate), column(&folder, "validation_loss")[0]);

    succeeds(
        &mut folder.finetune(&format!("{LORA} --steps 1 --freeze-template-tokens --output frozen")),
    );
    assert!(!read_weights(&folder.path("frozen")).contains_key(ROWS));
    succeeds(&mut folder.finetune(&format!("{LORA} --plan")));
}

#[test]
fn rows_train_alike_under_the_options_that_leave_the_result_alone() {
    let folder = chat();
    let losses = |flags: &str| {
        folder.write("metrics", "");
        succeeds(
            &mut folder
                .finetune(&format!("{LORA} --steps 3 --metrics metrics --base-dtype int8 {flags}")),
        );
        column(&folder, "loss")
    };
    let usual = losses("");
    for flags in [
        "--nproc 2 --sequence-parallel 2 --token-tiles 16 --activation-checkpointing",
        "--nproc 3 --micro-batch-tokens 4096 --no-sync --gathered-budget 1",
    ] {
        let other = losses(flags);
        (0..3).for_each(|step| assert_near(other[step], usual[step]));
    }
}

#[test]
fn rows_train_alike_beside_experts_that_are_shared_out() {
    let folder = chat();
    let mut config = read_json(&fixture("moe/model/config.json"));
    config["vocab_size"] = 290.into();
    folder.write("model/config.json", config.to_string());
    let rows = |flags: &str| {
        let run = format!("{LORA} --steps 3 --adam-eps 1e-4 --output tuned {flags}");
        succeeds(&mut folder.finetune(&run));
        read_weights(&folder.path("tuned")).remove(ROWS).unwrap()
    };
    succeeds(&mut folder.finetune("--data chats.jsonl --random-init --steps 0 --output drawn"));
    std::fs::rename(folder.path("drawn/model.safetensors"), folder.path("model/model.safetensors"))
        .unwrap();
    let (start, usual) = (rows("--lr 0"), rows(""));
    let error = distance(&rows("--nproc 2 --expert-parallel 2"), &usual);
    assert!(error < 1e-3 * distance(&start, &usual), "{error}");
}

#[test]
fn a_card_names_only_a_base_on_the_hub_and_spares_the_users_own() {
    let (folder, cached) = (chat(), "hub/models--acme--tiny/snapshots/0123");
    copy_folder(&folder.path("model"), &folder.path(cached));
    let card_of = |model: &str, flags: &str| {
        let flags = format!(
            "{LORA} --steps 0 --output out --overwrite {flags} --model {}",
            folder.path(model).display()
        );
        succeeds(&mut folder.finetune(&flags));
        std::fs::read_to_string(folder.path("out/README.md")).unwrap_or_default()
    };
    let (local, of_hub) = (card_of("model", ""), card_of(cached, ""));
    assert_says(&of_hub, &["base_model: \"acme/tiny\"", "library_name: peft", "| Rank | 2 |"]);
    let private = folder.path("").file_name().unwrap().to_string_lossy().into_owned();
    assert!(!local.contains("base_model:") && !(local + &of_hub).contains(&private));
    assert_eq!(card_of("model", "--lora-merge"), "");
    folder.write("out/README.md", "Mine");
    assert_eq!([card_of("model", ""), card_of("model", "--lora-merge")], ["Mine"; 2]);
}

#[test]
fn a_run_that_trained_no_rows_resumes_without_them() {
    let folder = chat();
    let run = format!("{LORA} --metrics metrics --resume");
    succeeds(
        &mut folder
            .finetune(&format!("{run} --checkpoint-dir whole --steps 4 --freeze-template-tokens")),
    );
    let want = column(&folder, "loss");
    folder.write("metrics", "");
    succeeds(
        &mut folder
            .finetune(&format!("{run} --checkpoint-dir run --steps 2 --freeze-template-tokens")),
    );
    let printed = succeeds(&mut folder.finetune(&format!("{run} --checkpoint-dir run --steps 4")));
    assert_says(&printed, &["a new run would train [0, 1, 2]"]);
    assert_eq!(column(&folder, "loss"), want);
}

#[test]
fn new_tokens_and_whole_modules_follow_an_adapter_through_a_resume_and_a_merge() {
    let folder = chat();
    let template =
        folder.read("model/chat_template.jinja").replace("eos_token + ", "'<|done|>' + ");
    folder.write("done.jinja", template);
    folder.change_json("model/tokenizer_config.json", |config| {
        config["added_tokens_decoder"] = json!({})
    });
    for (out, modules, saved) in
        [("rows", "norm", ROWS), ("table", "lm_head", "base_model.model.lm_head.weight")]
    {
        folder.write("metrics", "");
        let run = format!(
            "{LORA} --chat-template done.jinja --add-special-tokens <|done|> --add-tokens brief. --resume \
             --lora-modules-to-save {modules} --validation-data chats.jsonl --metrics metrics --checkpoint-dir {out}-run"
        );
        succeeds(&mut folder.finetune(&format!("{run} --steps 1 --nproc 2")));
        succeeds(&mut folder.finetune(&format!("{run} --steps 3 --output {out}")));
        let (want, weights) =
            (column(&folder, "validation_loss")[1], read_weights(&folder.path(out)));
        assert_eq!(weights[saved].dims(), [if out == "rows" { 5 } else { 292 }, 8]);

        let merge =
            format!("--model model --lora-init {out} --lora-merge --output {out}-merged --nproc 2");
        succeeds(&mut folder.run("finetune", &merge));
        let of = |name: &str| read_json(&folder.path(&format!("{out}-merged/{name}.json")));
        assert_eq!(of("config")["vocab_size"], 292);
        assert_eq!(of("generation_config")["eos_token_id"], json!([2, 290]));
        assert_eq!(of("tokenizer_config")["added_tokens_decoder"]["290"]["content"], "<|done|>");
        assert_eq!(of("tokenizer")["added_tokens"][4]["special"], false);
        for model in [format!("model --lora-init {out}"), format!("{out}-merged --nproc 3")] {
            assert_near(
                evaluated(&folder, &format!("--validation-data chats.jsonl --model {model}")),
                want,
            );
        }
    }
    succeeds(
        &mut folder.finetune("--data chats.jsonl --add-tokens brief. --steps 1 --output full"),
    );
    assert_eq!(read_weights(&folder.path("full"))["model.embed_tokens.weight"].dims(), [291, 8]);
}

#[test]
fn the_best_checkpoint_is_kept_through_a_resume_and_can_be_exported() {
    let folder = Folder::with("llama-tied");
    let rows =
        candle_core::safetensors::load(folder.path("rows.safetensors"), &candle_core::Device::Cpu)
            .unwrap();
    for (name, first, count) in [("training", 0, 3), ("held", 2, 3), ("other", 0, 1)] {
        let part =
            |(name, all): (&String, &Tensor)| (name.clone(), all.narrow(0, first, count).unwrap());
        candle_core::safetensors::save(
            &rows.iter().map(part).collect(),
            folder.path(&format!("{name}.safetensors")),
        )
        .unwrap();
    }
    let run = "--data training.safetensors --batch-size 3 --lr 2e-2 --nproc 2 --validate-every 1 --metrics metrics \
               --checkpoint-dir run --resume --keep-checkpoints 1 --checkpoint-every 1 --async-checkpoints";
    let held = "--validation-data held.safetensors";
    succeeds(&mut folder.finetune(&format!("{run} {held} --steps 10")));
    succeeds(&mut folder.finetune(&format!("{run} {held} --steps 12 --output best --output-best")));
    let losses = column(&folder, "validation_loss");
    let (step, lowest) = (1..).zip(losses.clone()).min_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
    assert!(step < 9, "the run must overfit: {losses:?}");
    let kept = || {
        Vec::from_iter(
            names_in(&folder.path("run")).into_iter().filter(|name| name.starts_with("step")),
        )
    };
    assert_eq!(kept(), [step, 12].map(|step: u64| format!("step-{step:08}")));
    assert_near(evaluated(&folder, &format!("--model best {held}")), lowest);
    succeeds(&mut folder.run("candle-fsdp-checkpoint", "convert run converted --best"));
    assert_eq!(folder.bytes("converted/model.safetensors"), folder.bytes("best/model.safetensors"));

    let printed = succeeds(
        &mut folder.finetune(&format!("{run} --validation-data other.safetensors --steps 13")),
    );
    assert_says(&printed, &["chosen afresh"]);
    assert_eq!(kept(), ["step-00000013"]);
}

#[test]
fn betas_and_a_warm_up_ratio_reach_the_optimizer() {
    let folder = Folder::with("llama-tied");
    let flags = "--steps 7 --lr 0.3 --warmup-ratio 0.3 --adam-beta1 0.8 --adam-beta2 0.95 --checkpoint-dir run";
    succeeds(&mut folder.finetune(&format!("{flags} --metrics metrics")));
    let rates = Vec::from_iter(column(&folder, "lr").iter().map(|rate| (rate * 100.).round()));
    assert_eq!(rates, [0., 10., 20., 30., 30., 30., 30.]);
    let saved = read_json(&folder.path("run/step-00000007/part-00000.json"));
    let settings = &saved["values"]["trainer/optimizer/settings"];
    assert_eq!([&settings["beta1"]["$f64"], &settings["beta2"]["$f64"]], ["0.8", "0.95"]);
}

#[test]
fn flags_that_cannot_apply_are_refused_by_name() {
    let folder = chat();
    for (flags, says) in [
        ("--validation-data chats.jsonl --lr 1", "--lr is for training"),
        ("--validation-data chats.jsonl --lora-rank 2", "no --data"),
        ("--validation-data chats.jsonl --output out", "--lora-merge"),
        ("--data chats.jsonl --lora-rank 2 --lora-tokens <none>", "--add-tokens"),
        ("--data chats.jsonl --lora-rank 2 --lora-target q_proj,qkv", "q_proj, k_proj"),
        ("--data chats.jsonl --lora-rank 2 --lora-dropout 1", "less than 1"),
        ("--data chats.jsonl --add-tokens a,,b", "empty"),
        ("--data chats.jsonl --output out --output-best", "--checkpoint-dir"),
    ] {
        assert_says(&fails(&mut folder.finetune(flags)), &[says]);
    }
    let wan = Folder::with("wan");
    assert_says(
        &fails(&mut wan.finetune("--add-tokens a")),
        &["--add-tokens needs a language model"],
    );
    let printed =
        fails(&mut wan.finetune("--lora-rank 2 --lora-modules-to-save proj_out --output out"));
    assert_says(&printed, &["proj_out", "save the merged model"]);
    assert!(!printed.contains("step 1"));
}
