//! Softmax of each row, and the cross-entropy built on it.

use crate::LogitScale;
use crate::cpu::isa::vectorized;
use crate::cpu::{Rows, Target, Values, math, parallel};

pub fn softmax(width: usize, x: Values, y: Target) {
    Rows::of(x.len(), width).map(y, |rows, mut y| {
        let mut row = vec![0.; width];
        vectorized(
            #[inline(always)]
            || {
                for (at, index) in rows.enumerate() {
                    x.widen(index * width, &mut row);
                    to_weights(&mut row);
                    y.write(at * width, &row);
                }
            },
        )
    });
}

pub fn softmax_backward(width: usize, y: Values, dy: Values, dx: Target) {
    Rows::of(y.len(), width).map(dx, |rows, mut dx| {
        let [mut gradient, mut widened] = [(); 2].map(|()| vec![0.; width]);
        vectorized(
            #[inline(always)]
            || {
                for (at, index) in rows.enumerate() {
                    let y = y.load(index * width, &mut widened);
                    dy.widen(index * width, &mut gradient);
                    let mean = math::dot(y, &gradient);
                    for (gradient, y) in gradient.iter_mut().zip(y) {
                        *gradient = (*gradient - mean) * y;
                    }
                    dx.write(at * width, &gradient);
                }
            },
        )
    });
}

pub fn cross_entropy(
    targets: &[Option<usize>],
    scale: LogitScale,
    logits: Target,
    mut loss: Target,
) {
    let logits = logits.into_floats();
    let width = (logits.len() / targets.len().max(1)).max(1);
    let losses = parallel::map(logits.chunks_exact_mut(width).zip(targets), |(row, target)| {
        let Some(target) = *target else {
            row.fill(0.);
            return 0.;
        };
        vectorized(
            #[inline(always)]
            || {
                let slopes = rescale(scale, row);
                let logit = f64::from(row[target]);
                let log_sum = to_weights(row);
                row[target] -= 1.;
                for (gradient, slope) in row.iter_mut().zip(slopes) {
                    *gradient *= slope;
                }
                log_sum - logit
            },
        )
    });
    loss.write(0, &[losses.iter().sum::<f64>() as f32]);
}

/// Applies `scale` to each logit, and returns the slope there; nothing if the logits stay as they are.
#[inline(always)]
fn rescale(scale @ LogitScale { factor, cap }: LogitScale, row: &mut [f32]) -> Vec<f32> {
    if scale == LogitScale::NONE {
        return Vec::new();
    }
    let mut slopes = vec![factor; row.len()];
    let Some(cap) = cap else {
        math::scale(row, factor);
        return slopes;
    };
    for (logit, slope) in row.iter_mut().zip(&mut slopes) {
        let squashed = math::tanh(*logit * (factor / cap));
        (*logit, *slope) = (cap * squashed, factor * squashed.mul_add(-squashed, 1.));
    }
    slopes
}

/// Replaces `row` by its softmax, and returns the log of the denominator.
#[inline(always)]
fn to_weights(row: &mut [f32]) -> f64 {
    let max = math::max(row);
    let mut sum = 0.;
    for strip in row.chunks_mut(crate::cpu::values::STRIP) {
        sum += f64::from(math::exponentiate(strip, max));
    }
    math::scale(row, (1. / sum) as f32);
    f64::from(max) + sum.ln()
}
