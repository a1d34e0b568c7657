//! transformers' `T5ForConditionalGeneration`, in its first form and in that of T5 1.1 and Flan-T5.

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_fsdp::nn::{
    self, Attention, Dropout, Embedding, Linear, Mask, RmsNorm, VarBuilder, ops,
};
use candle_fsdp::{FullyShard, Sharder, Unit, tied_name};
use serde::Deserialize;

use crate::data::Padded;

#[derive(Deserialize)]
pub struct Config {
    vocab_size: usize,
    d_model: usize,
    d_kv: usize,
    d_ff: usize,
    num_heads: usize,
    num_layers: usize,
    num_decoder_layers: Option<usize>,
    relative_attention_num_buckets: usize,
    relative_attention_max_distance: Option<usize>,
    layer_norm_epsilon: f64,
    dropout_rate: f32,
    feed_forward_proj: Option<Activation>,
    /// Before transformers 5 wrote this key, `tie_word_embeddings` stood for it.
    scale_decoder_outputs: Option<bool>,
    tie_word_embeddings: Option<bool>,
    decoder_start_token_id: i64,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
enum Activation {
    Relu,
    GatedGelu,
}

struct AttentionLayer {
    norm: RmsNorm,
    projections: [Linear; 4],
    attention: Attention,
}

impl AttentionLayer {
    fn new(config: &Config, name: &str, causal: bool, vb: VarBuilder) -> Result<Self> {
        let (width, inner) = (config.d_model, config.num_heads * config.d_kv);
        let linear = |from, to, own| nn::linear_no_bias(from, to, vb.pp(name).pp(own));
        let [q, k, v] = ["q", "k", "v"].map(|own| linear(width, inner, own));
        Ok(Self {
            norm: nn::rms_norm(width, config.layer_norm_epsilon, vb.pp("layer_norm"))?,
            projections: [q?, k?, v?, linear(inner, width, "o")?],
            attention: Attention::new(config.d_kv)
                .scale(1.)
                .causal(causal)
                .dropout(config.dropout_rate),
        })
    }

    fn own(&self, x: &Tensor, mask: &Mask, bias: &Tensor) -> Result<Tensor> {
        let (x, [q, k, v, o]) = (x.apply(&self.norm)?, &self.projections);
        self.attention
            .forward_with_bias(&x.apply(q)?, &x.apply(k)?, &x.apply(v)?, mask, bias)?
            .apply(o)
    }

    fn cross(&self, x: &Tensor, mask: &Mask, encoded: &Tensor) -> Result<Tensor> {
        let (x, [q, k, v, o]) = (x.apply(&self.norm)?, &self.projections);
        self.attention
            .forward_masked(&x.apply(q)?, &encoded.apply(k)?, &encoded.apply(v)?, mask)?
            .apply(o)
    }
}

struct Block {
    own: AttentionLayer,
    /// Only the decoder has it.
    cross: Option<AttentionLayer>,
    norm: RmsNorm,
    gate: Option<Linear>,
    up: Linear,
    down: Linear,
    dropout: Dropout,
}

impl Block {
    fn new(config: &Config, is_decoder: bool, vb: VarBuilder) -> Result<Self> {
        let (width, last) = (config.d_model, vb.pp("layer").pp(1 + usize::from(is_decoder)));
        let linear =
            |from, to, name| nn::linear_no_bias(from, to, last.pp("DenseReluDense").pp(name));
        let cross = || AttentionLayer::new(config, "EncDecAttention", false, vb.pp("layer.1"));
        let is_gated = config.feed_forward_proj == Some(Activation::GatedGelu);
        Ok(Self {
            own: AttentionLayer::new(config, "SelfAttention", is_decoder, vb.pp("layer.0"))?,
            cross: is_decoder.then(cross).transpose()?,
            norm: nn::rms_norm(width, config.layer_norm_epsilon, last.pp("layer_norm"))?,
            gate: is_gated.then(|| linear(width, config.d_ff, "wi_0")).transpose()?,
            up: linear(width, config.d_ff, if is_gated { "wi_1" } else { "wi" })?,
            down: linear(config.d_ff, width, "wo")?,
            dropout: Dropout::new(config.dropout_rate),
        })
    }

