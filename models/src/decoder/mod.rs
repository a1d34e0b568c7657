//! transformers' `LlamaForCausalLM` and `Qwen3MoeForCausalLM`, which differ only inside their layers.

mod block;
mod config;
mod layers;
mod mixture;
mod mlp;
mod rope;

use std::sync::Arc;

use candle_core::{DType, Module, Result, Tensor};
use candle_fsdp::nn::loss::{IGNORED, load_balancing};
use candle_fsdp::nn::{self, Embedding, Linear, RmsNorm, TokenSplit};
use candle_fsdp::{FullyShard, Sharder, Unit, tied_name};
use candle_nn::VarBuilder;
pub use config::DecoderConfig;

use self::block::Block;
use self::layers::weight;
use crate::limits::invalid;

/// A causal language model. As a [`Module`] it maps token ids `[batch, tokens]` to logits
/// `[batch, tokens, vocabulary]`. Ids and labels are best left on the CPU, whatever the model is on.
pub struct Decoder {
    embed_tokens: Unit<Embedding>,
    layers: Vec<Unit<Block>>,
    norm: RmsNorm,
    lm_head: Unit<Linear>,
    tied: bool,
    frequencies: Tensor,
    balancing_factor: f64,
}

impl Decoder {
    /// Asks `vb` for the tensors of a transformers checkpoint. A head that the config ties stays apart if the
    /// checkpoint has one that differs from the embedding.
    pub fn new(config: &DecoderConfig, vb: VarBuilder) -> Result<Self> {
        let (json, model) = (&config.json, vb.pp("model"));
        let table = |vb: VarBuilder| weight(config, json.vocab_size, json.hidden_size, &vb);
        let layer = |at| Unit::new(model.pp("layers").pp(at), |vb| Block::new(config, at, vb));
        let [embedding, head] = ["model.embed_tokens.weight", "lm_head.weight"];
        let tied = if json.tie_word_embeddings { tied_name(&vb, embedding, head)? } else { None };
        let [embedding, head] =
            [embedding, head].map(|own| vb.pp(tied.unwrap_or(own).trim_end_matches(".weight")));
        Ok(Self {
            embed_tokens: Unit::new(embedding, |vb| {
                Ok(Embedding::new(table(vb)?, json.hidden_size)
                    .with_padding_id(config.padding_id()))
            })?,
            layers: (0..json.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            norm: nn::rms_norm(json.hidden_size, json.rms_norm_eps, model.pp("norm"))?,
            lm_head: Unit::new(head, |vb| Ok(Linear::new(table(vb)?, None)))?,
            tied: tied.is_some(),
            frequencies: config.rope.frequencies(config.head_dim, vb.device())?,
            balancing_factor: config
                .mixture
                .as_ref()
                .map_or(0., |mixture| mixture.router_aux_loss_coef),
        })
    }

    /// The summed loss of predicting each label from the tokens before it. `labels` has the shape of
    /// `ids` and is not shifted; where it is -100 it counts for nothing.
    ///
    /// If the config asks for the load-balancing loss, that of this whole batch is added once for each label
    /// that counts. So the sum divided by those labels is transformers' `loss`.
    pub fn loss_sum(&self, ids: &Tensor, labels: &Tensor) -> Result<Tensor> {
        let (batch, tokens) = ids.dims2()?;
        self.padded_loss_sum(ids, labels, &vec![tokens; batch])
    }

    /// [`loss_sum`](Self::loss_sum) for rows that are padded after these `lengths`. The padding needs labels
    /// of -100, and does not count in the load of the experts.
    pub fn padded_loss_sum(
        &self,
        ids: &Tensor,
        labels: &Tensor,
        lengths: &[usize],
    ) -> Result<Tensor> {
        let (batch, tokens) = ids.dims2()?;
        if lengths.len() != batch || lengths.iter().any(|length| *length > tokens) {
            return invalid(format!(
                "ids of {:?} cannot have the lengths {lengths:?}",
                ids.shape()
            ));
        }
        if labels.shape() != ids.shape() || tokens == 0 {
            return invalid(format!(
                "ids of {:?} cannot have labels of {:?}",
                ids.shape(),
                labels.shape()
            ));
        }
        // The loss reads the labels on the host, and candle has no GPU kernel that casts i32.
        let labels = labels.to_device(&candle_core::Device::Cpu)?;
        let padded = Tensor::cat(
            &[
                labels.to_dtype(DType::I64)?,
                Tensor::full(IGNORED, (batch, 1), labels.device())?.contiguous()?,
            ],
            1,
        )?;
        let targets = padded.narrow(1, 1, tokens)?;
        // The labels are shifted before they are split, or each rank would lose a target at its end.
        let split = TokenSplit::new(tokens)?;
        let routed = lengths.iter().flat_map(|length| split.range().map(move |at| at < *length));
        let (hidden, loads) = self.hidden(ids, &split, routed.collect())?;
        let own = split.own(&targets, 1)?;
        let sum =
            self.lm_head.call(hidden, |head, hidden| head.cross_entropy_sum(&hidden, &own))?;
        if loads.is_empty() {
            return split.sum(&sum);
        }
        let counted = targets
            .flatten_all()?
            .to_vec1::<i64>()?
            .into_iter()
            .filter(|id| *id != IGNORED)
            .count();
        let balancing = load_balancing(&loads)?.to_dtype(DType::F32)?;
        split.sum(&(sum + (balancing * (self.balancing_factor * counted as f64))?)?)
    }

    /// The hidden states of this rank's tokens, after the last norm. If the config has a load-balancing loss, it also returns the load
    /// of each layer's experts, over the `counted` tokens.
    fn hidden(
        &self,
        ids: &Tensor,
        split: &TokenSplit,
        counted: Arc<[bool]>,
    ) -> Result<(Tensor, Vec<Tensor>)> {
        let (cos, sin) = rope::tables(&self.frequencies, ids.dims2()?.1)?;
        let tables = (split.own(&cos, 0)?, split.own(&sin, 0)?);
        let (mut x, mut loads) = (self.embed_tokens.forward(&split.own(ids, 1)?)?, Vec::new());
        for layer in &self.layers {
            let counted = counted.clone();
            let forward = move |block: &Block, inputs| block.forward(inputs, &counted);
            let (output, load) = layer.call_replayable((x, tables.clone()), forward)?;
            x = output;
            loads.extend(load);
        }
        Ok((self.norm.forward(&x)?, loads))
    }
}

impl Module for Decoder {
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let (batch, tokens) = ids.dims2()?;
        let split = TokenSplit::new(tokens)?;
        let (hidden, _) =
            self.hidden(ids, &split, vec![true; batch * split.range().len()].into())?;
        split.gather(&self.lm_head.forward(&hidden)?, 1)
    }
}

impl FullyShard for Decoder {
    fn fully_shard(&self, sharder: &mut Sharder) -> Result<()> {
        // A tied table is left to the root, which gathers and reduces it once, not at both ends.
        if !self.tied {
            sharder.shard(&self.embed_tokens)?;
            sharder.shard(&self.lm_head)?;
        }
        self.layers.iter().try_for_each(|layer| {
            layer.module().mlp.fully_shard(sharder)?;
            sharder.shard(layer)
        })
    }
}
