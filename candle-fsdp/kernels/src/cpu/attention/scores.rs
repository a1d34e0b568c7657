//! From one query's scaled products to its scores, and back for their gradients.

use std::ops::Range;

use super::{Head, Segment};
use crate::cpu::{Values, math};

/// Some keys of one query. Each method takes a slice with an element for each of those keys.
pub(super) struct Row<'a> {
    pub segment: &'a Segment<'a>,
    pub head: Head,
    pub query: usize,
    pub keys: Range<usize>,
}

impl Row<'_> {
    #[inline(always)]
    pub fn cap(&self, scores: &mut [f32]) {
        if let Some(cap) = self.segment.of.cap {
            scores.iter_mut().for_each(
                #[inline(always)]
                |score| *score = cap * math::tanh(*score / cap),
            );
        }
    }

    /// `scratch` is at least as long as the scores.
    #[inline(always)]
    pub fn add_bias(&self, bias: Values, scores: &mut [f32], scratch: &mut [f32]) {
        if self.segment.of.bias.is_some() {
            let start = self.segment.bias_of(self.head.index, self.query) + self.keys.start;
            math::add_to(scores, bias.load(start, &mut scratch[..scores.len()]));
        }
    }

    /// Applies dropout's mask to the weights, or to their gradients.
    #[inline(always)]
    pub fn drop(&self, weights: &mut [f32]) {
        if let Some(dropout) = &self.segment.of.dropout {
            let factor = dropout.factors_of(self.segment.row_of(self.head.index, self.query));
            for (weight, key) in weights.iter_mut().zip(self.keys.clone()) {
                *weight *= factor(key);
            }
        }
    }
}
