//! Where the samples of a batch lie: one in each padded row, or all in one packed row.

use std::ops::Range;

use candle_core::{Device, Result, Tensor};
use candle_fsdp::nn::loss::IGNORED;
use candle_fsdp::nn::{Mask, TokenSplit};

use crate::limits::invalid;

/// The samples that fill ids of `[rows, tokens]`, in order.
pub(super) struct Samples {
    pub all: Vec<Sample>,
    pub rows: usize,
    pub tokens: usize,
    is_packed: bool,
}

pub(super) struct Sample {
    /// The positions of its tokens in the batch, padding included.
    pub positions: Range<usize>,
    /// How many tokens it has, without padding.
    pub length: usize,
}

/// What a layer needs to know of the batch beside its tensors.
pub(super) struct Context {
    pub mask: Mask,
    /// For each of this rank's tokens, the load-balancing loss that it counts in, unless it is padding.
    pub balanced_in: Vec<Option<usize>>,
    /// How many of those losses there are.
    pub balancing_losses: usize,
}

impl Samples {
    pub fn padded(ids: &Tensor, lengths: &[usize]) -> Result<Self> {
        let (rows, tokens) = ids.dims2()?;
        if lengths.len() != rows || lengths.iter().any(|length| *length > tokens) {
            return invalid(format!(
                "ids of {:?} cannot have the lengths {lengths:?}",
                ids.shape()
            ));
        }
        let all = lengths.iter().map(|&length| Sample { positions: 0..tokens, length }).collect();
        Ok(Self { all, rows, tokens, is_packed: false })
    }

    pub fn unpadded(ids: &Tensor) -> Result<Self> {
        let (rows, tokens) = ids.dims2()?;
        Self::padded(ids, &vec![tokens; rows])
    }

    pub fn packed(ids: &Tensor, lengths: &[usize]) -> Result<Self> {
        let (rows, tokens) = ids.dims2()?;
        let total = lengths.iter().fold(0usize, |sum, length| sum.saturating_add(*length));
        if rows != 1 || total != tokens {
            return invalid(format!(
                "documents of {total} tokens in all need ids of [1, {total}], not {:?}",
                ids.shape()
            ));
        }
        let lengths = lengths.iter().filter(|length| **length > 0);
        let all = lengths.map(|&length| Sample { positions: 0..length, length }).collect();
        Ok(Self { all, rows, tokens, is_packed: true })
    }

    /// The end of one sample, whose earlier tokens are in a cache.
    pub fn continued(positions: Range<usize>) -> Self {
        let (tokens, length) = (positions.len(), positions.end);
        Self { all: vec![Sample { positions, length }], rows: 1, tokens, is_packed: false }
    }

    /// The position of each token, as `[rows, tokens]` on the CPU.
    pub fn positions(&self) -> Result<Tensor> {
        let positions =
            self.all.iter().flat_map(|sample| sample.positions.clone().map(|at| at as u32));
        Tensor::from_vec(positions.collect(), (self.rows, self.tokens), &Device::Cpu)
    }

    /// What each token is to predict: the next label of its own sample.
    pub fn targets(&self, mut labels: Vec<i64>) -> Vec<i64> {
        let mut start = 0;
        for Sample { positions, .. } in &self.all {
            let own = &mut labels[start..][..positions.len()];
            own[0] = IGNORED;
            own.rotate_left(1);
            start += positions.len();
        }
        labels
    }

    /// For each token, the load-balancing loss that it belongs to. Padded rows share one, as in transformers.
    /// Each packed sample has its own, as if it were run alone.
    pub fn balancing_loss_of_each_token(&self) -> impl Iterator<Item = Option<usize>> {
        self.all.iter().enumerate().flat_map(move |(index, sample)| {
            let loss = if self.is_packed { index } else { 0 };
            sample.positions.clone().map(move |at| (at < sample.length).then_some(loss))
        })
    }

    pub fn balancing_losses(&self) -> usize {
        if self.is_packed { self.all.len() } else { 1 }
    }

    pub fn context(&self, split: &TokenSplit) -> Context {
        let own = split.range();
        let losses = self.balancing_loss_of_each_token().enumerate();
        let losses = losses.filter(|(at, _)| own.contains(&(at % self.tokens)));
        // Padding comes last in its row, so causal attention hides it with no mask.
        let mask = match self.is_packed && self.all.len() > 1 {
            true => Mask::documents(&Vec::from_iter(self.all.iter().map(|sample| sample.length))),
            false => Mask::default(),
        };
        let balanced_in = losses.map(|(_, loss)| loss).collect();
        Context { mask, balanced_in, balancing_losses: self.balancing_losses() }
    }
}
