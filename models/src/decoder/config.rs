//! A decoder's `config.json`, as plain settings.

use candle_fsdp::ParallelPlan;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::family::{Biases, Family, families};
use super::keys::Keys;
use super::layer_types::{LayerType, layer_types};
use super::layout::MlpInput;
use super::mixture::MixtureConfig;
use super::rope_config::RopeConfig;
use crate::limits::{check_sizes, invalid, not_implemented};

/// The `config.json` of any of the [families](Self::model_types), in the spelling of any version of transformers.
///
/// An option that would change the result but is not implemented is refused by name.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Map<String, Value>")]
pub struct DecoderConfig {
    pub(super) family: Family,
    pub(super) width: usize,
    pub(super) mlp_width: usize,
    pub(super) heads: usize,
    pub(super) key_value_heads: usize,
    pub(super) head_dim: usize,
    pub(super) layers: Vec<LayerType>,
    pub(super) ropes: Vec<RopeConfig>,
    pub(super) mixture: Option<MixtureConfig>,
    pub(super) biases: Biases,
    pub(super) activation: Activation,
    pub(super) norm_eps: f64,
    pub(super) initializer_range: f64,
    pub(super) ties_head: bool,
    pub(super) padding_id: Option<usize>,
    pub(super) scales: Scales,
    pub(super) dropouts: Dropouts,
    vocab_size: usize,
    max_positions: usize,
    eos_token_id: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Activation {
    Silu,
    /// The tanh form.
    Gelu,
    GeluErf,
}

/// The factors and caps along the way.
#[derive(Clone, Copy, Debug)]
pub(super) struct Scales {
    pub embeddings: f64,
    pub scores: f64,
    /// Whether the scores are also divided by the layer's number, counted from 1.
    pub scores_by_depth: bool,
    pub score_cap: Option<f64>,
    /// Multiplies each branch before it is added to the residual stream.
    pub branches: f64,
    pub logits: f64,
    pub logit_cap: Option<f64>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Dropouts {
    pub embeddings: f32,
    pub attention: f32,
    pub branches: f32,
}

impl DecoderConfig {
    /// The values of `model_type` that are implemented.
    pub fn model_types() -> Vec<&'static str> {
        families().iter().map(|family| family.model_type).collect()
    }

    /// How many token ids there are.
    pub fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    /// The longest sequence that the model was made for.
    pub fn max_position_embeddings(&self) -> usize {
        self.max_positions
    }

    /// The token that ends a document; the first, if the config lists several.
    pub fn eos_token_id(&self) -> Option<u32> {
        self.eos_token_id
    }

    /// The name of the token embedding's module, such as `model.embed_tokens`.
    pub fn embedding_name(&self) -> String {
        format!("{}.{}", self.family.layout.model, self.family.layout.embedding)
    }

    /// The number of experts in each layer that has any; 0 for a dense model.
    pub fn experts(&self) -> usize {
        self.mixture.as_ref().map_or(0, |mixture| mixture.experts)
    }

    /// The plan that shares out each layer's experts over the expert axis of a mesh; `None` if it has none.
    pub fn parallel_plan(&self) -> Option<ParallelPlan> {
        let layout = &self.family.layout;
        let experts =
            format!("{}.{}.*.{}.experts.*.weight", layout.model, layout.layers, layout.mlp);
        self.mixture.as_ref().map(|_| ParallelPlan::new().shard(experts, 0))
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
}

impl TryFrom<Map<String, Value>> for DecoderConfig {
    type Error = String;

