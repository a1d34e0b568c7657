//! The backward pass of bf16 attention. Its tiles of scores have a query in each row. That makes them right
//! operands for `dkᵀ` and `dvᵀ` and left ones for `dq`, with no transposing.

use bytemuck::Zeroable;

use super::tiles::{
    ByElement, ByToken, HeadSums, first_columns, load_row, scale_and_mask, store_pair,
};
use super::{Head, Inputs, Outputs, Segment};
use crate::cpu::bf16::pack::Operand;
use crate::cpu::bf16::tile::{MatrixUnit, Tile, Vectors};
use crate::cpu::bf16::{Job, LANES, SIDE, Step, Sums};
use crate::cpu::parallel::cut;

/// The strips of keys in a block. All that a block of keys and a block of queries need stays in the
/// second-level cache.
const KEY_BLOCK: usize = 8;
const QUERY_BLOCK: usize = 4;

pub(super) struct Backward<'a> {
    pub segment: &'a Segment<'a>,
    pub inputs: Inputs<'a>,
    pub head: Head,
    pub outputs: Outputs<'a>,
}

impl Job for Backward<'_> {
    type Output = [Vec<f32>; 4];

    #[inline(always)]
    fn run(self, v: impl Vectors, unit: &mut impl MatrixUnit) -> Self::Output {
        let Self { segment, inputs, head, outputs } = self;
        let (size, key_head) = (segment.of.head_size, segment.key_head(head));
        let softmax =
            Softmax { segment, log_sums: outputs.log_sums, means: &outputs.means(segment, head) };
        let (q, dy) = (head.matrix(inputs.q), head.matrix(outputs.dy));
        let q_t = ByElement::pack(v, Operand::Left, q, QUERY_BLOCK);
        let dy_t = ByElement::pack(v, Operand::Left, dy, QUERY_BLOCK);
        let (q, dy) = (ByToken::pack(v, Operand::Left, q), ByToken::pack(v, Operand::Left, dy));
        let k_t = ByToken::pack(v, Operand::Right, key_head.matrix(inputs.k));
        let v_t = ByToken::pack(v, Operand::Right, key_head.matrix(inputs.v));
        let k = ByElement::pack(v, Operand::Right, key_head.matrix(inputs.k), KEY_BLOCK);
        let [mut dq, mut dk_t, mut dv_t] = [segment.queries, segment.keys, segment.keys]
            .map(|tokens| HeadSums::zeros(tokens, size));
        let mut products = [Sums::zeroed(); 2];
        let [mut weights, mut d_scores] = [[Step::zeroed(); QUERY_BLOCK]; 2];
        let mut d_score_rows: Vec<[Step; KEY_BLOCK]> = bytemuck::zeroed_vec(QUERY_BLOCK);

        for key_block in cut(0..segment.keys.div_ceil(SIDE), KEY_BLOCK) {
            for query_block in cut(0..segment.queries.div_ceil(SIDE), QUERY_BLOCK) {
                for keys in key_block.clone() {
                    let Some(first) =
                        query_block.clone().find(|queries| keys < segment.strips_seen_by(*queries))
                    else {
                        break;
                    };
                    let seeing = first..query_block.end;
                    for (at, queries) in seeing.clone().enumerate() {
                        for (sums, (left, right)) in
                            products.iter_mut().zip([(&q, &k_t), (&dy, &v_t)])
                        {
                            unit.multiply(
                                Tile::whole(left.strip(queries), right.strip(keys), true),
                                sums,
                            );
                        }
                        let rows = &mut d_score_rows[queries % QUERY_BLOCK][keys % KEY_BLOCK];
                        let out = [&mut weights[at], &mut d_scores[at], rows];
                        softmax.differentiate(v, [queries * SIDE, keys * SIDE], &products, out);
                    }
                    for (left, right, sums) in
                        [(&dy_t, &weights, &mut dv_t), (&q_t, &d_scores, &mut dk_t)]
                    {
                        for (elements, sums) in sums.strip(keys).iter_mut().enumerate() {
                            let left = left.strip(elements, seeing.clone());
                            unit.multiply(Tile::whole(left, &right[..left.len()], false), sums);
                        }
                    }
                }
                for (queries, rows) in query_block.zip(&d_score_rows) {
                    let keys = key_block.start..key_block.end.min(segment.strips_seen_by(queries));
                    if keys.is_empty() {
                        continue;
                    }
                    for (elements, sums) in dq.strip(queries).iter_mut().enumerate() {
                        let right = k.strip(elements, keys.clone());
                        unit.multiply(Tile::whole(&rows[..right.len()], right, false), sums);
                    }
                }
            }
        }
        let scale = |_| segment.of.scale;
        [
            dq.into_rows(scale),
            dk_t.transposed(v).into_rows(scale),
            dv_t.transposed(v).into_rows(|_| 1.),
            Vec::new(),
        ]
    }
}

/// What is known of each query's softmax.
struct Softmax<'a> {
    segment: &'a Segment<'a>,
    log_sums: &'a [f32],
    means: &'a [f32],
}

impl Softmax<'_> {
    /// Computes a tile's softmax weights and the gradients of its scores. Both are stored as right
    /// operands, and the gradients as a left operand too.
    #[inline(always)]
    fn differentiate(
        &self,
        v: impl Vectors,
        [first_query, first_key]: [usize; 2],
        [scores, d_weights]: &[Sums; 2],
        [out_weights, out_d_scores, out_rows]: [&mut Step; 3],
    ) {
        let factor = self.segment.of.scale;
        for pair in 0..LANES {
            let [mut weights, mut d_scores] = [[v.splat(0); 2]; 2];
            for member in 0..2 {
                let (row, query) = (2 * pair + member, first_query + 2 * pair + member);
                if let Some(log_sum) = self.log_sums.get(query) {
                    let (shift, mean) = (v.float(*log_sum), v.float(self.means[query]));
                    let seen =
                        first_columns(self.segment.seen_by(query).end.saturating_sub(first_key));
                    let mut weight = scale_and_mask(v, load_row(v, scores, row), factor, seen);
                    let mut d_score = load_row(v, d_weights, row);
                    for half in 0..2 {
                        weight[half] = v.exp(v.subtract(weight[half], shift));
                        d_score[half] = v.multiply(weight[half], v.subtract(d_score[half], mean));
                    }
                    weights[member] = v.round(weight[0], weight[1]);
                    d_scores[member] = v.round(d_score[0], d_score[1]);
                }
                v.store(d_scores[member], &mut out_rows[row / LANES].0[row % LANES]);
            }
            store_pair(v, weights, out_weights, pair);
            store_pair(v, d_scores, out_d_scores, pair);
        }
    }
}
