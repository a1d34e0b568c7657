//! Rotary position embedding.

use super::isa::vectorized;
use super::{Target, Values};
use crate::{Rope, Rows};

pub fn rope(rope: Rope, x: Values, cos: Values, sin: Values, y: Target) {
    let (width, half) = (rope.inner_heads * rope.head_size, rope.pairs);
    let sign = if rope.backwards { -1. } else { 1. };
    Rows::of(x.len(), width).map(y, |rows, mut y| {
        let [mut row, mut wide_cos, mut wide_sin] = [width, half, half].map(|len| vec![0.; len]);
        vectorized(
            #[inline(always)]
            || {
                for (at, index) in rows.enumerate() {
                    let sample = index / (rope.outer_heads * rope.tokens);
                    let start = sample * rope.table_stride + index % rope.tokens * half;
                    let (cos, sin) =
                        (cos.load(start, &mut wide_cos), sin.load(start, &mut wide_sin));
                    x.widen(index * width, &mut row);
                    for head in row.chunks_exact_mut(rope.head_size) {
                        let angles = cos.iter().zip(sin);
                        if rope.interleaved {
                            for ([a, b], (cos, sin)) in
                                head.as_chunks_mut().0.iter_mut().zip(angles)
                            {
                                turn(a, b, *cos, sign * sin);
                            }
                        } else {
                            let (first, second) = head.split_at_mut(half);
                            for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(angles) {
                                turn(a, b, *cos, sign * sin);
                            }
                        }
                    }
                    y.write(at * width, &row);
                }
            },
        )
    });
}

#[inline(always)]
fn turn(a: &mut f32, b: &mut f32, cos: f32, sin: f32) {
    (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
}