    fn try_from(json: Map<String, Value>) -> Result<Self, String> {
        let keys = Keys::new(json)?;
        let (vocab_size, width) = (keys.size("vocab_size")?, keys.size("hidden_size")?);
        let mlp_width = match keys.family.layout.mlp_input {
            MlpInput::Ungated(_) => keys.size_or("intermediate_size", 4 * width)?,
            _ => keys.size("intermediate_size")?,
        };
        let layers = keys.required("num_hidden_layers")?;
        check_sizes((keys.name("num_hidden_layers"), layers), &[])?;
        let heads = keys.size("num_attention_heads")?;
        if !keys.reads("head_dim") && !width.is_multiple_of(heads) {
            let name = keys.name("num_attention_heads");
            return Err(format!("`{name}` is {heads}, which does not divide the width of {width}"));
        }
        let key_value_heads = keys.size_or("num_key_value_heads", heads)?;
        if !heads.is_multiple_of(key_value_heads) {
            return Err(format!(
                "`num_key_value_heads` is {key_value_heads}, which does not divide the {heads} heads"
            ));
        }
        let head_dim = keys.size_or("head_dim", width / heads)?;
        let max_positions = match keys.family.layout.positions {
            Some(_) => keys.size("max_position_embeddings")?,
            None => keys.required("max_position_embeddings")?,
        };
        let (fixed, in_attention) = (keys.family.biases, keys.flag("attention_bias")?);
        let eos = keys.given.get("eos_token_id").and_then(|ids| ids.get(0).unwrap_or(ids).as_u64());
        Ok(Self {
            width,
            mlp_width,
            heads,
            key_value_heads,
            head_dim,
            layers: layer_types(&keys, layers)?,
            ropes: RopeConfig::all(&keys, head_dim, max_positions)?,
            mixture: MixtureConfig::new(&keys, layers)?,
            biases: Biases {
                qkv: fixed.qkv || in_attention,
                attention_output: fixed.attention_output || in_attention,
                mlp: fixed.mlp || keys.flag("mlp_bias")?,
            },
            activation: activation(&keys)?,
            norm_eps: keys.required("rms_norm_eps")?,
            initializer_range: keys.required("initializer_range")?,
            ties_head: keys.flag("tie_word_embeddings")?,
            padding_id: padding_id(&keys, vocab_size)?,
            scales: scales(&keys, head_dim)?,
            dropouts: Dropouts {
                embeddings: keys.dropout("embd_pdrop")?,
                attention: keys.dropout("attention_dropout")?,
                branches: keys.dropout("resid_pdrop")?,
            },
            vocab_size,
            max_positions,
            eos_token_id: eos.and_then(|id| id.try_into().ok()),
            family: keys.family,
        })
    }
}

fn activation(keys: &Keys) -> Result<Activation, String> {
    let name: String = keys.required("hidden_act")?;
    let is_gated = !matches!(keys.family.layout.mlp_input, MlpInput::Ungated(_));
    match name.as_str() {
        "silu" | "swish" if is_gated => Ok(Activation::Silu),
        "gelu_pytorch_tanh" | "gelu_new" | "gelu_fast" => Ok(Activation::Gelu),
        "gelu" if !is_gated => Ok(Activation::GeluErf),
        _ => Err(not_implemented(keys.name("hidden_act"), format!("{name:?}"))),
    }
}

/// PyTorch counts a negative padding id from the end.
fn padding_id(keys: &Keys, vocab_size: usize) -> Result<Option<usize>, String> {
    let count = vocab_size as i64;
    match keys.optional::<i64>("pad_token_id")? {
        Some(id) if !(-count..count).contains(&id) => {
            Err(format!("`pad_token_id` is {id}, but the vocabulary has {count} ids"))
        }
        id => Ok(id.map(|id| id.rem_euclid(count) as usize)),
    }
}

fn scales(keys: &Keys, head_dim: usize) -> Result<Scales, String> {
    let mut scores = keys.positive("query_pre_attn_scalar")?.unwrap_or(head_dim as f64).powf(-0.5);
    if keys.optional("scale_attn_weights")? == Some(false) {
        scores = 1.;
    }
    Ok(Scales {
        embeddings: keys.positive("embedding_multiplier")?.unwrap_or(1.),
        scores: keys.positive("attention_multiplier")?.unwrap_or(scores),
        scores_by_depth: keys.flag("scale_attn_by_inverse_layer_idx")?,
        score_cap: keys.positive("attn_logit_softcapping")?,
        branches: keys.positive("residual_multiplier")?.unwrap_or(1.),
        logits: keys.positive("logits_scaling")?.map_or(1., f64::recip),
        logit_cap: keys.positive("final_logit_softcapping")?,
    })
}
