//! What the CPU's and the GPU's attention share: its sizes, and which keys each query sees.

use std::ops::Range;

use crate::Dropout;
use crate::cpu::math::scrambled;

/// Attention on `[batch, tokens, heads, head size]`, as the projections leave it.
///
/// A score is `cap(scale · q · k) + bias`. The last query is aligned with the last key.
#[derive(Clone, Copy, Debug, Default)]
pub struct Attention {
    pub batch: usize,
    pub queries: usize,
    /// The number of keys: at least one, and at least `queries` if the attention is causal.
    pub keys: usize,
    pub heads: usize,
    /// The number of key heads, which must divide `heads`.
    pub key_heads: usize,
    pub head_size: usize,
    pub scale: f32,
    /// If set, no query sees a key after the one that it is aligned with.
    pub causal: bool,
    /// A query sees only keys that are fewer than this many tokens from it.
    pub window: Option<usize>,
    /// `c` in `cap(x) = c · tanh(x / c)`.
    pub cap: Option<f32>,
    /// If there is a bias, its strides between samples, between heads and between queries. A bias that gets a
    /// gradient is shared only between samples.
    pub bias: Option<[usize; 3]>,
    /// Drops weights after the softmax. The mask is a hash of the key's first bytes and of a weight's position,
    /// since a tile would use only a part of each block of a ChaCha stream. cuDNN draws its own from the key.
    pub dropout: Option<Dropout>,
    /// Whether the backward pass must repeat bit for bit, even if that is slower.
    pub deterministic: bool,
}

/// The keys that a batch hides from its queries.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Mask {
    #[default]
    None,
    /// For each sample, the keys that are not padding. None of the ranges is empty.
    Unpadded(Vec<Range<usize>>),
    /// The lengths of documents that fill the rows one after another, and see only themselves. None is empty
    /// or crosses the end of a row, and there are as many queries as keys.
    Documents(Vec<usize>),
}

/// A run of queries and a run of keys that are an attention of their own: a sample without its padded keys, or a
/// document. Its methods count queries and keys from its own first ones.
#[derive(Clone, Copy, Debug)]
pub struct Segment<'a> {
    pub of: &'a Attention,
    pub sample: usize,
    pub first_query: usize,
    pub queries: usize,
    pub first_key: usize,
    pub keys: usize,
}

impl Attention {
    /// The segments, in the order of their queries.
    pub fn segments<'a>(&'a self, mask: &Mask) -> Vec<Segment<'a>> {
        let sample = |sample, keys: Range<usize>| Segment {
            of: self,
            sample,
            first_query: 0,
            queries: self.queries,
            first_key: keys.start,
            keys: keys.len(),
        };
        match mask {
            _ if self.queries == 0 => Vec::new(),
            Mask::None => (0..self.batch).map(|at| sample(at, 0..self.keys)).collect(),
            Mask::Unpadded(keys) => {
                (0..self.batch).map(|at| sample(at, keys[at].clone())).collect()
            }
            Mask::Documents(lengths) => {
                let mut tokens = 0;
                let document = |&queries: &usize| {
                    let (row, first_query) = (tokens / self.queries, tokens % self.queries);
                    tokens += queries;
                    Segment {
                        first_query,
                        queries,
                        ..sample(row, first_query..first_query + queries)
                    }
                };
                lengths.iter().map(document).collect()
            }
        }
    }
}

impl Segment<'_> {
    /// The keys that a query would see if the segment had no ends. Both bounds rise by one with each query, or
    /// lie beyond every key.
    #[inline(always)]
    pub(crate) fn band_of(&self, query: usize) -> Range<i64> {
        let Attention { queries, keys, causal, window, .. } = *self.of;
        let aligned = (self.first_query + query + keys) as i64 - (queries + self.first_key) as i64;
        let reach = window.unwrap_or(usize::MAX).min(queries + keys) as i64;
        aligned + 1 - reach..aligned + if causal { 1 } else { reach }
    }

    /// The keys that a query sees. If there are none, its output is zeros.
    #[inline(always)]
    pub fn seen_by(&self, query: usize) -> Range<usize> {
        let (band, within) =
            (self.band_of(query), |key: i64| key.clamp(0, self.keys as i64) as usize);
        within(band.start)..within(band.end)
    }

    /// The keys that any of `queries` sees.
    #[inline(always)]
    pub(crate) fn seen_by_any(&self, queries: &Range<usize>) -> Range<usize> {
        self.seen_by(queries.start).start..self.seen_by(queries.end - 1).end
    }

    /// A number for each softmax of the batch: its place in the log sums, which are `[heads, queries]` for one
    /// segment after another.
    #[inline(always)]
    pub fn row_of(&self, head: usize, query: usize) -> usize {
        (self.sample * self.of.queries + self.first_query) * self.of.heads
            + head * self.queries
            + query
    }

    /// Where the bias of a query's first key is.
    #[inline(always)]
    pub(crate) fn bias_of(&self, head: usize, query: usize) -> usize {
        let [samples, heads, queries] = self.of.bias.unwrap_or_default();
        self.sample * samples + head * heads + (self.first_query + query) * queries + self.first_key
    }
}

impl Dropout {
    /// All that attention's mask takes from the key. Every byte of the key changes it.
    pub(crate) fn seed(&self) -> [u32; 2] {
        let words = self.key.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word));
        [1, 2].map(|start| {
            words.clone().fold(start, |hash, word| scrambled(hash ^ word).wrapping_add(start))
        })
    }

    /// What attention multiplies each weight of a [row](Segment::row_of) by, given its key. The GPU's kernel
    /// has the same hash.
    #[inline(always)]
    pub fn factors_of(&self, row: usize) -> impl Fn(usize) -> f32 + Copy + use<> {
        let Self { threshold, factor, .. } = *self;
        let [a, b] =
            self.seed().map(|seed| scrambled(scrambled(seed ^ row as u32) ^ (row >> 32) as u32));
        #[inline(always)]
        move |key| {
            let noise = scrambled(scrambled(key as u32 ^ a).wrapping_add(b));
            if noise >= threshold { factor } else { 0. }
        }
    }
}
