//! Data, weights and adapters as users bring them. `fixtures/record_inputs.py` recorded what they must give.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor};
use candle_fsdp_models::llama::Llama;
use candle_nn::VarBuilder;
use serde_json::{Value, json};

use crate::clips::assert_alike;
use crate::support::*;

const WEIGHTS: &str = "model/model.safetensors";
const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

fn recorded() -> Value {
    read_json(&fixture("inputs/expected.json"))
}

/// The loss of the chat fixture's model, by plain candle ops, on one row of `ids`.
fn loss_on(folder: &Folder, ids: &[u32]) -> Result<f64> {
    let config = serde_json::from_value(read_json(&folder.path("model/config.json")))?;
    let vb =
        VarBuilder::from_tensors(read_weights(&folder.path("model")), DType::F32, &Device::Cpu);
    let ids = Tensor::new(ids, &Device::Cpu)?;
    let (logits, last) =
        (Llama::new(&config, vb)?.forward(&ids.unsqueeze(0)?)?.squeeze(0)?, ids.dim(0)? - 1);
    Ok(values(&candle_nn::loss::cross_entropy(
        &logits.narrow(0, 0, last)?,
        &ids.narrow(0, 1, last)?,
    )?)[0])
}

#[test]
fn padding_on_either_side_is_hidden_as_transformers_hides_it() {
    for case in ["llama-indexed", "moe-balanced"] {
        let (folder, data) = (Folder::with(case), fixture("inputs/padded.safetensors"));
        let got = folder
            .losses(&format!("--data {} --batch-size 3 --micro-batch-size 3", data.display()));
        assert_alike(&got, &[recorded()["padded"][case].as_f64().unwrap()]);
    }
}

#[test]
fn whatever_else_a_file_says_of_its_tokens_is_used_or_refused() -> Result<()> {
    let folder = Folder::with("llama-indexed");
    let save = |name: &str, values: [i64; 4]| {
        let tensors = [("input_ids", [4, 5, 6, 7]), (name, values)]
            .map(|(name, row)| (name, Tensor::new(&[row], &Device::Cpu).unwrap()));
        candle_core::safetensors::save(&tensors.into(), folder.path("rows.safetensors")).unwrap();
    };
    save("labels", [-100, -100, 6, 7]);
    let want = folder.losses("--batch-size 1");
    save("completion_mask", [0, 0, 1, 1]);
    assert_eq!(folder.losses("--batch-size 1"), want);
    for (name, values, cause) in [
        ("attention_mask", [1, 0, 1, 1], "between others"),
        ("attention_mask", [1, 1, 2, 2], "0 or 1"),
        ("position_ids", [0, 1, 0, 1], "one sequence"),
        ("weights", [1, 2, 1, 1], "would be ignored"),
    ] {
        save(name, values);
        assert_says(&fails(&mut folder.finetune("")), &[name, cause]);
    }
    Ok(())
}

#[test]
fn a_document_has_one_start_and_one_end_wherever_the_model_names_them() -> Result<()> {
    let folder = Folder::with("chat");
    let tokenizer = candle_fsdp_finetune::tokenizer(folder.bytes("model/tokenizer.json"), None)?;
    let ids = tokenizer.encode("<s>Melt the wax.</s>", false).unwrap().get_ids().to_vec();
    let want = [loss_on(&folder, &ids)?];
    let check = |text: &str| {
        folder.write("a.jsonl", json!({"text": text}).to_string());
        assert_alike(&folder.losses("--data a.jsonl --batch-size 1"), &want);
    };
    ["Melt the wax.", "<s>Melt the wax.", "Melt the wax.</s>", "<s>Melt the wax.</s>"]
        .into_iter()
        .for_each(check);
    for name in ["config.json", "generation_config.json"] {
        folder.change_json(&format!("model/{name}"), |config| config["eos_token_id"] = Value::Null);
        check("Melt the wax.");
    }
    folder.change_json("model/tokenizer.json", |json| {
        let mut added = json["added_tokens"][0].clone();
        (added["id"], added["content"]) = (290.into(), "<|new|>".into());
        json["added_tokens"].as_array_mut().unwrap().push(added);
    });
    folder.write("a.txt", "a<|new|>");
    assert_says(&fails(&mut folder.finetune("--data a.txt")), &["290", "`<|new|>` was added"]);
    Ok(())
}

