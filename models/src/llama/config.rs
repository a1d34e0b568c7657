use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::rope::RopeConfig;
use crate::limits::{check_sizes, not_implemented};

/// A Llama's `config.json`, in the spelling of any version of transformers.
///
/// An option that would change the result but is not implemented is refused by name.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Json")]
pub struct LlamaConfig {
    pub(super) json: Json,
    pub(super) head_dim: usize,
    pub(super) key_value_heads: usize,
    pub(super) rope: RopeConfig,
}

#[derive(Clone, Debug, Deserialize)]
pub(super) struct Json {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    #[serde(default = "default_max_positions")]
    max_position_embeddings: usize,
    #[serde(default = "default_eps")]
    pub rms_norm_eps: f64,
    #[serde(default = "default_initializer_range")]
    pub initializer_range: f64,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    #[serde(default)]
    pub attention_bias: bool,
    #[serde(default)]
    pub mlp_bias: bool,
    pad_token_id: Option<i64>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

fn default_max_positions() -> usize {
    2048
}

fn default_eps() -> f64 {
    1e-6
}

fn default_initializer_range() -> f64 {
    0.02
}

impl LlamaConfig {
    /// How many token ids there are.
    pub fn vocab_size(&self) -> usize {
        self.json.vocab_size
    }

    /// The longest sequence that the model was made for.
    pub fn max_position_embeddings(&self) -> usize {
        self.json.max_position_embeddings
    }

    /// The token that ends a document; the first, if the config lists several.
    pub fn eos_token_id(&self) -> Option<u32> {
        let ids = self.json.rest.get("eos_token_id")?;
        ids.get(0).unwrap_or(ids).as_u64()?.try_into().ok()
    }

    /// PyTorch counts a negative padding id from the end.
    pub(super) fn padding_id(&self) -> Option<usize> {
        let id = self.json.pad_token_id?;
        usize::try_from(if id < 0 { id + self.vocab_size() as i64 } else { id }).ok()
    }
}

impl TryFrom<Json> for LlamaConfig {
    type Error = String;

    fn try_from(json: Json) -> Result<Self, String> {
        // Each option with the one value, besides null, that is implemented.
        let fixed = [
            ("model_type", json!("llama")),
            ("hidden_act", json!("silu")),
            ("attention_dropout", json!(0.)),
            ("partial_rotary_factor", json!(1.)),
            ("rope_interleaved", json!(false)),
            ("is_causal", json!(true)),
            ("sliding_window", Value::Null),
            ("quantization_config", Value::Null),
        ];
        for (option, implemented) in fixed {
            let Some(value) = json.rest.get(option).filter(|value| !value.is_null()) else {
                continue;
            };
            if *value != implemented
                && value.as_f64().is_none_or(|number| Some(number) != implemented.as_f64())
            {
                return Err(not_implemented(option, value));
            }
        }
        let heads = json.num_attention_heads;
        let key_value_heads = json.num_key_value_heads.unwrap_or(heads);
        let head_dim = json.head_dim.unwrap_or(json.hidden_size / heads.max(1));
        let sizes = [
            ("vocab_size", json.vocab_size),
            ("hidden_size", json.hidden_size),
            ("intermediate_size", json.intermediate_size),
            ("num_attention_heads", heads),
            ("num_key_value_heads", key_value_heads),
            ("head_dim", head_dim),
        ];
        check_sizes(("num_hidden_layers", json.num_hidden_layers), &sizes)?;
        if !heads.is_multiple_of(key_value_heads) {
            return Err(format!(
                "`num_key_value_heads` is {key_value_heads}, which does not divide the {heads} heads"
            ));
        }
        if !head_dim.is_multiple_of(2) {
            return Err(format!(
                "`head_dim` is {head_dim}, but rotary embeddings need an even one"
            ));
        }
        if let Some(id) = json
            .pad_token_id
            .filter(|id| !(-(json.vocab_size as i64)..json.vocab_size as i64).contains(id))
        {
            return Err(format!(
                "`pad_token_id` is {id}, but the vocabulary has {} ids",
                json.vocab_size
            ));
        }
        let rope = RopeConfig::from_json(&json.rest, json.max_position_embeddings)?;
        Ok(Self { json, head_dim, key_value_heads, rope })
    }
}
