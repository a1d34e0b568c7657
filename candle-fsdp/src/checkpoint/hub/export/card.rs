//! An adapter's model card, which the Hub shows on its page. It is meant to be published, so it names no path.

use std::path::Path;

use serde_json::{Map, Value, json};

use crate::checkpoint::state::ModelAssets;

pub(super) const CARD: &str = "README.md";
/// The last line of a card that a later export may replace.
const MARK: &str =
    "<!-- Written by candle-fsdp. Remove this line, or the next export replaces your edits. -->";

/// Whether `folder` has a card that an export wrote.
pub(super) fn is_ours(folder: &Path) -> bool {
    std::fs::read_to_string(folder.join(CARD)).is_ok_and(|card| card.contains(MARK))
}

/// The card of an adapter of so many `layers`, whose `adapter_config.json` is `config`.
pub(super) fn of(config: &Map<String, Value>, layers: usize, assets: &ModelAssets) -> String {
    let (base, task) = (assets.hub_id(), config["task_type"].as_str());
    let mut lines = vec!["---".into(), "library_name: peft".into()];
    // A JSON string is a YAML string too, whatever it holds.
    lines.extend(
        base.iter().map(|id| format!("base_model: {}\nbase_model_relation: adapter", json!(id))),
    );
    lines.extend((task == Some("CAUSAL_LM")).then(|| "pipeline_tag: text-generation".into()));
    lines.push("tags:\n- lora\n- candle-fsdp\n---\n\n# LoRA adapter\n".into());
    lines.push(match &base {
        Some(id) => format!("An adapter for `{id}`, trained with candle-fsdp.\n"),
        None => "An adapter trained with candle-fsdp. Its base was a local model: before you publish it, name that \
            model here, as `base_model` above, and as `base_model_name_or_path` in `adapter_config.json`.\n".into(),
    });
    lines.push("| Setting | Value |\n| --- | --- |".into());
    for (label, key) in [("Rank", "r"), ("Alpha", "lora_alpha"), ("Dropout", "lora_dropout")] {
        lines.push(format!("| {label} | {} |", config[key]));
    }
    let count = |list: &Value| list.as_array().map_or(0, Vec::len);
    lines.push(format!("| Adapted layers | {layers} |"));
    if let Some(modules) = config.get("modules_to_save") {
        lines.push(format!("| Modules trained in full | {} |", count(modules)));
    }
    let tokens = config.get("trainable_token_indices").and_then(Value::as_object);
    if let Some(most) = tokens.and_then(|layers| layers.values().map(count).max()) {
        lines.push(format!("| Tokens whose rows are trained | {most} |"));
    }
    lines.push("\n```python\nadapter = \"...\"  # this repository's id, or its folder".into());
    lines.push(match task {
        Some("CAUSAL_LM") => "from peft import AutoPeftModelForCausalLM\nmodel = AutoPeftModelForCausalLM.from_pretrained(adapter)",
        _ if assets.is_diffusers_model() => "pipeline.load_lora_weights(adapter, weight_name=\"pytorch_lora_weights.safetensors\")",
        _ => "from peft import PeftModel\nmodel = PeftModel.from_pretrained(base, adapter)",
    }.into());
    if assets.files.keys().any(|name| name.starts_with("tokenizer")) {
        lines.push("from transformers import AutoTokenizer\ntokenizer = AutoTokenizer.from_pretrained(adapter)".into());
    }
    // PEFT does not read this file, which has the token that ends an answer.
    if task == Some("CAUSAL_LM") && assets.files.contains_key("generation_config.json") {
        lines.push("from transformers import GenerationConfig\nmodel.generation_config = GenerationConfig.from_pretrained(adapter)".into());
    }
    format!("{}\n```\n\n{MARK}\n", lines.join("\n"))
}
