//! The encoder of UMT5, as transformers' `UMT5EncoderModel`.
//!
//! The released one has 11 GB of weights and runs once for each prompt, so it is never held whole. Many prompts
//! pass through half a layer, which is then dropped for the next.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor};
use candle_fsdp::nn::{Attention, Linear, Mask, ops};
use candle_fsdp::{Group, ModelFiles, Renaming};
use candle_nn::VarBuilder;

use super::stored::{Stored, Wanted};
use crate::limits::{invalid, not_implemented};

/// Wan-AI's names, and then transformers'.
const ORIGINAL: [(&str, &str); 9] = [
    ("token_embedding", "shared"),
    ("norm", "encoder.final_layer_norm"),
    ("blocks.*.norm1", "encoder.block.*.layer.0.layer_norm"),
    (
        "blocks.*.pos_embedding.embedding",
        "encoder.block.*.layer.0.SelfAttention.relative_attention_bias",
    ),
    ("blocks.*.attn", "encoder.block.*.layer.0.SelfAttention"),
    ("blocks.*.norm2", "encoder.block.*.layer.1.layer_norm"),
    ("blocks.*.ffn.gate.0", "encoder.block.*.layer.1.DenseReluDense.wi_0"),
    ("blocks.*.ffn.fc1", "encoder.block.*.layer.1.DenseReluDense.wi_1"),
    ("blocks.*.ffn.fc2", "encoder.block.*.layer.1.DenseReluDense.wo"),
];
/// The embedding is tied, so files have it under either name.
const EMBEDDINGS: [&str; 2] = ["shared.weight", "encoder.embed_tokens.weight"];
const FINAL_NORM: &str = "encoder.final_layer_norm.weight";

/// The tokens that a rank takes through the layers at once. At the released width they are 256 MiB in f32.
const PASS_TOKENS: usize = 16_384;
/// Prompts are joined up to this many tokens, since a product with few rows is slow.
const PACK_TOKENS: usize = 1024;

/// Wan's text encoder. It holds no weights between calls.
pub struct Umt5 {
    files: ModelFiles,
    group: Group,
    embedding: &'static str,
    vocabulary: usize,
    width: usize,
    heads: usize,
    /// The width of all heads together.
    inner: usize,
    feed_forward: usize,
    layers: usize,
    buckets: usize,
    max_distance: usize,
    eps: f32,
}

/// Neighbouring prompts, by their indices, and their hidden states as one `[1, tokens, width]`.
type Pack = (Range<usize>, Tensor);

impl Umt5 {
    /// Checks the names and shapes in `files`, which may be transformers' or Wan-AI's. Every rank of `group`
    /// must call it. Without a config, what no shape tells is as in the released model.
    pub fn open(files: ModelFiles, group: &Group) -> candle_fsdp::Result<Self> {
        let layouts = [Renaming::default(), Renaming::new(ORIGINAL)];
        let stored = Stored::open(files, "UMT5, Wan's text encoder", FINAL_NORM, layouts)?;
        let config = stored.config("umt5")?;
        if config["feed_forward_proj"].as_str().is_some_and(|kind| kind != "gated-gelu") {
            let cause = not_implemented("feed_forward_proj", &config["feed_forward_proj"]);
            return Err(stored.refuse(cause));
        }
        let embedding = EMBEDDINGS[usize::from(stored.has(EMBEDDINGS[1]))];
        let [vocabulary, width] = stored.shape(embedding)?;
        let first = |name| format!("encoder.block.0.layer.{name}.weight");
        let [buckets, heads] = stored.shape(&first("0.SelfAttention.relative_attention_bias"))?;
        let [inner, _] = stored.shape(&first("0.SelfAttention.q"))?;
        let [feed_forward, _] = stored.shape(&first("1.DenseReluDense.wi_0"))?;
        if buckets < 4 || !inner.is_multiple_of(heads) {
            return Err(stored.refuse(format!(
                "it has {buckets} buckets, and {heads} heads in a width of {inner}"
            )));
        }
        let model = Self {
            files: stored.files.clone(),
            group: group.clone(),
            embedding,
            vocabulary,
            width,
            heads,
            inner,
            feed_forward,
            layers: stored.layers("encoder.block."),
            buckets,
            max_distance: config["relative_attention_max_distance"].as_u64().unwrap_or(128)
                as usize,
            eps: config["layer_norm_epsilon"].as_f64().unwrap_or(1e-6) as f32,
        };
        for layer in 0..model.layers {
            stored.check(model.attention_tensors(layer))?;
            stored.check(model.feed_forward_tensors(layer))?;
        }
        stored.check([(FINAL_NORM.into(), vec![width])])?;
        Ok(model)
    }

