//! Attention as batched matrix products, a tile of queries at a time.
//!
//! A tile holds whole rows of scores, for as many queries and heads as fit in a fixed budget, so memory
//! is linear in the sequence and each softmax is taken in one go.

use std::ops::Range;

use crate::cpu::parallel::cut;
use crate::gpu::launch::{Argument, Grid, Packed, Scalars, launch};
use crate::gpu::matmul::{Matrices, gemm};
use crate::gpu::{Result, Scratch, Span, SpanMut, pointwise};
use crate::{Attention, Float, Mask, Segment};

/// The most scores in a tile. With their gradients and narrow copies, they take 768 MiB in bf16.
const SCORES_AT_ONCE: usize = 1 << 26;

/// Under a window a tile has about a window of queries, so that it skips most keys, but no fewer than this.
const LEAST_HEIGHT: usize = 256;

/// Some queries of one segment, for a range of key heads and one query head of each.
struct Tile<'a> {
    segment: Segment<'a>,
    key_heads: Range<usize>,
    /// Which query head this is, among those that share a key head.
    member: usize,
    queries: Range<usize>,
    /// The keys that any of the queries sees, or else one that none does.
    keys: Range<usize>,
}

/// The stride of a row of scores. Tensor cores want rows that start on 16 bytes.
fn score_stride(keys: usize) -> usize {
    keys.next_multiple_of(8)
}

/// The tiles, and the number of scores in the largest.
fn tiles<'a>(sizes: &'a Attention, mask: &Mask) -> (Vec<Tile<'a>>, usize) {
    let mut tiles = Vec::new();
    for segment in sizes.segments(mask) {
        let rows = (SCORES_AT_ONCE / score_stride(segment.keys)).max(1);
        let most = sizes.window.map_or(rows, |window| window.max(LEAST_HEIGHT).min(rows));
        let height = segment.queries.min(most);
        for member in 0..sizes.heads / sizes.key_heads {
            for key_heads in cut(0..sizes.key_heads, rows / height) {
                tiles.extend(cut(0..segment.queries, height).map(|queries| {
                    let seen = segment.seen_by_any(&queries);
                    let keys = if seen.is_empty() { 0..1 } else { seen };
                    Tile { segment, key_heads: key_heads.clone(), member, queries, keys }
                }));
            }
        }
    }
    let scores = |tile: &Tile| tile.key_heads.len() * tile.queries.len() * tile.stride();
    let largest = tiles.iter().map(scores).max().unwrap_or(0);
    (tiles, largest)
}

/// As `Tile` in `attention.cu` reads it.
impl Argument for Tile<'_> {
    fn push(&self, packed: &mut Packed) {
        let (segment, sizes, [height, width, _]) = (self.segment, self.segment.of, self.extent());
        let band = segment.band_of(self.queries.start);
        let [band_start, band_end] =
            [band.start, band.end].map(|key| (key - self.keys.start as i64) as usize);
        let [_, heads, queries] = sizes.bias.unwrap_or_default();
        let first_row = segment.row_of(self.first_head(), self.queries.start);
        let (row_stride, head_stride) = (self.group() * segment.queries, self.group() * heads);
        let layout = [height, width, self.stride(), band_start, band_end, first_row, row_stride];
        layout
            .iter()
            .chain(&[head_stride, queries, self.keys.start])
            .for_each(|size| size.push(packed));
        let dropout = sizes.dropout.map(|mask| (mask.seed(), mask.threshold, mask.factor));
        let ([first, second], threshold, factor) = dropout.unwrap_or(([0; 2], 0, 1.));
        [first, second, threshold].iter().for_each(|word| word.push(packed));
        [factor, sizes.cap.unwrap_or(0.)].iter().for_each(|real| real.push(packed));
    }
}

