//! Rotary position embedding.

use crate::isa::vectorized;
use crate::{Rows, Target, Values};

/// Rotates pairs of channels of `x`, seen as `[batch, outer heads, tokens, inner heads, head size]`.
/// One of the two counts of heads is 1, which covers both usual layouts.
#[derive(Clone, Copy, Debug)]
pub struct Rope {
    pub outer_heads: usize,
    pub tokens: usize,
    pub inner_heads: usize,
    pub head_size: usize,
    /// Pairs are neighbours, not channels half a head apart.
    pub interleaved: bool,
    /// From one sample's angles to the next one's; zero if they share them.
    pub table_stride: usize,
}

impl Rope {
    /// The tables have half a head a token. The gradient is the same rotation `backwards`.
    pub fn rotate(self, x: Values, cos: &[f32], sin: &[f32], backwards: bool, y: Target) {
        let (width, half) = (self.inner_heads * self.head_size, self.head_size / 2);
        let sign = if backwards { -1. } else { 1. };
        Rows::of(x.len(), width).map(y, |rows, mut y| {
            let mut row = vec![0.; width];
            vectorized(
                #[inline(always)]
                || {
                    for (at, index) in rows.enumerate() {
                        let sample = index / (self.outer_heads * self.tokens);
                        let start = sample * self.table_stride + index % self.tokens * half;
                        let (cos, sin) = (&cos[start..][..half], &sin[start..][..half]);
                        x.widen(index * width, &mut row);
                        for head in row.chunks_exact_mut(self.head_size) {
                            let angles = cos.iter().zip(sin);
                            if self.interleaved {
                                for ([a, b], (cos, sin)) in
                                    head.as_chunks_mut().0.iter_mut().zip(angles)
                                {
                                    turn(a, b, *cos, sign * sin);
                                }
                            } else {
                                let (first, second) = head.split_at_mut(half);
                                for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(angles)
                                {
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
}

#[inline(always)]
fn turn(a: &mut f32, b: &mut f32, cos: f32, sin: f32) {
    (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
}