    /// The width of the result.
    pub fn width(&self) -> usize {
        self.width
    }

    /// Encodes prompts of token ids. Every rank must call it with the same arguments, and takes a share.
    ///
    /// `each` gets the index of each prompt of this rank's share, and its `[tokens, width]` on the CPU. Memory
    /// does not grow with the number of prompts. T5 overflows in f16, so that `dtype` means f32.
    pub fn encode(
        &self,
        prompts: &[Vec<u32>],
        dtype: DType,
        mut each: impl FnMut(usize, Tensor) -> Result<()>,
    ) -> Result<()> {
        if prompts.iter().any(Vec::is_empty) {
            return invalid("UMT5 cannot encode a prompt of no tokens".into());
        }
        if let Some(id) = prompts.iter().flatten().find(|id| **id as usize >= self.vocabulary) {
            return invalid(format!(
                "the tokenizer gives the token {id}, but {} has only {}, so they do not belong together",
                self.files.source(),
                self.vocabulary
            ));
        }
        let _no_grad = candle_fsdp::no_grad();
        let vb = self.files.var_builder(if dtype == DType::F16 { DType::F32 } else { dtype })?;
        let ranks = self.group.size();
        for pass in runs(prompts, 0..prompts.len(), PASS_TOKENS * ranks) {
            let mut packs = self.embed(prompts, pass, &vb)?;
            for layer in 0..self.layers {
                self.attend(layer, prompts, &mut packs, &vb)?;
                self.feed_forward(layer, &mut packs, &vb)?;
            }
            let norm = vb.get(self.width, FINAL_NORM)?;
            for (pack, x) in packs {
                let x = ops::rms_norm(&x, &norm, self.eps)?.squeeze(0)?.to_device(&Device::Cpu)?;
                for (index, start, len) in places(prompts, pack) {
                    each(index, x.narrow(0, start, len)?.force_contiguous()?)?;
                }
            }
        }
        Ok(())
    }

    /// This rank's packs of a pass. Only the rows of their tokens are read.
    fn embed(
        &self,
        prompts: &[Vec<u32>],
        pass: Range<usize>,
        vb: &VarBuilder,
    ) -> Result<Vec<Pack>> {
        let (ranks, mut own) = (self.group.size(), Vec::new());
        let tokens: usize = prompts[pass.clone()].iter().map(Vec::len).sum();
        for (at, pack) in runs(prompts, pass, PACK_TOKENS.min(tokens.div_ceil(ranks))).enumerate() {
            let rows = self.files.rows(self.embedding, &prompts[pack.clone()].concat())?;
            if at % ranks == self.group.rank() {
                own.push((pack, rows.to_dtype(vb.dtype())?.to_device(vb.device())?.unsqueeze(0)?));
            }
        }
        Ok(own)
    }

    fn attention_tensors(&self, layer: usize) -> [Wanted; 6] {
        let name = |name| format!("encoder.block.{layer}.layer.0.{name}.weight");
        [
            (name("layer_norm"), vec![self.width]),
            (name("SelfAttention.relative_attention_bias"), vec![self.buckets, self.heads]),
            (name("SelfAttention.q"), vec![self.inner, self.width]),
            (name("SelfAttention.k"), vec![self.inner, self.width]),
            (name("SelfAttention.v"), vec![self.inner, self.width]),
            (name("SelfAttention.o"), vec![self.width, self.inner]),
        ]
    }

