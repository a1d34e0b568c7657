//! The heads of attention's inputs, and the copying of one head in and out.

use std::ops::Range;

use crate::Attention;
use crate::cpu::isa::vectorized;
use crate::cpu::matmul::Matrix;
use crate::cpu::matmul::pack::AHEAD;
use crate::cpu::{Target, Values};

/// One head of one sample.
#[derive(Clone, Copy)]
pub(super) struct Head {
    pub sample: usize,
    pub index: usize,
    tokens: usize,
    of: usize,
    size: usize,
}

impl Attention {
    pub(super) fn query_head(&self, flat: usize) -> Head {
        let (sample, index) = (flat / self.heads, flat % self.heads);
        Head { sample, index, tokens: self.queries, of: self.heads, size: self.head_size }
    }

    pub(super) fn key_head(&self, query: Head) -> Head {
        let index = query.index / (self.heads / self.key_heads);
        Head { index, tokens: self.keys, of: self.key_heads, ..query }
    }

    /// How many of `keys` the query sees.
    #[inline(always)]
    pub(super) fn visible(&self, query: usize, keys: &Range<usize>) -> usize {
        self.seen_by(query).clamp(keys.start, keys.end) - keys.start
    }

    /// The heads in batches of one for each thread, so that only that many hold working memory at a time.
    pub(super) fn waves(&self) -> impl Iterator<Item = Range<usize>> {
        let heads = if self.queries == 0 { 0 } else { self.batch * self.heads };
        crate::cpu::parallel::cut(0..heads, crate::cpu::parallel::threads())
    }
}

impl Head {
    pub(super) fn matrix(self, tensor: Values) -> Matrix {
        let width = self.of * self.size;
        Matrix::new(tensor, tensor.len() / width, width).part(
            self.sample * self.tokens..(self.sample + 1) * self.tokens,
            self.index * self.size..(self.index + 1) * self.size,
        )
    }

    /// This head of `tensor` times `factor`, as contiguous rows.
    pub(super) fn gather(self, tensor: Values, factor: f32) -> Vec<f32> {
        let (matrix, mut rows) =
            (self.matrix(tensor), bytemuck::zeroed_vec(self.tokens * self.size));
        let mut widened = vec![0.; self.size];
        vectorized(
            #[inline(always)]
            || {
                for (token, row) in rows.chunks_exact_mut(self.size).enumerate() {
                    for (out, value) in row.iter_mut().zip(matrix.load_row(token, &mut widened)) {
                        *out = value * factor;
                    }
                }
            },
        );
        rows
    }

    pub(super) fn scatter(self, rows: &[f32], tensor: &mut Target) {
        vectorized(
            #[inline(always)]
            || {
                for (token, row) in rows.chunks_exact(self.size).enumerate() {
                    let head = (self.sample * self.tokens + token) * self.of + self.index;
                    tensor.prefetch((head + AHEAD * self.of) * self.size, self.size);
                    tensor.write(head * self.size, row);
                }
            },
        );
    }
}
