//! RMS and layer norm of each row, then a scale and a shift.

use std::borrow::Cow;

use super::isa::vectorized;
use super::parallel::cut;
use super::{Target, Values, math};
use crate::Norm;

/// A row takes several passes, during which memory would be idle. So after this many elements a pass prefetches as
/// many of the next row.
const RUN: usize = 128;

pub fn norm(norm: Norm, x: Values, scale: Values, shift: Values, y: Target) {
    let (width, scale, shift) = (norm.rows.width, with_offset(norm, scale), shift.floats());
    norm.rows.map(y, |rows, mut y| {
        let group = norm.rows.group_of(rows.start) * width;
        let (scale, shift) = (&scale[group..], shift.get(group..).unwrap_or_default());
        let [mut widened, mut row] = [(); 2].map(|()| vec![0.; width]);
        vectorized(
            #[inline(always)]
            || {
                for (at, index) in rows.enumerate() {
                    let (all, x) = (x, x.load(index * width, &mut widened));
                    let moments = Moments::of(norm, x);
                    y.write_with(
                        at * width,
                        &mut row,
                        #[inline(always)]
                        |row| {
                            for run in cut(0..width, RUN) {
                                all.prefetch((index + 1) * width + run.start, run.len());
                                let terms = x[run.start..].iter().zip(&scale[run.start..]);
                                for (y, (x, scale)) in row[run].iter_mut().zip(terms) {
                                    *y = moments.normalize(*x) * scale;
                                }
                            }
                            math::add_to(row, shift);
                        },
                    );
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
    let (width, scale) = (norm.rows.width, with_offset(norm, scale));
    let partials = norm.rows.map(dx, |rows, mut dx| {
        let scale = &scale[norm.rows.group_of(rows.start) * width..];
        let [mut wide_x, mut wide_dy, mut scaled, mut row, mut d_scale, mut d_shift] =
            [(); 6].map(|()| vec![0.; width]);
        vectorized(
            #[inline(always)]
            || {
                for (at, index) in rows.enumerate() {
                    let (all, next) = ([x, dy], (index + 1) * width);
                    let (x, dy) =
                        (x.load(index * width, &mut wide_x), dy.load(index * width, &mut wide_dy));
                    let moments = Moments::of(norm, x);
                    for run in cut(0..width, RUN) {
                        all[0].prefetch(next + run.start, run.len());
                        let sums = d_scale[run.clone()].iter_mut().zip(&mut d_shift[run.clone()]);
                        let terms =
                            x[run.start..].iter().zip(&dy[run.start..]).zip(&scale[run.start..]);
                        for ((scaled, (d_scale, d_shift)), ((x, dy), scale)) in
                            scaled[run].iter_mut().zip(sums).zip(terms)
                        {
                            (*scaled, *d_shift, *d_scale) = (
                                dy * scale,
                                *d_shift + dy,
                                dy.mul_add(moments.normalize(*x), *d_scale),
                            );
                        }
                    }
                    let along = math::sum_of(&scaled, x, |scaled, x| scaled * moments.normalize(x));
                    let (along, mean) = (along / width as f32, mean(norm, &scaled));
                    dx.write_with(
                        at * width,
                        &mut row,
                        #[inline(always)]
                        |row| {
                            for run in cut(0..width, RUN) {
                                all[1].prefetch(next + run.start, run.len());
                                let terms = scaled[run.start..].iter().zip(&x[run.start..]);
                                for (dx, (scaled, x)) in row[run].iter_mut().zip(terms) {
                                    *dx = (scaled - mean - moments.normalize(*x) * along)
                                        * moments.inverse_deviation;
                                }
                            }
                        },
                    );
                }
            },
        );
        (d_scale, d_shift)
    });
    norm.rows.total(partials.iter().map(|partial| &partial.0), d_scale);
    norm.rows.total(partials.iter().map(|partial| &partial.1), d_shift);
}

fn with_offset(norm: Norm, scale: Values<'_>) -> Cow<'_, [f32]> {
    let mut scale = scale.floats();
    if norm.scale_offset != 0. {
        scale.to_mut().iter_mut().for_each(|scale| *scale += norm.scale_offset);
    }
    scale
}

#[inline(always)]
fn mean(norm: Norm, row: &[f32]) -> f32 {
    if norm.remove_mean { math::sum(row) / row.len() as f32 } else { 0. }
}

#[derive(Clone, Copy)]
struct Moments {
    mean: f32,
    inverse_deviation: f32,
}

impl Moments {
    #[inline(always)]
    fn of(norm: Norm, row: &[f32]) -> Self {
        let mean = mean(norm, row);
        let squares = math::sum_of(row, row, |value, _| (value - mean) * (value - mean));
        Self { mean, inverse_deviation: 1. / (squares / row.len() as f32 + norm.eps).sqrt() }
    }

    #[inline(always)]
    fn normalize(self, value: f32) -> f32 {
        (value - self.mean) * self.inverse_deviation
    }
}
