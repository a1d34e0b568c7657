//! transformers' causal language models: Llama, Qwen, Mistral, Gemma, Phi, GPT-2 and
//! [others](DecoderConfig::model_types), as one decoder that a table of settings drives.

mod block;
mod cache;
mod config;
mod embeddings;
mod family;
mod files;
mod keys;
mod layer_types;
mod layers;
mod layout;
mod mixture;
mod mlp;
mod projections;
mod rope;
mod rope_config;
mod samples;

use std::sync::Arc;

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_fsdp::nn::loss::{IGNORED, LogitScale, load_balancing};
use candle_fsdp::nn::{Linear, TokenSplit};
use candle_fsdp::{FullyShard, Sharder, Unit, eval_mode, no_grad, tied_name};
use candle_nn::VarBuilder;

use self::block::Block;
pub use self::cache::Cache;
use self::cache::LayerCache;
pub use self::config::DecoderConfig;
use self::embeddings::Embeddings;
pub use self::files::{LEFTOVERS, open};
use self::layers::{Norm, table};
use self::rope::Rope;
use self::samples::Samples;
use crate::limits::invalid;

/// A causal language model. As a [`Module`] it maps token ids `[batch, tokens]` to logits
/// `[batch, tokens, vocabulary]`. Ids and labels are best left on the CPU, whatever the model is on.
pub struct Decoder {
    embeddings: Embeddings,
    layers: Vec<Unit<Block>>,
    norm: Norm,
    lm_head: Unit<Linear>,
    logit_scale: LogitScale,
    tied: bool,
    ropes: Vec<Rope>,
    balancing_factor: f64,
}

