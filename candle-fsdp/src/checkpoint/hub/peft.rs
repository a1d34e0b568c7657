//! What PEFT's `adapter_config.json` says an adapter computes.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::error::Error;
use crate::pattern::{covers_end, lies_in};
use crate::shard::{Handle, Lora, TOKEN_ROWS};

/// Options with which a layer is more than `x·Wᵀ + scale · x·Aᵀ·Bᵀ`.
const NOT_PLAIN: [&str; 6] = [
    "use_dora",
    "use_qalora",
    "alora_invocation_tokens",
    "layer_replication",
    "arrow_config",
    "target_parameters",
];
/// Ways to start an adapter that also change the base's weights.
const CHANGE_THE_BASE: [&str; 6] = ["pissa", "olora", "corda", "astra", "loftq", "lora_ga"];

/// The modules that have a row for each token.
const TABLES: [&str; 3] = ["embed_tokens", "wte", "lm_head"];

fn is_set(config: &Value, key: &str) -> bool {
    match &config[key] {
        Value::Object(entries) => !entries.is_empty(),
        Value::Array(items) => !items.is_empty(),
        other => *other == true,
    }
}

/// Why adapters of this `config` are not plain updates to the stock weights.
pub(super) fn why_not_plain(config: &Value) -> Option<String> {
    let start = config["init_lora_weights"].as_str().unwrap_or_default().to_lowercase();
    if CHANGE_THE_BASE.iter().any(|way| start.starts_with(way)) {
        return Some(format!(
            "`init_lora_weights` is {start:?}, so it was trained on a base that had been changed; save it \
             again with PEFT's `path_initial_model_for_weight_conversion`, where that can convert it"
        ));
    }
    let key = NOT_PLAIN.into_iter().find(|key| is_set(config, key))?;
    Some(format!("`{key}` is set, and only plain LoRA is supported"))
}

/// The alpha that `config` gives a layer. A key of `alpha_pattern` is a regular expression for the last
/// parts of its name, and the first that matches wins.
pub(super) fn alpha_of(config: &Value, layer: &str) -> Result<Option<f64>, String> {
    for (pattern, alpha) in config["alpha_pattern"].as_object().into_iter().flatten() {
        let regex = regex_lite::Regex::new(&format!(r"^(.*\.)?({pattern})$"))
            .map_err(|cause| format!("`alpha_pattern` has {pattern:?}: {cause}"))?;
        if regex.is_match(layer) {
            return alpha
                .as_f64()
                .map(Some)
                .ok_or(format!("`alpha_pattern` has the alpha {alpha}"));
        }
    }
    Ok(config["lora_alpha"].as_f64())
}

/// The alpha that gives the same scale when it is divided by the rank. rsLoRA divides by the rank's
/// square root.
pub(super) fn plain_alpha(config: &Value, alpha: f64, rank: usize) -> f64 {
    if is_set(config, "use_rslora") { alpha * (rank as f64).sqrt() } else { alpha }
}

/// The names of the modules that may be saved whole, among `tensors`. PEFT saves a tied head without listing it, and
/// so too an embedding and a head that were resized.
pub(super) fn modules_to_save<'a, 'n>(
    config: &'a Value,
    tensors: impl Iterator<Item = &'n String> + Clone,
) -> Vec<&'a str> {
    let listed =
        config["modules_to_save"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let mut modules = Vec::from_iter(listed);
    for table in TABLES {
        let saved = tensors.clone().find(|name| covers_end(&format!("{table}.weight"), name));
        if saved.is_some_and(|name| !modules.iter().any(|module| lies_in(module, name))) {
            modules.push(table);
        }
    }
    modules
}

/// Beside resized tables PEFT saves some tensors twice: both halves of the wrapper of a module that trains whole, and
/// an embedding's trained rows under the head that is tied to it.
pub(super) fn is_spare_copy(config: &Value, name: &str) -> bool {
    let has_own_rows = |head| {
        let layers = config["trainable_token_indices"].as_object();
        layers.is_some_and(|layers| layers.keys().any(|end| covers_end(end, head)))
    };
    let head = name.strip_suffix(TOKEN_ROWS).filter(|layer| covers_end("lm_head", layer));
    head.is_some_and(|head| is_set(config, "trainable_token_indices") && !has_own_rows(head))
        || [".modules_to_save.", ".original_module."].iter().any(|half| name.contains(half))
}

/// The model's name for the frozen weight of an adapted head, or of a table with trained rows, which PEFT saves too.
pub(super) fn base_weight(name: &str) -> Option<String> {
    let layer = name.strip_suffix(".base_layer.weight")?;
    Some(format!("{}.weight", layer.trim_end_matches(".token_adapter")))
        .filter(|name| is_table(name))
}

/// Whether this is the weight of an embedding or a head.
pub(super) fn is_table(name: &str) -> bool {
    TABLES.iter().any(|table| covers_end(&format!("{table}.weight"), name))
}

/// The ids that `config` gives the trained rows of a layer. They are one list, or a list for the end of each
/// layer's name.
pub(super) fn tokens_of(config: &Value, layer: &str) -> Option<Vec<usize>> {
    let ids = match &config["trainable_token_indices"] {
        Value::Object(layers) => layers.iter().find(|(end, _)| covers_end(end, layer))?.1,
        ids => ids,
    };
    let ids: Vec<usize> = serde_json::from_value(ids.clone()).ok()?;
    (BTreeSet::from_iter(&ids).len() == ids.len()).then_some(ids)
}

/// Why the model's trained rows are not those of `config`.
pub(super) fn why_other_tokens(config: &Value, model: &Handle) -> Option<String> {
    model.params().iter().find_map(|param| {
        let (ours, layer) = (&param.rows_of.as_ref()?.ids, param.name.strip_suffix(TOKEN_ROWS)?);
        let theirs = tokens_of(config, layer).filter(|theirs| **theirs != **ours)?;
        Some(format!(
            "it trains the tokens {theirs:?} of `{layer}`, but the model trains {ours:?}; open it with `Adapters`"
        ))
    })
}

/// Why adapters of this `config` would not compute the same in a model with `lora`.
pub(super) fn why_incompatible(config: &Value, lora: &Lora) -> Option<String> {
    if let Some(cause) = why_not_plain(config) {
        return Some(cause);
    }
    if let Some(key) = ["alpha_pattern", "rank_pattern"].into_iter().find(|key| is_set(config, key))
    {
        return Some(format!("`{key}` is set, so its layers differ; open it with `Adapters`"));
    }
    let (rank, alpha) = (&config["r"], config["lora_alpha"].as_f64());
    let alpha = alpha.map_or(f64::NAN, |alpha| plain_alpha(config, alpha, lora.rank));
    (*rank != lora.rank || alpha as f32 != lora.alpha as f32).then(|| {
        format!(
            "its rank is {rank} and its alpha {alpha}, but the model's are {} and {}",
            lora.rank, lora.alpha
        )
    })
}

pub(super) fn lora_of(model: &Handle) -> Result<&Lora, Error> {
    model.lora().ok_or_else(|| Error::Invalid("the model has no LoRA adapters to load into".into()))
}