#[test]
fn as_in_transformers_only_a_llama_loses_the_space_after_a_special_token() -> Result<()> {
    let (folder, world) = (Folder::with("chat"), candle_fsdp::World::single()?);
    folder.write("model/tokenizer.json", std::fs::read(fixture("inputs/llama-2-tokenizer.json"))?);
    for (family, has_space) in [("llama", false), ("phi3", true), ("mistral", true)] {
        folder.change_json("model/config.json", |config| config["model_type"] = family.into());
        let source = candle_fsdp::Source::new(folder.path("model"));
        let prompts =
            candle_fsdp_finetune::Prompts::open(&candle_fsdp::ModelFiles::open(source, &world)?)?;
        let encoding = prompts.tokenizer().encode("</s>a", false).unwrap();
        assert_eq!(encoding.get_tokens()[1].starts_with('▁'), has_space, "{family}");
    }
    Ok(())
}

#[test]
fn a_llama_2_tokenizer_gives_the_tokens_of_transformers() -> Result<()> {
    let json = std::fs::read(fixture("inputs/llama-2-tokenizer.json"))?;
    for case in recorded()["llama-2"].as_array().unwrap() {
        let tokenizer =
            candle_fsdp_finetune::tokenizer(json.clone(), Some(case["config"].to_string().into()))?;
        let encode = |text: &Value| {
            tokenizer.encode(text.as_str().unwrap(), false).unwrap().get_ids().to_vec()
        };
        assert_eq!(
            Value::from_iter(case["texts"].as_array().unwrap().iter().map(encode)),
            case["ids"],
            "{case}"
        );
    }
    Ok(())
}

#[test]
fn every_ordinary_way_to_save_documents_gives_the_same_losses() {
    let (folder, rows) = (
        Folder::with("chat"),
        [json!({"text": "Wax\nmelts."}), json!({"text": "Wicks é", "label": 1})],
    );
    let lines = format!("{}\n{}\n", rows[0], rows[1]);
    let losses = |name: &str, bytes: &[u8]| {
        folder.write(name, bytes);
        folder.losses(&format!("--data {name} --seq-len 8 --batch-size 1"))
    };
    let want = losses("a.jsonl", lines.as_bytes());
    let utf_16 =
        Vec::from_iter(format!("\u{feff}{lines}").encode_utf16().flat_map(u16::to_le_bytes));
    assert_eq!(losses("a.jsonl", &utf_16), want);
    for (name, text) in [
        ("a.jsonl", format!("{:#}", json!(rows))),
        ("a.json", json!(rows).to_string()),
        ("a.JSONL", format!("{:#}\r\n\u{feff}{:#}", rows[0], rows[1])),
    ] {
        assert_eq!(losses(name, text.as_bytes()), want, "{text}");
    }
    (0..2).for_each(|at| folder.write(&format!("{at}.jsonl"), rows[at].to_string()));
    assert_eq!(folder.losses("--data 0.jsonl --data 1.jsonl --seq-len 8 --batch-size 1"), want);
    folder.write("run.toml", "data = ['0.jsonl', '1.jsonl']");
    assert_eq!(folder.losses("--config run.toml --seq-len 8 --batch-size 1 --output out"), want);
    assert_eq!(folder.losses("--config out/finetune.toml"), want);

    folder.write("a.jsonl", format!("{lines}{{\"text\": \"cut \\ud83d\"}}"));
    assert_says(&fails(&mut folder.finetune("--data a.jsonl")), &["line 3", "surrogate"]);
}

#[test]
fn padding_after_the_last_token_costs_nothing_and_a_length_past_the_models_is_pointed_out() {
    let folder = Folder::with("chat");
    folder.write("a.txt", "Melt the wax.");
    let want = folder.losses("--data a.txt --batch-size 1");
    assert_eq!(folder.losses("--data a.txt --batch-size 1 --seq-len 1048576"), want);
    assert_says(&succeeds(&mut folder.finetune("--data a.txt --seq-len 4096")), &["at most 2048"]);
}

#[test]
fn a_path_that_is_not_text_and_a_huge_config_are_refused_by_name() {
    let folder = Folder::with("llama-tied");
    for flag in ["--data", "--model"] {
        let printed = fails(folder.finetune(flag).arg(OsStr::from_bytes(b"caf\xe9.txt")));
        assert_says(&printed, &[&format!("{flag} is"), "not UTF-8"]);
    }
    folder.write("run.toml", "x".repeat(2 << 20));
    assert_says(&fails(&mut folder.finetune("--config run.toml")), &["limit of 1 MiB"]);
    folder.write("run.toml", "x".repeat(100_000));
    assert!(fails(&mut folder.finetune("--config run.toml")).len() < 300);
    // The working directory is no flag, and need not be text.
    let inner = folder.path("").join(OsStr::from_bytes(b"caf\xe9"));
    copy_folder(&folder.path("model"), &inner.join("model"));
    succeeds(
        folder
            .finetune("--data ../rows.safetensors --steps 1 --nproc 2 --output out")
            .current_dir(inner),
    );
}

