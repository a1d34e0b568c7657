//! One AdamW step in one pass over memory.

use super::isa::vectorized;
use super::parallel::{self, PIECE};
use super::{Target, Values};
use crate::AdamWStep;

pub fn adamw(step: AdamWStep, gradient: Values, weights: Target, first: Target, second: Target) {
    let (gradient, [weights, first, second]) =
        (gradient.floats(), [weights, first, second].map(Target::into_floats));
    assert!([gradient.len(), first.len(), second.len()] == [weights.len(); 3]);
    let [keep, rate, unbias, new1, beta2, new2, eps, scale] = step.coefficients().map(|x| x as f32);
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
                    *weight = *weight * keep - rate * *first / second.sqrt().mul_add(unbias, eps);
                }
            },
        )
    });
}