impl Decoder {
    /// Asks `vb` for the tensors of a transformers checkpoint. A head that the config ties stays apart if the
    /// checkpoint has one that differs from the embedding.
    pub fn new(config: &DecoderConfig, vb: VarBuilder) -> Result<Self> {
        let (layout, model) = (&config.family.layout, vb.pp(config.family.layout.model));
        let layer = |at| Unit::new(model.pp(layout.layers).pp(at), |vb| Block::new(config, at, vb));
        let (embedding, head) = (&*(config.embedding_name() + ".weight"), "lm_head.weight");
        let tied = if config.ties_head { tied_name(&vb, embedding, head)? } else { None };
        let [embedding, head] =
            [embedding, head].map(|own| vb.pp(tied.unwrap_or(own).trim_end_matches(".weight")));
        Ok(Self {
            embeddings: Embeddings::new(config, embedding, &model)?,
            layers: (0..config.layers.len()).map(layer).collect::<Result<_>>()?,
            norm: Norm::new(config, config.width, Some(layout.last_norm), &model)?,
            lm_head: Unit::new(head, |vb| {
                Ok(Linear::new(table(config, config.vocab_size(), &vb)?, None))
            })?,
            logit_scale: LogitScale::new(config.scales.logits, config.scales.logit_cap)?,
            tied: tied.is_some(),
            ropes: config
                .ropes
                .iter()
                .map(|rope| Rope::new(rope, vb.device()))
                .collect::<Result<_>>()?,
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
        self.loss_of(ids, labels, &Samples::unpadded(ids)?)
    }

    /// [`loss_sum`](Self::loss_sum) for rows that are padded after these `lengths`. The padding needs labels
    /// of -100, and does not count in the load of the experts.
    pub fn padded_loss_sum(
        &self,
        ids: &Tensor,
        labels: &Tensor,
        lengths: &[usize],
    ) -> Result<Tensor> {
        self.loss_of(ids, labels, &Samples::padded(ids, lengths)?)
    }

    /// The sum of each document's own [`loss_sum`](Self::loss_sum), for `documents` of these lengths that are
    /// joined in ids and labels of `[1, tokens]`. No token sees or predicts another document's.
    pub fn packed_loss_sum(
        &self,
        ids: &Tensor,
        labels: &Tensor,
        documents: &[usize],
    ) -> Result<Tensor> {
        self.loss_of(ids, labels, &Samples::packed(ids, documents)?)
    }

    /// The logits `[vocabulary]` of the token that follows `ids`, with no dropout and no graph. If `ids` continue
    /// those of the last call with this `cache`, only the new tokens are computed.
    pub fn next_logits(&self, ids: &[u32], cache: &mut Cache) -> Result<Tensor> {
        if ids.is_empty() || TokenSplit::ranks() > 1 {
            return invalid(
                "generation needs at least one token, and a mesh with no sequence axis".into(),
            );
        }
        // The cache stays empty if a layer fails.
        let Cache { ids: mut seen, mut layers } = std::mem::take(cache);
        // Long rope turns every key anew once the text has grown past its limit.
        let turns_alike = |rope: &Rope| rope.is_long(seen.len()) == rope.is_long(ids.len());
        if !(ids[..ids.len() - 1].starts_with(&seen) && self.ropes.iter().all(turns_alike)) {
            (seen, layers) = Default::default();
        }
        layers.resize_with(self.layers.len(), LayerCache::default);
        let samples = Samples::continued(seen.len()..ids.len());
        let new = Tensor::new(&ids[seen.len()..], &Device::Cpu)?.unsqueeze(0)?;
        let _modes = (no_grad(), eval_mode());
        let split = TokenSplit::new(samples.tokens)?;
        let (hidden, _) = self.hidden(&new, &samples, &split, Some(&mut layers))?;
        let last = hidden.narrow(1, samples.tokens - 1, 1)?;
        let logits = self.lm_head.forward(&last)?.apply(&self.logit_scale)?.flatten_all()?;
        *cache = Cache { ids: ids.into(), layers };
        Ok(logits)
    }

    fn loss_of(&self, ids: &Tensor, labels: &Tensor, samples: &Samples) -> Result<Tensor> {
        if labels.shape() != ids.shape() || samples.tokens == 0 {
            return invalid(format!(
                "ids of {:?} cannot have labels of {:?}",
                ids.shape(),
                labels.shape()
            ));
        }
        // The loss reads the labels on the host, and candle has no GPU kernel that casts i32.
        let labels = labels.to_device(&Device::Cpu)?.to_dtype(DType::I64)?.flatten_all()?;
        // The labels are shifted before they are split, or each rank would lose a target at its end.
        let targets = samples.targets(labels.to_vec1()?);
        let split = TokenSplit::new(samples.tokens)?;
        let (hidden, loads) = self.hidden(ids, samples, &split, None)?;
        let own = split.own(&Tensor::from_slice(&targets, ids.shape(), &Device::Cpu)?, 1)?;
        let sum = self.lm_head.call(hidden, |head, hidden| {
            head.cross_entropy_sum_with(&hidden, &own, self.logit_scale)
        })?;
        if loads.is_empty() {
            return split.sum(&sum);
        }
        let mut counted = vec![0usize; samples.balancing_losses()];
        for (target, loss) in targets.iter().zip(samples.balancing_loss_of_each_token()) {
            counted[loss.unwrap_or(0)] += usize::from(*target != IGNORED);
        }
        let factors = counted.iter().map(|labels| (self.balancing_factor * *labels as f64) as f32);
        let balancing = load_balancing(&loads)?.to_dtype(DType::F32)?;
        let balancing = (Tensor::from_iter(factors, balancing.device())? * balancing)?.sum_all()?;
        split.sum(&(sum + balancing)?)
    }

    /// The hidden states of this rank's tokens, after the last norm. If the config has a load-balancing loss, it
    /// also returns the loads of each layer's experts.
    fn hidden(
        &self,
        ids: &Tensor,
        samples: &Samples,
        split: &TokenSplit,
        mut caches: Option<&mut [LayerCache]>,
    ) -> Result<(Tensor, Vec<Tensor>)> {
        let tables = self.ropes.iter().map(|rope| rope.tables(samples, split));
        let (tables, context) =
            (tables.collect::<Result<Vec<_>>>()?, Arc::new(samples.context(split)));
        let (mut x, mut loads) = (self.embeddings.forward(ids, samples, split)?, Vec::new());
        for (at, layer) in self.layers.iter().enumerate() {
            let inputs = (x, layer.module().rope.map(|rope| tables[rope].clone()));
            let context = context.clone();
            let (output, load) = match &mut caches {
                Some(caches) => layer.call(inputs, |block, inputs| {
                    block.forward(inputs, &context, Some(&mut caches[at]))
                }),
                None => layer.call_replayable(inputs, move |block, inputs| {
                    block.forward(inputs, &context, None)
                }),
            }?;
            x = output;
            loads.extend(load);
        }
        Ok((self.norm.forward(&x)?, loads))
    }
}

impl Module for Decoder {
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let samples = Samples::unpadded(ids)?;
        let split = TokenSplit::new(samples.tokens)?;
        let (hidden, _) = self.hidden(ids, &samples, &split, None)?;
        split.gather(&self.lm_head.forward(&hidden)?.apply(&self.logit_scale)?, 1)
    }
}

impl FullyShard for Decoder {
    fn fully_shard(&self, sharder: &mut Sharder) -> Result<()> {
        // A tied table is left to the root, which gathers and reduces it once, not at both ends.
        if !self.tied {
            sharder.shard(&self.embeddings.tokens)?;
            sharder.shard(&self.lm_head)?;
        }
        self.layers.iter().try_for_each(|layer| {
            layer.module().mlp.fully_shard(sharder)?;
            sharder.shard(layer)
        })
    }
}
