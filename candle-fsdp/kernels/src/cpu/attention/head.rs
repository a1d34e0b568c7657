//! The heads of attention's inputs, and the copying of one head in and out.

use std::ops::Range;

use crate::Segment;
use crate::cpu::isa::vectorized;
use crate::cpu::matmul::Matrix;
use crate::cpu::matmul::pack::AHEAD;
use crate::cpu::parallel::{cut, threads};
use crate::cpu::{Target, Values};

/// One head of one segment.
#[derive(Clone, Copy)]
pub(super) struct Head {
    pub index: usize,
    /// The place of the segment's first token among those of the whole batch.
    first_token: usize,
    tokens: usize,
    of: usize,
    size: usize,
}

/// The query heads in batches of one for each thread, so that only that many hold working memory at a time.
pub(super) fn waves<'a>(
    segments: &'a [Segment<'a>],
) -> impl Iterator<Item = impl Iterator<Item = (&'a Segment<'a>, Head)>> {
    let heads = segments.first().map_or(0, |segment| segment.of.heads);
    let head =
        move |at: usize| (&segments[at / heads], segments[at / heads].query_head(at % heads));
    cut(0..segments.len() * heads, threads()).map(move |wave| wave.map(head))
}

impl Segment<'_> {
    fn query_head(&self, index: usize) -> Head {
        let first_token = self.sample * self.of.queries + self.first_query;
        Head {
            index,
            first_token,
            tokens: self.queries,
            of: self.of.heads,
            size: self.of.head_size,
        }
    }

    pub(super) fn key_head(&self, query: Head) -> Head {
        let index = query.index / (self.of.heads / self.of.key_heads);
        let first_token = self.sample * self.of.keys + self.first_key;
        Head { index, first_token, tokens: self.keys, of: self.of.key_heads, ..query }
    }
}

/// The part of a tile of `keys` that is `seen`, counted from the tile's first key.
#[inline(always)]
pub(super) fn within(keys: &Range<usize>, seen: Range<usize>) -> Range<usize> {
    let [start, end] = [seen.start, seen.end].map(|key| key.clamp(keys.start, keys.end));
    start - keys.start..end - keys.start
}

impl Head {
    pub(super) fn matrix(self, tensor: Values) -> Matrix {
        let width = self.of * self.size;
        Matrix::new(tensor, tensor.len() / width, width).part(
            self.first_token..self.first_token + self.tokens,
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
                    let head = (self.first_token + token) * self.of + self.index;
                    tensor.prefetch((head + AHEAD * self.of) * self.size, self.size);
                    tensor.write(head * self.size, row);
                }
            },
        );
    }
}
