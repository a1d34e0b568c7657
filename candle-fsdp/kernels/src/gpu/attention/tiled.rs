//! Attention as batched matrix products, a tile of queries at a time.
//!
//! A tile holds whole rows of scores, for as many queries and heads as fit in a fixed budget, so memory
//! is linear in the sequence and each softmax is taken in one go.

use std::ops::Range;

use crate::gpu::launch::{Argument, Grid, Scalars, launch};
use crate::gpu::matmul::{Matrices, gemm};
use crate::gpu::{Result, Scratch, Span, SpanMut, pointwise};
use crate::{Attention, Float};

/// The most scores in a tile. With their gradients and narrow copies, they take 768 MiB in bf16.
const SCORES_AT_ONCE: usize = 1 << 26;

/// Some queries of one sample, for a range of key heads and one query head of each.
struct Tile {
    /// The attention's sizes, with the padding of this tile's sample.
    sizes: Attention,
    sample: usize,
    key_heads: Range<usize>,
    /// Which query head this is, among those that share a key head.
    member: usize,
    queries: Range<usize>,
}

/// The stride of a row of scores. Tensor cores want rows that start on 16 bytes.
fn score_stride(sizes: &Attention) -> usize {
    sizes.keys.next_multiple_of(8)
}

/// The tiles, and the number of scores in the largest.
fn tiles(sizes: &Attention, key_lengths: &[usize]) -> (Vec<Tile>, usize) {
    let rows = (SCORES_AT_ONCE / score_stride(sizes)).max(1);
    let height = sizes.queries.clamp(1, rows);
    let depth = sizes.key_heads.min(rows / height);
    let cut =
        |len: usize, step: usize| (0..len).step_by(step).map(move |at| at..len.min(at + step));
    let mut tiles = Vec::new();
    for (sample, member) in (0..sizes.batch)
        .flat_map(|sample| (0..sizes.heads / sizes.key_heads).map(move |member| (sample, member)))
    {
        for key_heads in cut(sizes.key_heads, depth) {
            tiles.extend(cut(sizes.queries, height).map(|queries| Tile {
                sizes: sizes.for_sample(sample, key_lengths),
                sample,
                key_heads: key_heads.clone(),
                member,
                queries,
            }));
        }
    }
    (tiles, depth * height * score_stride(sizes))
}

impl Tile {
    fn group(&self) -> usize {
        self.sizes.heads / self.sizes.key_heads
    }

    fn first_head(&self) -> usize {
        self.key_heads.start * self.group() + self.member
    }

    /// The number of queries, the number of keys that the last of them sees, and the size of a head.
    fn extent(&self) -> [usize; 3] {
        [self.queries.len(), self.sizes.seen_by(self.queries.end - 1), self.sizes.head_size]
    }

    fn of_queries<'s>(&self, tensor: Span<'s>) -> Matrices<'s> {
        let Attention { queries, heads, head_size, .. } = self.sizes;
        let start =
            ((self.sample * queries + self.queries.start) * heads + self.first_head()) * head_size;
        Matrices::new(tensor.slice(start..tensor.len), heads * head_size, self.group() * head_size)
    }

    fn of_keys<'s>(&self, tensor: Span<'s>) -> Matrices<'s> {
        let Attention { keys, key_heads, head_size, .. } = self.sizes;
        let start = (self.sample * keys * key_heads + self.key_heads.start) * head_size;
        Matrices::new(tensor.slice(start..tensor.len), key_heads * head_size, head_size)
    }

    fn of_scores<'s>(&self, scores: &'s Scratch) -> Matrices<'s> {
        Matrices::new(
            scores.input(),
            score_stride(&self.sizes),
            self.queries.len() * score_stride(&self.sizes),
        )
    }

    /// `scores = alpha * rows * keysᵀ`.
    fn score(&self, alpha: f32, rows: Span, keys: Span, scores: &mut Scratch) -> Result {
        let [height, width, size] = self.extent();
        gemm(
            self.key_heads.len(),
            [height, size, width],
            alpha,
            [self.of_queries(rows), self.of_keys(keys).t(), self.of_scores(scores)],
            false,
        )
    }

    /// `out = alpha * weights * keys`, for this tile's queries.
    fn mix_keys(&self, alpha: f32, weights: &Scratch, keys: Span, out: &mut SpanMut) -> Result {
        gemm(
            self.key_heads.len(),
            self.extent(),
            alpha,
            [self.of_scores(weights), self.of_keys(keys), self.of_queries(out.span)],
            out.add,
        )
    }

    /// `sums += alpha * weightsᵀ * rows`, for the keys.
    fn mix_queries(&self, alpha: f32, weights: &Scratch, rows: Span, sums: &mut Scratch) -> Result {
        let [height, width, size] = self.extent();
        gemm(
            self.key_heads.len(),
            [width, height, size],
            alpha,
            [self.of_scores(weights).t(), self.of_queries(rows), self.of_keys(sums.input())],
            true,
        )
    }

    /// Runs a kernel on each row of scores. It takes the tile's layout, `log_sums`, then `spans`.
    ///
    /// # Safety
    /// Each of `spans` must hold a whole tile.
    unsafe fn for_each_row(
        &self,
        kernel: &'static str,
        log_sums: SpanMut,
        spans: &[&dyn Argument],
    ) -> Result {
        let ([height, width, _], sizes) = (self.extent(), &self.sizes);
        assert_eq!(log_sums.span.len, sizes.batch * sizes.heads * sizes.queries);
        let first_log =
            (self.sample * sizes.heads + self.first_head()) * sizes.queries + self.queries.start;
        let layout = [
            height,
            width,
            score_stride(sizes),
            sizes.seen_by(self.queries.start),
            first_log,
            self.group() * sizes.queries,
        ];
        let (gpu, log_sums) = (log_sums.span.gpu, Scalars(log_sums));
        let arguments: Vec<&dyn Argument> = layout
            .iter()
            .map(|size| size as _)
            .chain([&log_sums as _])
            .chain(spans.iter().copied())
            .collect();
        // SAFETY: the tile's heads and queries are among those that `log_sums` has.
        unsafe {
            launch(
                gpu,
                kernel,
                Grid::Rows { count: self.key_heads.len() * height, width },
                &[],
                &arguments,
            )
        }
    }
}

