//! A decoder's `config.json`, and the checks on it.

use candle_fsdp::ParallelPlan;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::mixture::MixtureConfig;
use super::rope::RopeConfig;
use crate::limits::{check_sizes, invalid, not_implemented};

const QWEN3_MOE: &str = "qwen3_moe";

/// The `config.json` of a Llama or, if its `model_type` is `qwen3_moe`, of a Qwen3-MoE,
/// in the spelling of any version of transformers.
///
/// An option that would change the result but is not implemented is refused by name.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Json")]
pub struct DecoderConfig {
    pub(super) json: Json,
    pub(super) head_dim: usize,
    pub(super) key_value_heads: usize,
    pub(super) rope: RopeConfig,
    max_positions: usize,
    /// Whether each head of the queries and keys has an RMS norm.
    pub(super) norms_heads: bool,
    pub(super) mixture: Option<MixtureConfig>,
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
    max_position_embeddings: Option<usize>,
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

fn default_eps() -> f64 {
    1e-6
}

fn default_initializer_range() -> f64 {
    0.02
}

impl DecoderConfig {
    /// How many token ids there are.
    pub fn vocab_size(&self) -> usize {
        self.json.vocab_size
    }

    /// The longest sequence that the model was made for.
    pub fn max_position_embeddings(&self) -> usize {
        self.max_positions
    }

    /// The token that ends a document; the first, if the config lists several.
    pub fn eos_token_id(&self) -> Option<u32> {
        let ids = self.json.rest.get("eos_token_id")?;
        ids.get(0).unwrap_or(ids).as_u64()?.try_into().ok()
    }

    /// The number of experts in each layer that has any; 0 for a dense model.
    pub fn experts(&self) -> usize {
        self.mixture.as_ref().map_or(0, |mixture| mixture.experts)
    }

    /// The plan that shares out each layer's experts over the expert axis of a mesh; `None` if it has none.
    pub fn parallel_plan(&self) -> Option<ParallelPlan> {
        self.mixture
            .as_ref()
            .map(|_| ParallelPlan::new().shard("model.layers.*.mlp.experts.*.weight", 0))
    }

    /// Adds the load-balancing loss, times `factor`, whatever the file says; 0 leaves it out. A file asks
    /// for it with `output_router_logits`, and gives the factor as `router_aux_loss_coef`.
    pub fn with_load_balancing(mut self, factor: f64) -> candle_core::Result<Self> {
        let Some(mixture) = &mut self.mixture else {
            return invalid("a load-balancing loss needs a model with experts".into());
        };
        (mixture.output_router_logits, mixture.router_aux_loss_coef) = (factor != 0., factor);
        mixture.check().or_else(invalid)?;
        Ok(self)
    }

    /// Whether the load-balancing loss is added.
    pub fn balances_load(&self) -> bool {
        self.mixture.as_ref().is_some_and(|mixture| {
            mixture.output_router_logits && mixture.router_aux_loss_coef != 0.
        })
    }

    /// PyTorch counts a negative padding id from the end.
    pub(super) fn padding_id(&self) -> Option<usize> {
        let id = self.json.pad_token_id?;
        usize::try_from(if id < 0 { id + self.vocab_size() as i64 } else { id }).ok()
    }
}

impl TryFrom<Json> for DecoderConfig {
    type Error = String;

    fn try_from(mut json: Json) -> Result<Self, String> {
        let is_qwen = json.rest.get("model_type").is_some_and(|kind| kind == QWEN3_MOE);
        json.mlp_bias &= !is_qwen;
        // Each option with the one value, besides null, that is implemented.
        let fixed = [
            ("model_type", json!(if is_qwen { QWEN3_MOE } else { "llama" })),
            ("hidden_act", json!("silu")),
            ("attention_dropout", json!(0.)),
            ("partial_rotary_factor", json!(1.)),
            ("rope_interleaved", json!(false)),
            ("is_causal", json!(true)),
            if is_qwen {
                ("use_sliding_window", json!(false))
            } else {
                ("sliding_window", Value::Null)
            },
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
        let key_value_heads = json.num_key_value_heads.unwrap_or(if is_qwen { 4 } else { heads });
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
        let max_positions =
            json.max_position_embeddings.unwrap_or(if is_qwen { 32768 } else { 2048 });
        let rope = RopeConfig::from_json(&json.rest, max_positions)?;
        let mixture = match is_qwen {
            true => MixtureConfig::from_json(&json.rest, json.num_hidden_layers)?,
            false => None,
        };
        Ok(Self {
            json,
            head_dim,
            key_value_heads,
            rope,
            max_positions,
            norms_heads: is_qwen,
            mixture,
        })
    }
}
