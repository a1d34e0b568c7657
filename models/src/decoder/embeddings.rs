//! From token ids to the first hidden states.

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_fsdp::Unit;
use candle_fsdp::nn::{Dropout, Embedding, TokenSplit, ops};
use candle_nn::VarBuilder;

use super::DecoderConfig;
use super::layers::table;
use super::samples::Samples;
use crate::limits::invalid;

pub(super) struct Embeddings {
    pub tokens: Unit<Embedding>,
    /// A learned row for each position, and how many there are.
    positions: Option<(Embedding, usize)>,
    factor: f64,
    dropout: Dropout,
}

impl Embeddings {
    /// `of_tokens` is at the module that holds the tokens' table, and `model` around the other modules.
    pub fn new(config: &DecoderConfig, of_tokens: VarBuilder, model: &VarBuilder) -> Result<Self> {
        let embedding =
            |rows, vb| table(config, rows, &vb).map(|table| Embedding::new(table, config.width));
        let tokens = Unit::new(of_tokens, |vb| {
            Ok(embedding(config.vocab_size(), vb)?.with_padding_id(config.padding_id))
        })?;
        let count = config.max_position_embeddings();
        let positions = config.family.layout.positions.map(|name| {
            table(config, count, &model.pp(name))
                .map(|table| (Embedding::new(table, config.width), count))
        });
        let mut factor = config.scales.embeddings;
        if config.family.scales_embeddings {
            // Gemma was trained with the factor rounded to the dtype that it computes in.
            let root = Tensor::new((config.width as f64).sqrt(), &Device::Cpu)?;
            let dtype = tokens.module().embeddings().dtype();
            factor = root.to_dtype(dtype)?.to_dtype(DType::F64)?.to_scalar()?;
        }
        let dropout = Dropout::new(config.dropouts.embeddings);
        Ok(Self { tokens, positions: positions.transpose()?, factor, dropout })
    }

    /// The states of this rank's tokens.
    pub fn forward(&self, ids: &Tensor, samples: &Samples, split: &TokenSplit) -> Result<Tensor> {
        let mut x = ops::scale(&self.tokens.forward(&split.own(ids, 1)?)?, self.factor)?;
        if let Some((embedding, count)) = &self.positions {
            let longest = samples.all.iter().map(|sample| sample.positions.end).max().unwrap_or(0);
            if longest > *count {
                return invalid(format!(
                    "a sample has {longest} tokens, but the model has learned only {count} positions (`n_positions`)"
                ));
            }
            x = ops::add(&x, &embedding.forward(&split.own(&samples.positions()?, 1)?)?)?;
        }
        self.dropout.forward(&x, true)
    }
}
