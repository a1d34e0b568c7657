//! The layout of Wan-AI's own releases: the keys of its config, and the names of its tensors.

use candle_fsdp::Renaming;
use serde_json::{Map, Value, json};

use super::config::{self, QK_NORM};
use crate::limits::not_implemented;

pub(super) const CLASS: &str = "WanModel";
/// The widths of a head and of CLIP's tokens are the same in every release.
const HEAD_DIM: u64 = 128;
const IMAGE_DIM: u64 = 1280;

/// The config keys that differ: Wan-AI's name, then diffusers'.
const KEYS: [(&str, &str); 3] =
    [("in_dim", "in_channels"), ("out_dim", "out_channels"), ("num_heads", "num_attention_heads")];

/// Wan-AI's name and then diffusers', for every layer but `patch_embedding`, whose name is the same in both.
const LAYERS: [(&str, &str); 30] = [
    ("time_embedding.0", "condition_embedder.time_embedder.linear_1"),
    ("time_embedding.2", "condition_embedder.time_embedder.linear_2"),
    ("time_projection.1", "condition_embedder.time_proj"),
    ("text_embedding.0", "condition_embedder.text_embedder.linear_1"),
    ("text_embedding.2", "condition_embedder.text_embedder.linear_2"),
    ("img_emb.proj.0", "condition_embedder.image_embedder.norm1"),
    ("img_emb.proj.1", "condition_embedder.image_embedder.ff.net.0.proj"),
    ("img_emb.proj.3", "condition_embedder.image_embedder.ff.net.2"),
    ("img_emb.proj.4", "condition_embedder.image_embedder.norm2"),
    ("blocks.*.self_attn.q", "blocks.*.attn1.to_q"),
    ("blocks.*.self_attn.k", "blocks.*.attn1.to_k"),
    ("blocks.*.self_attn.v", "blocks.*.attn1.to_v"),
    ("blocks.*.self_attn.o", "blocks.*.attn1.to_out.0"),
    ("blocks.*.self_attn.norm_q", "blocks.*.attn1.norm_q"),
    ("blocks.*.self_attn.norm_k", "blocks.*.attn1.norm_k"),
    ("blocks.*.cross_attn.q", "blocks.*.attn2.to_q"),
    ("blocks.*.cross_attn.k", "blocks.*.attn2.to_k"),
    ("blocks.*.cross_attn.v", "blocks.*.attn2.to_v"),
    ("blocks.*.cross_attn.o", "blocks.*.attn2.to_out.0"),
    ("blocks.*.cross_attn.norm_q", "blocks.*.attn2.norm_q"),
    ("blocks.*.cross_attn.norm_k", "blocks.*.attn2.norm_k"),
    ("blocks.*.cross_attn.k_img", "blocks.*.attn2.add_k_proj"),
    ("blocks.*.cross_attn.v_img", "blocks.*.attn2.add_v_proj"),
    ("blocks.*.cross_attn.norm_k_img", "blocks.*.attn2.norm_added_k"),
    ("blocks.*.norm3", "blocks.*.norm2"),
    ("blocks.*.ffn.0", "blocks.*.ffn.net.0.proj"),
    ("blocks.*.ffn.2", "blocks.*.ffn.net.2"),
    ("blocks.*.modulation", "blocks.*.scale_shift_table"),
    ("head.head", "proj_out"),
    ("head.modulation", "scale_shift_table"),
];

pub(super) fn names() -> Renaming {
    Renaming::new(LAYERS)
}

pub(super) fn is_config(keys: &Map<String, Value>) -> bool {
    keys.get("_class_name").map_or(keys.contains_key("model_type"), |class| class == CLASS)
}

/// Rewrites a config as diffusers would have it. Keys that it does not know stay, to be refused by name.
pub(super) fn translate(keys: &mut Map<String, Value>) -> Result<(), String> {
    keys.insert("_class_name".into(), config::CLASS.into());
    for (theirs, ours) in KEYS {
        let value = keys.remove(theirs);
        keys.extend(value.map(|value| (ours.into(), value)));
    }
    if keys.get("qk_norm") == Some(&true.into()) {
        keys.insert("qk_norm".into(), QK_NORM.into());
    }
    if keys.get("window_size") == Some(&json!([-1, -1])) {
        keys.remove("window_size");
    }
    let dim =
        keys.remove("dim").and_then(|dim| dim.as_u64()).ok_or("`dim` must be a whole number")?;
    split_into_heads(dim, keys)?;

    let kind = keys.remove("model_type").unwrap_or("t2v".into());
    match kind.as_str() {
        Some("t2v") => {}
        Some("i2v") => drop(keys.entry("image_dim").or_insert(IMAGE_DIM.into())),
        Some("ti2v") => drop(keys.insert("expand_timesteps".into(), true.into())),
        _ => return Err(not_implemented("model_type", kind)),
    }
    if keys.get("image_dim").is_some_and(|width| !width.is_null()) {
        keys.insert("added_kv_proj_dim".into(), dim.into());
    }
    Ok(())
}

fn split_into_heads(dim: u64, keys: &mut Map<String, Value>) -> Result<(), String> {
    let heads = match keys.get("num_attention_heads") {
        Some(heads) => {
            heads.as_u64().filter(|heads| *heads > 0 && dim.is_multiple_of(*heads)).ok_or_else(
                || format!("`num_heads` is {heads}, but must divide `dim`, which is {dim}"),
            )?
        }
        None if dim > 0 && dim.is_multiple_of(HEAD_DIM) => dim / HEAD_DIM,
        None => {
            return Err(format!(
                "its width of {dim} is not whole heads of {HEAD_DIM}, and no shape tells their number; \
                 put a config.json beside it that has `\"_class_name\": \"{CLASS}\"` and `num_heads`"
            ));
        }
    };
    keys.insert("num_attention_heads".into(), heads.into());
    keys.insert("attention_head_dim".into(), (dim / heads).into());
    Ok(())
}