    fn feed_forward_tensors(&self, layer: usize) -> [Wanted; 4] {
        let name = |name| format!("encoder.block.{layer}.layer.1.{name}.weight");
        [
            (name("layer_norm"), vec![self.width]),
            (name("DenseReluDense.wi_0"), vec![self.feed_forward, self.width]),
            (name("DenseReluDense.wi_1"), vec![self.feed_forward, self.width]),
            (name("DenseReluDense.wo"), vec![self.width, self.feed_forward]),
        ]
    }

    fn attend(
        &self,
        layer: usize,
        prompts: &[Vec<u32>],
        packs: &mut [Pack],
        vb: &VarBuilder,
    ) -> Result<()> {
        let [norm, table, q, k, v, o] =
            self.attention_tensors(layer).map(|(name, shape)| vb.get(shape, &name));
        let (norm, table) = (norm?, table?.t()?.contiguous()?);
        let [q, k, v, o] = [q?, k?, v?, o?].map(|weight| Linear::new(weight, None));
        let attention = Attention::new(self.inner / self.heads).scale(1.);
        for (pack, x) in packs {
            let normed = ops::rms_norm(x, &norm, self.eps)?;
            let qkv = [normed.apply(&q)?, normed.apply(&k)?, normed.apply(&v)?];
            let within_prompt = |(_, start, len)| {
                let [q, k, v] = qkv.each_ref().map(|all| all.narrow(1, start, len));
                let bias = table.index_select(&self.buckets(len, x.device())?, 1)?;
                let bias = bias.reshape((self.heads, len, len))?;
                attention.forward_with_bias(&q?, &k?, &v?, &Mask::default(), &bias)
            };
            let attended: Result<Vec<_>> =
                places(prompts, pack.clone()).map(within_prompt).collect();
            *x = ops::add(x, &Tensor::cat(&attended?, 1)?.apply(&o)?)?;
        }
        Ok(())
    }

    fn feed_forward(&self, layer: usize, packs: &mut [Pack], vb: &VarBuilder) -> Result<()> {
        let [norm, gate, up, down] =
            self.feed_forward_tensors(layer).map(|(name, shape)| vb.get(shape, &name));
        let norm = norm?;
        let [gate, up, down] = [gate?, up?, down?].map(|weight| Linear::new(weight, None));
        for (_, x) in packs {
            let normed = ops::rms_norm(x, &norm, self.eps)?;
            let inner = ops::gelu_mul(&normed.apply(&gate)?, &normed.apply(&up)?)?;
            *x = ops::add(x, &inner.apply(&down)?)?;
        }
        Ok(())
    }

    /// The bucket of each query and key, flat. Each direction has half of the buckets. Half of those are single
    /// distances, and the rest grow geometrically.
    fn buckets(&self, tokens: usize, device: &Device) -> Result<Tensor> {
        let (half, exact) = (self.buckets / 2, self.buckets / 4);
        let span = (self.max_distance as f64 / exact as f64).ln() as f32;
        let of_distance = |distance: usize| {
            let growth = (distance as f32 / exact as f32).ln() / span;
            let far = (exact + (growth * (half - exact) as f32) as usize).min(half - 1);
            if distance < exact { distance } else { far }
        };
        let by_distance = Vec::from_iter((0..tokens).map(of_distance));
        let bucket = |at: usize| {
            let (query, key) = (at / tokens, at % tokens);
            (by_distance[query.abs_diff(key)] + if key > query { half } else { 0 }) as u32
        };
        Tensor::from_iter((0..tokens * tokens).map(bucket), device)
    }
}

/// Cuts some prompts into runs of at most `limit` tokens, or of one prompt.
fn runs(
    prompts: &[Vec<u32>],
    mut left: Range<usize>,
    limit: usize,
) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let fitting =
            places(prompts, left.clone()).take_while(|(_, start, len)| start + len <= limit);
        let run = left.start..left.start + fitting.count().max(1);
        left.start = run.end;
        (run.end <= left.end).then_some(run)
    })
}

/// The index of each prompt of a run, its first token within the run, and its length.
fn places(prompts: &[Vec<u32>], run: Range<usize>) -> impl Iterator<Item = (usize, usize, usize)> {
    run.scan(0, |end, index| {
        let len = prompts[index].len();
        *end += len;
        Some((index, *end - len, len))
    })
}