impl Tile<'_> {
    fn group(&self) -> usize {
        self.segment.of.heads / self.segment.of.key_heads
    }

    fn first_head(&self) -> usize {
        self.key_heads.start * self.group() + self.member
    }

    fn stride(&self) -> usize {
        score_stride(self.keys.len())
    }

    /// The number of queries, the number of keys, and the size of a head.
    fn extent(&self) -> [usize; 3] {
        [self.queries.len(), self.keys.len(), self.segment.of.head_size]
    }

    fn of_queries<'s>(&self, tensor: Span<'s>) -> Matrices<'s> {
        let Segment {
            of: &Attention { queries, heads, head_size, .. }, sample, first_query, ..
        } = self.segment;
        let token = sample * queries + first_query + self.queries.start;
        let start = (token * heads + self.first_head()) * head_size;
        Matrices::new(tensor.slice(start..tensor.len), heads * head_size, self.group() * head_size)
    }

    fn of_keys<'s>(&self, tensor: Span<'s>) -> Matrices<'s> {
        let Segment {
            of: &Attention { keys, key_heads, head_size, .. }, sample, first_key, ..
        } = self.segment;
        let token = sample * keys + first_key + self.keys.start;
        let start = (token * key_heads + self.key_heads.start) * head_size;
        Matrices::new(tensor.slice(start..tensor.len), key_heads * head_size, head_size)
    }

    /// The part of a bias, or of its gradient, from this tile's first score to its last. An empty one stays so.
    fn of_bias<'s>(&self, bias: Span<'s>) -> Span<'s> {
        let last_head = self.first_head() + (self.key_heads.len() - 1) * self.group();
        let start = self.segment.bias_of(self.first_head(), self.queries.start) + self.keys.start;
        let end = self.segment.bias_of(last_head, self.queries.end - 1) + self.keys.end;
        if bias.len == 0 { bias } else { bias.slice(start..end) }
    }

    fn of_scores<'s>(&self, scores: &'s Scratch) -> Matrices<'s> {
        Matrices::new(scores.input(), self.stride(), self.queries.len() * self.stride())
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

    /// Runs a kernel on each row of scores. It takes the tile, `log_sums`, then `spans`.
    ///
    /// # Safety
    /// Each of `spans` must hold a whole tile, or come from [`Self::of_bias`].
    unsafe fn for_each_row(
        &self,
        kernel: &'static str,
        log_sums: SpanMut,
        spans: &[&dyn Argument],
    ) -> Result {
        let ([height, width, _], sizes) = (self.extent(), self.segment.of);
        assert_eq!(log_sums.span.len, sizes.batch * sizes.heads * sizes.queries);
        let (gpu, log_sums) = (log_sums.span.gpu, Scalars(log_sums));
        let grid = Grid::Rows { count: self.key_heads.len() * height, width };
        // SAFETY: the tile's heads and queries are among those that `log_sums` has.
        unsafe { launch(gpu, kernel, grid, &[], &[&[self as _, &log_sums as _], spans].concat()) }
    }
}

pub(super) fn forward(
    sizes: &Attention,
    mask: &Mask,
    [q, k, v, bias]: [Span; 4],
    mut y: SpanMut,
    mut log_sums: SpanMut,
) -> Result {
    let (k, v) = (Scratch::converted(k, q.float)?, Scratch::converted(v, q.float)?);
    let (tiles, len) = tiles(sizes, mask);
    let (mut scores, mut weights) =
        (Scratch::new(q.gpu, Float::F32, len)?, Scratch::new(q.gpu, q.float, len)?);
    for tile in tiles {
        tile.score(sizes.scale, q, k.input(), &mut scores)?;
        let log_sums = log_sums.slice(0..log_sums.span.len);
        // SAFETY: the last two have room for the largest tile.
        unsafe {
            tile.for_each_row(
                "attention_weights",
                log_sums,
                &[&Scalars(tile.of_bias(bias)), &scores.input(), &weights.output(false)],
            )?
        };
        tile.mix_keys(1., &weights, v.input(), &mut y)?;
    }
    Ok(())
}

pub(super) fn backward(
    sizes: &Attention,
    mask: &Mask,
    [q, k, v, bias, log_sums, dy]: [Span; 6],
    [mut dq, dk, dv, mut d_bias]: [SpanMut; 4],
) -> Result {
    let (tiles, len) = tiles(sizes, mask);
    let (converted, scratch) =
        (|span| Scratch::converted(span, q.float), |float, len| Scratch::new(q.gpu, float, len));
    let (mut k_sums, mut v_sums) = (scratch(Float::F32, k.len)?, scratch(Float::F32, v.len)?);
    let (k, v, dy) = (converted(k)?, converted(v)?, converted(dy)?);
    let (mut scores, mut d_weights) = (scratch(Float::F32, len)?, scratch(Float::F32, len)?);
    let (mut weights, mut d_scores) = (scratch(q.float, len)?, scratch(q.float, len)?);
    pointwise::clear(k_sums.output(false))?;
    pointwise::clear(v_sums.output(false))?;
    pointwise::clear(d_bias.slice(0..d_bias.span.len))?;
    for tile in tiles {
        tile.score(sizes.scale, q, k.input(), &mut scores)?;
        tile.score(1., dy.input(), v.input(), &mut d_weights)?;
        let spans: [&dyn Argument; 6] = [
            &Scalars(tile.of_bias(bias)),
            &Scalars(SpanMut { span: tile.of_bias(d_bias.span), add: true }),
            &scores.input(),
            &d_weights.input(),
            &weights.output(false),
            &d_scores.output(false),
        ];
        // SAFETY: the last four have room for the largest tile, and this kernel only reads `log_sums`.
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
        let (tiles, len) = tiles(&sizes, &Mask::None);
        assert!(len <= 1 << 26);
        assert_eq!(
            tiles.iter().map(|tile| tile.key_heads.len() * tile.queries.len()).sum::<usize>(),
            12 * 32_760
        );
    }
}