pub(super) fn forward(
    sizes: &Attention,
    key_lengths: &[usize],
    [q, k, v]: [Span; 3],
    mut y: SpanMut,
    mut log_sums: SpanMut,
) -> Result {
    let (k, v) = (Scratch::converted(k, q.float)?, Scratch::converted(v, q.float)?);
    let (tiles, len) = tiles(sizes, key_lengths);
    let (mut scores, mut weights) =
        (Scratch::new(q.gpu, Float::F32, len)?, Scratch::new(q.gpu, q.float, len)?);
    for tile in tiles {
        tile.score(sizes.scale, q, k.input(), &mut scores)?;
        let log_sums = log_sums.slice(0..log_sums.span.len);
        // SAFETY: both have room for the largest tile.
        unsafe {
            tile.for_each_row(
                "attention_weights",
                log_sums,
                &[&scores.input(), &weights.output(false)],
            )?
        };
        tile.mix_keys(1., &weights, v.input(), &mut y)?;
    }
    Ok(())
}

pub(super) fn backward(
    sizes: &Attention,
    key_lengths: &[usize],
    [q, k, v, _, log_sums, dy]: [Span; 6],
    [mut dq, dk, dv]: [SpanMut; 3],
) -> Result {
    let (tiles, len) = tiles(sizes, key_lengths);
    let (converted, scratch) =
        (|span| Scratch::converted(span, q.float), |float, len| Scratch::new(q.gpu, float, len));
    let (mut k_sums, mut v_sums) = (scratch(Float::F32, k.len)?, scratch(Float::F32, v.len)?);
    let (k, v, dy) = (converted(k)?, converted(v)?, converted(dy)?);
    let (mut scores, mut d_weights) = (scratch(Float::F32, len)?, scratch(Float::F32, len)?);
    let (mut weights, mut d_scores) = (scratch(q.float, len)?, scratch(q.float, len)?);
    pointwise::clear(k_sums.output(false))?;
    pointwise::clear(v_sums.output(false))?;
    for tile in tiles {
        tile.score(sizes.scale, q, k.input(), &mut scores)?;
        tile.score(1., dy.input(), v.input(), &mut d_weights)?;
        let spans: [&dyn Argument; 4] =
            [&scores.input(), &d_weights.input(), &weights.output(false), &d_scores.output(false)];
        // SAFETY: all four have room for the largest tile, and this kernel only reads `log_sums`.
        unsafe {
            tile.for_each_row(
                "attention_gradients",
                SpanMut { span: log_sums, add: false },
                &spans,
            )?
        };
        tile.mix_queries(1., &weights, dy.input(), &mut v_sums)?;
        tile.mix_queries(sizes.scale, &d_scores, q, &mut k_sums)?;
        tile.mix_keys(sizes.scale, &d_scores, k.input(), &mut dq)?;
    }
    pointwise::copy(k_sums.input(), dk)?;
    pointwise::copy(v_sums.input(), dv)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_480p_clip_stays_within_the_budget_and_every_query_is_in_one_tile() {
        let sizes = Attention {
            batch: 1,
            queries: 32_760,
            keys: 32_760,
            heads: 12,
            key_heads: 12,
            head_size: 128,
            ..Attention::default()
        };
        let (tiles, len) = tiles(&sizes, &[]);
        assert!(len <= 1 << 26);
        assert_eq!(
            tiles.iter().map(|tile| tile.key_heads.len() * tile.queries.len()).sum::<usize>(),
            12 * 32_760
        );
    }
}
