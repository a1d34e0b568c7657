//! One AdamW step in one pass over memory.

use crate::isa::vectorized;
use crate::parallel::{self, PIECE};

/// The settings of one step.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    /// Counted from 1.
    pub number: u64,
    pub lr: f64,
    pub beta1: f64,
    pub beta2: f64,
    pub eps: f64,
    pub weight_decay: f64,
    /// Multiplies the gradient first: clipping without a pass of its own.
    pub gradient_scale: f64,
}

impl Step {
    pub fn apply(
        self,
        weights: &mut [f32],
        gradient: &[f32],
        first: &mut [f32],
        second: &mut [f32],
    ) {
        assert!([gradient.len(), first.len(), second.len()] == [weights.len(); 3]);
        let keep = (1. - self.lr * self.weight_decay) as f32;
        let rate = (self.lr / (1. - self.beta1.powf(self.number as f64))) as f32;
        let unbias = (1. - self.beta2.powf(self.number as f64)).powf(-0.5) as f32;
        let [new1, beta2, new2, eps, scale] =
            [1. - self.beta1, self.beta2, 1. - self.beta2, self.eps, self.gradient_scale]
                .map(|x| x as f32);
        let moments = first.chunks_mut(PIECE).zip(second.chunks_mut(PIECE));
        let pieces = weights.chunks_mut(PIECE).zip(gradient.chunks(PIECE)).zip(moments);
        parallel::map(pieces, |((weights, gradient), (first, second))| {
            vectorized(
                #[inline(always)]
                move || {
                    let moments = first.iter_mut().zip(second);
                    for ((weight, gradient), (first, second)) in
                        weights.iter_mut().zip(gradient).zip(moments)
                    {
                        let gradient = gradient * scale;
                        *first = (gradient - *first).mul_add(new1, *first);
                        *second = (new2 * gradient).mul_add(gradient, *second * beta2);
                        *weight =
                            *weight * keep - rate * *first / second.sqrt().mul_add(unbias, eps);
                    }
                },
            )
        });
    }
}
