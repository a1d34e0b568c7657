//! Rotary position embedding.

use super::isa::vectorized;
use super::{Target, Values};
use crate::{Rope, Rows};

pub fn rope(rope: Rope, x: Values, cos: Values, sin: Values, y: Target) {
    let (width, half) = (rope.inner_heads * rope.head_size, rope.pairs);
    Rows::of(x.len(), width).map(y, |rows, mut y| {
        let [mut widened, mut row, mut wide_cos, mut wide_sin] =
            [width, width, half, half].map(|len| vec![0.; len]);
        vectorized(
            #[inline(always)]
            || {
                for (at, index) in rows.enumerate() {
                    let sample = index / (rope.outer_heads * rope.tokens);
                    let start = sample * rope.table_stride + index % rope.tokens * half;
                    let (cos, sin) =
                        (cos.load(start, &mut wide_cos), sin.load(start, &mut wide_sin));
                    let heads = x.load(index * width, &mut widened).chunks_exact(rope.head_size);
                    y.write_with(
                        at * width,
                        &mut row,
                        #[inline(always)]
                        |row| {
                            for (y, x) in row.chunks_exact_mut(rope.head_size).zip(heads) {
                                turn_head(rope, [x, cos, sin], y);
                            }
                        },
                    );
                }
            },
        )
    });
}

#[inline(always)]
fn turn_head(rope: Rope, [x, cos, sin]: [&[f32]; 3], y: &mut [f32]) {
    let (half, sign) = (rope.pairs, if rope.backwards { -1. } else { 1. });
    let turned = |[a, b]: [f32; 2], (cos, sin): (&f32, &f32)| {
        [a * cos - b * (sign * sin), a * (sign * sin) + b * cos]
    };
    let angles = cos.iter().zip(sin);
    if rope.interleaved {
        for ((y, x), angle) in y.as_chunks_mut().0.iter_mut().zip(x.as_chunks().0).zip(angles) {
            *y = turned(*x, angle);
        }
    } else {
        let (first, second) = y.split_at_mut(half);
        let pairs = first.iter_mut().zip(second).zip(x.iter().zip(&x[half..]));
        for (((first, second), (a, b)), angle) in pairs.zip(angles) {
            [*first, *second] = turned([*a, *b], angle);
        }
    }
    if 2 * half < x.len() {
        y[2 * half..].copy_from_slice(&x[2 * half..]);
    }
}
