//! The forward pass of bf16 attention. Every tile is transposed, with a query in each column, so that a
//! softmax stays within its lane.

use super::tiles::{
    ByElement, ByToken, HeadSums, first_columns, load_row, scale_and_mask, store_pair, store_row,
};
use super::{Head, Inputs, Segment};
use crate::cpu::bf16::pack::Operand;
use crate::cpu::bf16::tile::{MatrixUnit, Tile, Vectors};
use crate::cpu::bf16::{Job, LANES, Line, SIDE, Step, Sums};
use crate::cpu::parallel::cut;

/// The strips of keys in a block. A block stays in the second-level cache while the queries pass.
const KEY_BLOCK: usize = 8;

pub(super) struct Forward<'a> {
    pub segment: &'a Segment<'a>,
    pub inputs: Inputs<'a>,
    pub head: Head,
}

impl Job for Forward<'_> {
    type Output = [Vec<f32>; 2];

    #[inline(always)]
    fn run(self, v: impl Vectors, unit: &mut impl MatrixUnit) -> Self::Output {
        let Self { segment, inputs, head } = self;
        let key_head = segment.key_head(head);
        let q = ByToken::pack(v, Operand::Right, head.matrix(inputs.q));
        let k = ByToken::pack(v, Operand::Left, key_head.matrix(inputs.k));
        let values = ByElement::pack(v, Operand::Left, key_head.matrix(inputs.v), KEY_BLOCK);
        let mut out = HeadSums::zeros(segment.queries, segment.of.head_size);
        let mut running = vec![Running::START; segment.queries.div_ceil(SIDE)];
        let (mut scores, mut weights) =
            (bytemuck::zeroed_vec(KEY_BLOCK), bytemuck::zeroed_vec(KEY_BLOCK));

        for block in cut(0..segment.keys.div_ceil(SIDE), KEY_BLOCK) {
            for (strip, running) in running.iter_mut().enumerate() {
                let keys = block.start..block.end.min(segment.strips_seen_by(strip));
                if keys.is_empty() {
                    continue;
                }
                let (scores, weights) = (&mut scores[..keys.len()], &mut weights[..keys.len()]);
                for (keys, scores) in keys.clone().zip(scores.iter_mut()) {
                    unit.multiply(Tile::whole(k.strip(keys), q.strip(strip), true), scores);
                }
                let max = finish_scores(v, segment, [keys.start * SIDE, strip * SIDE], scores);
                running.raise(v, max, out.strip(strip));
                running.extend(v, scores, weights);
                for (elements, out) in out.strip(strip).iter_mut().enumerate() {
                    unit.multiply(
                        Tile::whole(values.strip(elements, keys.clone()), weights, false),
                        out,
                    );
                }
            }
        }
        let of = |query: usize| running[query / SIDE].of(query % SIDE);
        let log_sums = (0..segment.queries).map(of).map(|(max, sum)| max + sum.ln());
        [out.transposed(v).into_rows(|query| 1. / of(query).1), log_sums.collect()]
    }
}

/// Scales and masks the scores, and returns each query's largest.
#[inline(always)]
fn finish_scores<V: Vectors>(
    v: V,
    segment: &Segment,
    [mut key, first_query]: [usize; 2],
    scores: &mut [Sums],
) -> [V::Register; 2] {
    let (factor, seen_by_first) = (segment.of.scale, segment.seen_by(first_query).end);
    let mut max = [v.float(f32::MIN); 2];
    for tile in scores {
        for row in 0..SIDE {
            // Only a causal mask hides a key that exists, and then from the first queries.
            let blind =
                if key < segment.keys { (key + 1).saturating_sub(seen_by_first) } else { SIDE };
            let scaled = scale_and_mask(v, load_row(v, tile, row), factor, !first_columns(blind));
            max = [v.max(scaled[0], max[0]), v.max(scaled[1], max[1])];
            store_row(v, scaled, tile, row);
            key += 1;
        }
    }
    max
}

/// The softmaxes of a strip of queries: the largest score so far, and the sum of weights relative to it.
#[derive(Clone, Copy)]
struct Running {
    max: [Line; 2],
    sum: [Line; 2],
}

impl Running {
    const START: Self = Self { max: [[f32::MIN.to_bits(); LANES]; 2], sum: [[0; LANES]; 2] };

    fn of(&self, query: usize) -> (f32, f32) {
        (
            f32::from_bits(self.max.as_flattened()[query]),
            f32::from_bits(self.sum.as_flattened()[query]),
        )
    }

    /// Rescales the sums and the output so far to a larger score.
    #[inline(always)]
    fn raise<V: Vectors>(&mut self, v: V, max: [V::Register; 2], out: &mut [Sums]) {
        for (half, max) in max.into_iter().enumerate() {
            let before = v.load(&self.max[half]);
            let max = v.max(max, before);
            let shrink = v.exp(v.subtract(before, max));
            v.store(max, &mut self.max[half]);
            v.store(v.multiply(v.load(&self.sum[half]), shrink), &mut self.sum[half]);
            for squares in out.as_flattened_mut() {
                for line in &mut squares[half].0 {
                    v.store(v.multiply(v.load(line), shrink), line);
                }
            }
        }
    }

    /// Turns `scores` into `weights`, and adds those to the sums.
    #[inline(always)]
    fn extend<V: Vectors>(&mut self, v: V, scores: &[Sums], weights: &mut [Step]) {
        let max = [v.load(&self.max[0]), v.load(&self.max[1])];
        let mut sum = [v.load(&self.sum[0]), v.load(&self.sum[1])];
        for (scores, weights) in scores.iter().zip(weights) {
            for pair in 0..LANES {
                let mut rounded = [v.splat(0); 2];
                for (row, rounded) in (2 * pair..).zip(&mut rounded) {
                    let mut row = load_row(v, scores, row);
                    for half in 0..2 {
                        row[half] = v.exp(v.subtract(row[half], max[half]));
                        sum[half] = v.add(sum[half], row[half]);
                    }
                    *rounded = v.round(row[0], row[1]);
                }
                store_pair(v, rounded, weights, pair);
            }
        }
        v.store(sum[0], &mut self.sum[0]);
        v.store(sum[1], &mut self.sum[1]);
    }
}
