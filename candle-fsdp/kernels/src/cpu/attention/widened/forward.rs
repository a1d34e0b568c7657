use super::super::head::within;
use super::super::scores::Row;
use super::{Head, Inputs, Segment};
use crate::cpu::isa::vectorized;
use crate::cpu::matmul::pack::{Aligned, Panels};
use crate::cpu::matmul::tile::{Base, Block, Left, multiply};
use crate::cpu::parallel::cut;
use crate::cpu::{Isa, math};

const QUERY_TILE: usize = 48;
const KEY_TILE: usize = 256;
/// Scores are read by rows; the padding keeps six of them from sharing cache sets.
const STRIDE: usize = KEY_TILE + 16;

/// A softmax in progress: the largest score so far, and the sum of exponentials relative to it.
#[derive(Clone, Copy)]
struct Running {
    max: f32,
    sum: f32,
}

pub(super) fn attend(isa: Isa, segment: &Segment, inputs: Inputs, head: Head) -> [Vec<f32>; 2] {
    let (size, key_head) = (segment.of.head_size, segment.key_head(head));
    let q = head.gather(inputs.q, segment.of.scale);
    let mut out = vec![0.; q.len()];
    let mut running = vec![Running { max: f32::MIN, sum: 0. }; segment.queries];
    let mut scores = Aligned::default();
    let scores = scores.resized(QUERY_TILE * STRIDE);
    let mut scratch = [0.; KEY_TILE];
    let (mut k_t, mut v) = (Panels::new(isa), Panels::new(isa));
    for keys in cut(0..segment.keys, KEY_TILE) {
        k_t.pack(key_head.matrix(inputs.k).part(keys.clone(), 0..size).t());
        v.pack(key_head.matrix(inputs.v).part(keys.clone(), 0..size));
        for queries in cut(0..segment.queries, QUERY_TILE) {
            let seen = within(&keys, segment.seen_by_any(&queries));
            if seen.is_empty() {
                continue;
            }
            let (height, width) = (queries.len(), seen.end);
            let out = &mut out[queries.start * size..queries.end * size];
            let q = Left::by_rows(&q[queries.start * size..], size, size);
            multiply(q, &k_t, Base::Zero, Block::new(scores, height, k_t.whole(width), STRIDE));
            vectorized(
                #[inline(always)]
                || {
                    let rows = scores.chunks_exact_mut(STRIDE).zip(out.chunks_exact_mut(size));
                    for (query, (scores, out)) in queries.zip(rows) {
                        let seen = within(&keys, segment.seen_by(query));
                        scores[..seen.start].fill(0.);
                        scores[seen.end..width].fill(0.);
                        let keys = keys.start + seen.start..keys.start + seen.end;
                        let (row, scores) = (Row { segment, head, query, keys }, &mut scores[seen]);
                        row.cap(scores);
                        row.add_bias(inputs.bias, scores, &mut scratch);
                        running[query].extend(scores, out);
                        row.drop(scores);
                    }
                },
            );
            let weights = Left::by_rows(scores, width, STRIDE);
            multiply(weights, &v, Base::Output, Block::new(out, height, size, size));
        }
    }
    for (row, running) in out.chunks_exact_mut(size).zip(&mut running) {
        // A query that sees nothing gets weights of zero, in the backward pass too.
        if running.sum == 0. {
            *running = Running { max: 0., sum: 1. };
        }
        math::scale(row, 1. / running.sum);
    }
    [out, running.iter().map(|running| running.max + running.sum.ln()).collect()]
}

impl Running {
    /// Turns `scores` into weights, and rescales the output so far to match them.
    #[inline(always)]
    fn extend(&mut self, scores: &mut [f32], out: &mut [f32]) {
        let max = math::max(scores);
        if max > self.max {
            let shrink = math::exp(self.max - max);
            math::scale(out, shrink);
            *self = Self { max, sum: self.sum * shrink };
        }
        self.sum += math::exponentiate(scores, self.max);
    }
}
