//! RMS and layer norm of each row, then a scale and a shift.

use super::isa::vectorized;
use super::{Target, Values, math};
use crate::Norm;

pub fn norm(norm: Norm, x: Values, scale: Values, shift: Values, y: Target) {
    let (width, scale, shift) = (norm.rows.width, scale.floats(), shift.floats());
    norm.rows.map(y, |rows, mut y| {
        let group = norm.rows.group_of(rows.start) * width;
        let (scale, shift) = (&scale[group..], shift.get(group..).unwrap_or_default());
        let mut row = vec![0.; width];
        vectorized(
            #[inline(always)]
            || {
                for (at, index) in rows.enumerate() {
                    normalize(norm, x, index, &mut row);
                    math::multiply(&mut row, scale);
                    math::add_to(&mut row, shift);
                    y.write(at * width, &row);
                }
            },
        )
    });
}

pub fn norm_backward(
    norm: Norm,
    x: Values,
    scale: Values,
    dy: Values,
    dx: Target,
    d_scale: Target,
    d_shift: Target,
) {
    let (width, scale) = (norm.rows.width, scale.floats());
    let partials = norm.rows.map(dx, |rows, mut dx| {
        let scale = &scale[norm.rows.group_of(rows.start) * width..];
        let [mut normal, mut gradient, mut d_scale, mut d_shift] =
            [(); 4].map(|()| vec![0.; width]);
        vectorized(
            #[inline(always)]
            || {
                for (at, index) in rows.enumerate() {
                    let inverse_deviation = normalize(norm, x, index, &mut normal);
                    dy.widen(index * width, &mut gradient);
                    math::add_to(&mut d_shift, &gradient);
                    math::add_products_to(&mut d_scale, &gradient, &normal);
                    math::multiply(&mut gradient, scale);
                    let along = math::dot(&gradient, &normal) / width as f32;
                    let mean = mean(norm, &gradient);
                    for (gradient, normal) in gradient.iter_mut().zip(&normal) {
                        *gradient = (*gradient - mean - normal * along) * inverse_deviation;
                    }
                    dx.write(at * width, &gradient);
                }
            },
        );
        (d_scale, d_shift)
    });
    norm.rows.total(partials.iter().map(|partial| &partial.0), d_scale);
    norm.rows.total(partials.iter().map(|partial| &partial.1), d_shift);
}

#[inline(always)]
fn mean(norm: Norm, row: &[f32]) -> f32 {
    if norm.remove_mean { math::sum(row) / row.len() as f32 } else { 0. }
}

/// Fills `row` with row `index` of `x`, normalized, and returns the factor that did it.
#[inline(always)]
fn normalize(norm: Norm, x: Values, index: usize, row: &mut [f32]) -> f32 {
    x.widen(index * row.len(), row);
    let mean = mean(norm, row);
    let squares = math::sum_of(row, row, |value, _| (value - mean) * (value - mean));
    let inverse_deviation = 1. / (squares / row.len() as f32 + norm.eps).sqrt();
    for value in row {
        *value = (*value - mean) * inverse_deviation;
    }
    inverse_deviation
}
