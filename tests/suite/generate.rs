//! `generate`, and each family through `finetune`'s adapters, exports and plans.

use candle_core::{DType, Device};
use serde_json::json;

use crate::families::FAMILIES;
use crate::support::*;

#[test]
fn an_adapter_brings_its_template_and_the_answer_ends_with_its_turn() {
    let folder = Folder::with("llama-indexed");
    llama_with_tokenizer(&folder.path("model"));
    // The model's end token is `>`.
    let template = "{% for m in messages %}{{ m.role[0] }} {{ m.content }}>{% endfor %}{{ 'a ' if add_generation_prompt }}";
    folder.write("turns.jinja", template);
    let chat = |turns: &[(&str, &str)]| {
        let messages =
            turns.iter().map(|(role, content)| json!({"role": role, "content": content}));
        format!("{}\n", json!({"messages": Vec::from_iter(messages)}))
    };
    let plain = chat(&[("user", "cat"), ("assistant", "purr")]);
    folder.write(
        "chats.jsonl",
        plain + &chat(&[("system", "lie"), ("user", "cat"), ("assistant", "bark")]),
    );
    succeeds(&mut folder.finetune(
        "--data chats.jsonl --chat-template turns.jinja --lora-rank 8 --steps 80 --batch-size 2 --lr 1e-2 --output out",
    ));

    let generate = |flags: &str| folder.run("generate", &format!("model cat --chat {flags}"));
    assert_eq!(succeeds(&mut generate("--adapter out")), "purr\n");
    assert_eq!(succeeds(&mut generate("--adapter out --system lie --nproc 2")), "bark\n");
    assert_eq!(succeeds(&mut generate("--adapter out --tokens 2")), "pu\n");
    assert_ne!(succeeds(&mut generate("--chat-template turns.jinja")), "purr\n");
    assert_says(&fails(&mut generate("")), &["no chat template", "--chat-template"]);
}

#[test]
fn every_familys_adapter_and_merged_export_generate_alike_and_have_the_files_names() {
    let letters = Folder::with("llama-indexed");
    llama_with_tokenizer(&letters.path("model"));
    for family in FAMILIES {
        let folder = Folder::with(&format!("families/{family}"));
        folder.write("model/tokenizer.json", letters.bytes("model/tokenizer.json"));
        // A model that names no end token never stops early.
        folder.change_json("model/config.json", |config| config["eos_token_id"] = json!([]));
        if family == "gemma3" {
            let class = json!(["Gemma3ForConditionalGeneration"]);
            folder.change_json("model/config.json", |config| config["architectures"] = class);
        }
        let ids = read_weights(&fixture("families").join(family))["ids"].reshape((2, 11)).unwrap();
        ids.save_safetensors("input_ids", folder.path("rows.safetensors")).unwrap();
        let finetune =
            |flags: &str| succeeds(&mut folder.finetune(&format!("--batch-size 2 {flags}")));
        let generate =
            |flags: &str| succeeds(&mut folder.run("generate", &format!("{flags} abc --tokens 8")));

        finetune("--lora-rank 2 --lora-alpha 8 --steps 4 --lr 0.1 --nproc 2 --output adapter");
        finetune("--lora-init adapter --lora-merge --steps 0 --output merged");
        let adapted = generate("model --adapter adapter");
        assert_eq!(adapted, generate("merged"), "{family}");
        assert_ne!(adapted, generate("model"), "{family}");
        finetune("--plan --lora-rank 2 --base-dtype int8 --nproc 2 --micro-batch-tokens 22");

        let (before, after) =
            (read_weights(&folder.path("model")), read_weights(&folder.path("merged")));
        let lost = Vec::from_iter(before.keys().filter(|name| !after.contains_key(*name)));
        assert_eq!(lost, Vec::from_iter((family == "gpt2").then_some("h.0.attn.bias")), "{family}");
        assert_eq!(after.len() + lost.len(), before.len(), "{family}");

        let config = read_json(&folder.path("adapter/adapter_config.json"));
        assert_eq!(config["fan_in_fan_out"], family == "gpt2");
        let lists =
            |module: &str| config["target_modules"].as_array().unwrap().contains(&json!(module));
        let modules: &[&str] = match family {
            "gpt2" => &["transformer.h.0.attn.c_attn"],
            "gemma3" => &["model.language_model.layers.0.mlp.up_proj"],
            "mixtral" => &["model.layers.0.block_sparse_moe.gate", "model.layers.0.mlp.gate"],
            _ => &["model.layers.0.self_attn.o_proj"],
        };
        assert!(modules.iter().all(|module| lists(module)), "{config}");

        if family == "mixtral" {
            let flags = "--lora-rank 2 --lora-modules-to-save gate --output routers";
            assert_says(&fails(&mut folder.finetune(flags)), &["block_sparse_moe.gate", "merged"]);
        }
        if family == "gemma3" {
            assert_eq!(config["task_type"], "CAUSAL_LM");
            // Before version 4.52, transformers named the layers as the released files do.
            let older = read_weights(&folder.path("adapter")).into_iter().map(|(name, tensor)| {
                (name.replace(".model.language_model.", ".language_model.model."), tensor)
            });
            let file = folder.path("adapter/adapter_model.safetensors");
            candle_core::safetensors::save(&older.collect(), file).unwrap();
            assert_eq!(generate("model --adapter adapter"), adapted);
        }
    }
}

#[test]
fn candle_transformers_llama_loads_an_export_and_continues_a_text_alike() -> anyhow::Result<()> {
    use candle_transformers::models::llama::{Cache, Llama, LlamaConfig};

    let folder = Folder::with("llama-indexed");
    llama_with_tokenizer(&folder.path("model"));
    // candle-transformers reads only transformers 4's spelling.
    folder.change_json("model/config.json", |config| {
        config["rope_theta"] = config["rope_parameters"]["rope_theta"].clone();
    });
    folder.write("text.txt", "thequickbrownfox");
    succeeds(
        &mut folder.finetune("--data text.txt --steps 10 --batch-size 1 --lr 1e-2 --output out"),
    );

    let config =
        serde_json::from_str::<LlamaConfig>(&folder.read("out/config.json"))?.into_config(false);
    let vb = candle_nn::VarBuilder::from_tensors(
        read_weights(&folder.path("out")),
        DType::F32,
        &Device::Cpu,
    );
    let (llama, mut cache) =
        (Llama::load(vb, &config)?, Cache::new(false, DType::F32, &config, &Device::Cpu)?);
    // The letters' ids start at 6.
    let mut text = Vec::from(*b"the");
    for _ in 0..6 {
        let ids = text.iter().map(|letter| u32::from(letter - b'a') + 6);
        let ids = candle_core::Tensor::from_iter(ids, &Device::Cpu)?.unsqueeze(0)?;
        let next: u32 = llama.forward(&ids, 0, &mut cache)?.squeeze(0)?.argmax(0)?.to_scalar()?;
        text.push(b'a' + next as u8 - 6);
    }
    assert_eq!(succeeds(&mut folder.run("generate", "out the --tokens 6")).trim().as_bytes(), text);
    Ok(())
}