    /// `source` masks the padding of the encoder's tokens. Causality hides that of the decoder's.
    fn forward(
        &self,
        (x, bias, encoded): (Tensor, Tensor, Option<Tensor>),
        source: &Mask,
    ) -> Result<Tensor> {
        let add = |x: &Tensor, branch: Tensor| ops::add(x, &self.dropout.forward(&branch, true)?);
        let x = match self.cross.as_ref().zip(encoded) {
            None => add(&x, self.own.own(&x, source, &bias)?)?,
            Some((cross, encoded)) => {
                let x = add(&x, self.own.own(&x, &Mask::default(), &bias)?)?;
                add(&x, cross.cross(&x, source, &encoded)?)?
            }
        };
        let normed = x.apply(&self.norm)?;
        let inner = match &self.gate {
            Some(gate) => ops::gelu_mul(&normed.apply(gate)?, &normed.apply(&self.up)?)?,
            None => normed.apply(&self.up)?.relu()?,
        };
        add(&x, self.dropout.forward(&inner, true)?.apply(&self.down)?)
    }
}

/// The encoder or the decoder.
struct Stack {
    /// A bias for each head and each bucket of distances. The files keep it in the first block, but all use it.
    biases: Embedding,
    max_distance: usize,
    blocks: Vec<Unit<Block>>,
    norm: RmsNorm,
    dropout: Dropout,
}

impl Stack {
    fn new(config: &Config, is_decoder: bool, vb: VarBuilder) -> Result<Self> {
        let depth = config.num_decoder_layers.filter(|_| is_decoder).unwrap_or(config.num_layers);
        let block = |at| Unit::new(vb.pp("block").pp(at), |vb| Block::new(config, is_decoder, vb));
        // In f32, so that its gradient is summed over the blocks in f32.
        let biases =
            vb.pp("block.0.layer.0.SelfAttention.relative_attention_bias").to_dtype(DType::F32);
        Ok(Self {
            biases: nn::embedding(config.relative_attention_num_buckets, config.num_heads, biases)?,
            max_distance: config.relative_attention_max_distance.unwrap_or(128),
            blocks: (0..depth).map(block).collect::<Result<_>>()?,
            norm: nn::rms_norm(
                config.d_model,
                config.layer_norm_epsilon,
                vb.pp("final_layer_norm"),
            )?,
            dropout: Dropout::new(config.dropout_rate),
        })
    }

    /// `[heads, queries, keys]`. Half of a direction's buckets are single distances, and the rest grow geometrically.
    fn bias(&self, tokens: usize, is_decoder: bool) -> Result<Tensor> {
        let buckets = self.biases.embeddings().dim(0)? / if is_decoder { 1 } else { 2 };
        let (exact, farthest) = (buckets / 2, self.max_distance as f32);
        let bucket = |at: usize| {
            let (query, key) = (at / tokens, at % tokens);
            let distance = query.abs_diff(key);
            let growth = (distance as f32 / exact as f32).ln() / (farthest / exact as f32).ln();
            let far = (exact + (growth * (buckets - exact) as f32) as usize).min(buckets - 1);
            let direction = if key > query && !is_decoder { buckets } else { 0 };
            (direction + if distance < exact { distance } else { far }) as u32
        };
        let ids = Tensor::from_iter((0..tokens * tokens).map(bucket), &Device::Cpu)?;
        self.biases.forward(&ids.reshape((tokens, tokens))?)?.permute((2, 0, 1))?.contiguous()
    }

    fn forward(&self, x: &Tensor, source: &Mask, encoded: Option<Tensor>) -> Result<Tensor> {
        let (bias, mut x) =
            (self.bias(x.dim(1)?, encoded.is_some())?, self.dropout.forward(x, true)?);
        for block in &self.blocks {
            // The bias and the encoder's output need gradients, so they are inputs of the call.
            let (inputs, source) = ((x, bias.clone(), encoded.clone()), source.clone());
            x = block
                .call_replayable(inputs, move |block, inputs| block.forward(inputs, &source))?;
        }
        self.dropout.forward(&x.apply(&self.norm)?, true)
    }
}

pub struct T5 {
    shared: Embedding,
    encoder: Stack,
    decoder: Stack,
    head: Linear,
    /// Multiplies the input of the head.
    factor: f64,
    start: i64,
}

impl T5 {
    pub fn new(config: &Config, vb: VarBuilder) -> Result<Self> {
        let head = tied_name(&vb, "shared.weight", "lm_head.weight")?.unwrap_or("lm_head.weight");
        let is_scaled = config.scale_decoder_outputs.or(config.tie_word_embeddings).unwrap_or(true);
        Ok(Self {
            shared: nn::embedding(config.vocab_size, config.d_model, vb.pp("shared"))?,
            encoder: Stack::new(config, false, vb.pp("encoder"))?,
            decoder: Stack::new(config, true, vb.pp("decoder"))?,
            head: Linear::new(vb.get((config.vocab_size, config.d_model), head)?, None),
            factor: if is_scaled { (config.d_model as f64).powf(-0.5) } else { 1. },
            start: config.decoder_start_token_id,
        })
    }

    /// The summed loss of each token of the targets, given its source and the tokens before it.
    pub fn loss_sum(&self, sources: &Padded, targets: &Padded) -> Result<Tensor> {
        let (mask, (batch, tokens)) = (Mask::key_lengths(&sources.lengths), targets.ids.dims2()?);
        let encoded = self.encoder.forward(&self.shared.forward(&sources.ids)?, &mask, None)?;
        let start = Tensor::full(self.start, (batch, 1), &Device::Cpu)?;
        let before = Tensor::cat(&[&start, &targets.ids], 1)?.narrow(1, 0, tokens)?;
        let decoded = self.decoder.forward(&self.shared.forward(&before)?, &mask, Some(encoded))?;
        self.head.cross_entropy_sum(&ops::scale(&decoded, self.factor)?, &targets.labels()?)
    }
}

impl FullyShard for T5 {
    fn fully_shard(&self, sharder: &mut Sharder) -> Result<()> {
        self.encoder
            .blocks
            .iter()
            .chain(&self.decoder.blocks)
            .try_for_each(|block| sharder.shard(block))
    }
}