#[test]
fn a_job_that_runs_out_of_memory_says_what_to_lower() {
    let folder = Folder::with("llama-tied");
    let finetune = folder.finetune("--batch-size 190000 --micro-batch-size 190000 --steps 1");
    let mut limited = std::process::Command::new("sh");
    limited
        .current_dir(folder.path(""))
        .args(["-c", "ulimit -v 700000 && exec \"$@\"", "sh"])
        .env("RAYON_NUM_THREADS", "1");
    let printed = fails(limited.arg(finetune.get_program()).args(finetune.get_args()));
    assert_says(&printed, &["there is no memory", "a lower --micro-batch-size"]);
}

#[test]
fn tied_weights_load_as_files_hold_them() -> Result<()> {
    let folder = Folder::with("llama-tied");
    let (flags, table) = (
        "--steps 1 --nproc 2 --output out",
        read_weights(&folder.path("model"))[EMBEDDING].clone(),
    );
    let tied = folder.losses(flags);
    folder.change_tensors(WEIGHTS, |all| drop(all.insert(HEAD.into(), table.clone())));
    assert_eq!(folder.losses(flags), tied);
    folder.change_tensors(WEIGHTS, |all| drop(all.remove(EMBEDDING)));
    assert_eq!(folder.losses(flags), tied);
    assert!(!read_weights(&folder.path("out")).contains_key(HEAD));
    succeeds(&mut folder.finetune("--steps 1 --lora-rank 2 --checkpoint-dir run"));
    succeeds(&mut folder.run("candle-fsdp-checkpoint", "convert run merged --base model"));

    folder.change_tensors(WEIGHTS, |all| {
        all.extend([(EMBEDDING.into(), table.clone()), (HEAD.into(), noise(table.shape(), 0))])
    });
    let (apart, unsharded) = (folder.losses(flags), loss_on(&folder, &[1, 2, 3])?);
    assert_eq!(read_json(&folder.path("out/config.json"))["tie_word_embeddings"], false);
    folder.change_json("model/config.json", |config| config["tie_word_embeddings"] = false.into());
    assert!(
        apart != tied
            && apart == folder.losses(flags)
            && unsharded == loss_on(&folder, &[1, 2, 3])?
    );
    Ok(())
}

#[test]
fn weights_that_were_saved_under_a_wrapper_load_and_are_exported_without_it() {
    let wrappers: [fn(&str) -> String; 4] = [
        |name| format!("_orig_mod.{name}"),
        |name| format!("module.module._orig_mod.{name}"),
        |name| name.replace(".mlp", "._checkpoint_wrapped_module._fsdp_wrapped_module.mlp"),
        |name| format!("policy.model.{name}"),
    ];
    for case in ["llama-tied", "moe"] {
        let want = Folder::with(case).losses("--steps 1");
        for wrap in wrappers {
            let folder = Folder::with(case);
            folder.change_tensors(WEIGHTS, |all| {
                *all = all.drain().map(|(name, tensor)| (wrap(&name), tensor)).collect()
            });
            assert_alike(&folder.losses("--steps 1 --nproc 2 --output out"), &want);
            assert!(read_weights(&folder.path("out")).contains_key("model.norm.weight"));
        }
    }
}

#[test]
fn an_rslora_of_mixed_ranks_and_alphas_gives_the_loss_of_peft() {
    let folder = Folder::with("llama-indexed");
    copy_folder(&fixture("inputs/adapter"), &folder.path("adapter"));
    let (flags, want) =
        ("--lora-init adapter --batch-size 7 --nproc 2", [recorded()["adapter"].as_f64().unwrap()]);
    assert_alike(&folder.losses(&format!("{flags} --output out")), &want);
    assert_alike(&folder.losses("--lora-init out --batch-size 7"), &want);
    // What was added to reach one rank trains too.
    succeeds(&mut folder.finetune(&format!("{flags} --output trained")));
    let up = &read_weights(&folder.path("trained"))["base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight"];
    assert!(values(&up.narrow(1, 2, 2).unwrap()).iter().all(|value| *value != 0.));

    let plain = folder.read("adapter/adapter_config.json");
    for (key, value, cause) in [
        ("init_lora_weights", json!("pissa_niter_4"), "path_initial_model_for_weight_conversion"),
        ("init_lora_weights", json!("OLoRA"), "base that had been changed"),
        ("alora_invocation_tokens", json!([1]), "only plain LoRA"),
        ("layer_replication", json!([[0, 1]]), "only plain LoRA"),
    ] {
        folder.write("adapter/adapter_config.json", &plain);
        folder.change_json("adapter/adapter_config.json", |config| config[key] = value);
        assert_says(&fails(&mut folder.finetune(flags)), &[key, cause]);
    }
}
