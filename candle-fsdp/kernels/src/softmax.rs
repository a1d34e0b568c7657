//! Softmax of each row, and the cross-entropy built on it.

use crate::isa::vectorized;
use crate::{Rows, Target, Values, math, parallel};

pub fn forward(x: Values, width: usize, y: Target) {
    Rows::of(x.len(), width).map(y, |rows, mut y| {
        let mut row = vec![0.; width];
        vectorized(
            #[inline(always)]
            || {
                for (at, index) in rows.enumerate() {
                    x.widen(index * width, &mut row);
                    softmax(&mut row);
                    y.write(at * width, &row);
                }
            },
        )
    });
}

pub fn backward(y: Values, dy: Values, width: usize, dx: Target) {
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

/// Returns the summed loss of one row of `logits` a target, and leaves its gradient in their place.
/// A row with no target counts for nothing.
pub fn cross_entropy(logits: &mut [f32], targets: &[Option<usize>]) -> f64 {
    let Some(width) = logits.len().checked_div(targets.len()).filter(|width| *width > 0) else {
        return 0.;
    };
    let losses = parallel::map(logits.chunks_exact_mut(width).zip(targets), |(row, target)| {
        let Some(target) = *target else {
            row.fill(0.);
            return 0.;
        };
        let logit = f64::from(row[target]);
        let log_sum = vectorized(
            #[inline(always)]
            || softmax(row),
        );
        row[target] -= 1.;
        log_sum - logit
    });
    losses.iter().sum()
}

/// Returns the log of the denominator.
#[inline(always)]
fn softmax(row: &mut [f32]) -> f64 {
    let max = math::max(row);
    let mut sum = 0.;
    for strip in row.chunks_mut(crate::values::STRIP) {
        sum += f64::from(math::exponentiate(strip, max));
    }
    math::scale(row, (1. / sum) as f32);
    f64::from(max) + sum.ln()
}
