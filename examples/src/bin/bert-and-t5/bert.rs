//! transformers' `BertForSequenceClassification`.

use candle_core::{Device, Module, Result, Tensor};
use candle_fsdp::nn::{
    self, Attention, Dropout, Embedding, Init, LayerNorm, Linear, Mask, VarBuilder, ops,
};
use candle_fsdp::{FullyShard, Sharder, Unit};
use serde::Deserialize;

use crate::data::Padded;

#[derive(Deserialize)]
pub struct Config {
    vocab_size: usize,
    type_vocab_size: usize,
    pub max_position_embeddings: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: std::num::NonZeroUsize,
    layer_norm_eps: f64,
    hidden_dropout_prob: f32,
    attention_probs_dropout_prob: f32,
    classifier_dropout: Option<f32>,
    pad_token_id: Option<usize>,
    // A config with any other value of these fails to parse.
    #[serde(rename = "hidden_act")]
    _activation: Activation,
    #[serde(rename = "position_embedding_type")]
    _positions: Option<Positions>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Activation {
    Gelu,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Positions {
    Absolute,
}

/// The first BERT files call a norm's weights `gamma` and `beta`.
fn layer_norm(config: &Config, vb: VarBuilder) -> Result<LayerNorm> {
    let (vb, width) = (vb.pp("LayerNorm"), config.hidden_size);
    match vb.contains_tensor("gamma") {
        true => Ok(LayerNorm::new(
            vb.get(width, "gamma")?,
            vb.get(width, "beta")?,
            config.layer_norm_eps,
        )),
        false => nn::layer_norm(width, config.layer_norm_eps, vb),
    }
}

/// The end of a branch: a projection, added to the residual stream, and a norm.
struct Output {
    dense: Linear,
    dropout: Dropout,
    norm: LayerNorm,
}

impl Output {
    fn new(config: &Config, inputs: usize, vb: VarBuilder) -> Result<Self> {
        let dense = nn::linear(inputs, config.hidden_size, vb.pp("dense"))?;
        Ok(Self {
            dense,
            dropout: Dropout::new(config.hidden_dropout_prob),
            norm: layer_norm(config, vb)?,
        })
    }

    fn forward(&self, branch: &Tensor, residual: &Tensor) -> Result<Tensor> {
        ops::add(residual, &self.dropout.forward(&branch.apply(&self.dense)?, true)?)?
            .apply(&self.norm)
    }
}

struct BertLayer {
    projections: [Linear; 3],
    attention: Attention,
    attention_output: Output,
    intermediate: Linear,
    output: Output,
}

impl BertLayer {
    fn new(config: &Config, vb: VarBuilder) -> Result<Self> {
        let (width, inner) = (config.hidden_size, config.intermediate_size);
        let projection = |name| nn::linear(width, width, vb.pp("attention.self").pp(name));
        Ok(Self {
            projections: [projection("query")?, projection("key")?, projection("value")?],
            attention: Attention::new(width / config.num_attention_heads)
                .dropout(config.attention_probs_dropout_prob),
            attention_output: Output::new(config, width, vb.pp("attention.output"))?,
            intermediate: nn::linear(width, inner, vb.pp("intermediate.dense"))?,
            output: Output::new(config, inner, vb.pp("output"))?,
        })
    }

    fn forward(&self, x: &Tensor, mask: &Mask) -> Result<Tensor> {
        let [q, k, v] = self.projections.each_ref().map(|projection| x.apply(projection));
        let x = self
            .attention_output
            .forward(&self.attention.forward_masked(&q?, &k?, &v?, mask)?, x)?;
        self.output.forward(&ops::gelu_erf(&x.apply(&self.intermediate)?)?, &x)
    }
}

pub struct Bert {
    words: Embedding,
    positions: Embedding,
    token_types: Embedding,
    norm: LayerNorm,
    dropout: Dropout,
    layers: Vec<Unit<BertLayer>>,
    pooler: Linear,
    classifier_dropout: Dropout,
    classifier: Linear,
}

impl Bert {
    pub fn new(config: &Config, classes: usize, vb: VarBuilder) -> Result<Self> {
        let (width, tables, head) =
            (config.hidden_size, vb.pp("bert.embeddings"), vb.pp("classifier"));
        let table = |rows, name| nn::embedding(rows, width, tables.pp(name));
        let layer =
            |at| Unit::new(vb.pp("bert.encoder.layer").pp(at), |vb| BertLayer::new(config, vb));
        // A new head starts as transformers' does.
        let weight =
            head.get_with_hints((classes, width), "weight", Init::Randn { mean: 0., stdev: 0.02 })?;
        Ok(Self {
            words: table(config.vocab_size, "word_embeddings")?
                .with_padding_id(config.pad_token_id),
            positions: table(config.max_position_embeddings, "position_embeddings")?,
            token_types: table(config.type_vocab_size, "token_type_embeddings")?,
            norm: layer_norm(config, tables.clone())?,
            dropout: Dropout::new(config.hidden_dropout_prob),
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            pooler: nn::linear(width, width, vb.pp("bert.pooler.dense"))?,
            classifier_dropout: Dropout::new(
                config.classifier_dropout.unwrap_or(config.hidden_dropout_prob),
            ),
            classifier: Linear::new(
                weight,
                Some(head.get_with_hints(classes, "bias", Init::Const(0.))?),
            ),
        })
    }

    /// The logits of each text, `[batch, classes]`.
    pub fn forward(&self, texts: &Padded) -> Result<Tensor> {
        let (ids, mask) = (&texts.ids, Mask::key_lengths(&texts.lengths));
        let positions =
            Tensor::arange(0, ids.dim(1)? as i64, &Device::Cpu)?.broadcast_as(ids.shape())?;
        let x =
            ops::add(&self.words.forward(ids)?, &self.token_types.forward(&ids.zeros_like()?)?)?;
        let x = ops::add(&x, &self.positions.forward(&positions)?)?.apply(&self.norm)?;
        let mut x = self.dropout.forward(&x, true)?;
        for layer in &self.layers {
            let mask = mask.clone();
            x = layer.call_replayable(x, move |layer, x| layer.forward(&x, &mask))?;
        }
        let pooled = x.narrow(1, 0, 1)?.squeeze(1)?.apply(&self.pooler)?.tanh()?;
        self.classifier_dropout.forward(&pooled, true)?.apply(&self.classifier)
    }
}

impl FullyShard for Bert {
    fn fully_shard(&self, sharder: &mut Sharder) -> Result<()> {
        self.layers.iter().try_for_each(|layer| sharder.shard(layer))
    }
}
