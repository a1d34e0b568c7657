use super::super::head::within;
use super::super::scores::Row;
use super::{Head, Inputs, Outputs, Segment};
use crate::cpu::isa::vectorized;
use crate::cpu::matmul::Matrix;
use crate::cpu::matmul::pack::Panels;
use crate::cpu::matmul::tile::{Base, Block, Left, multiply};
use crate::cpu::parallel::cut;
use crate::cpu::{Isa, Values, math};

const QUERY_TILE: usize = 96;
const KEY_TILE: usize = 192;
/// Scores are also read by columns; an odd number of cache lines a row spreads those over all sets.
const STRIDE: usize = KEY_TILE + 16;

pub(super) fn differentiate(
    isa: Isa,
    segment: &Segment,
    inputs: Inputs,
    head: Head,
    outputs: Outputs,
) -> [Vec<f32>; 4] {
    let (size, key_head) = (segment.of.head_size, segment.key_head(head));
    let (q, dy) = (head.gather(inputs.q, segment.of.scale), head.gather(outputs.dy, 1.));
    let (log_sums, means) = (outputs.log_sums, outputs.means(segment, head));

    let [mut dq, mut dk, mut dv] =
        [segment.queries, segment.keys, segment.keys].map(|tokens| vec![0.; tokens * size]);
    let mut d_bias =
        vec![0.; if outputs.wants_d_bias { segment.queries * segment.keys } else { 0 }];
    let mut scratch = [[0.; KEY_TILE]; 2];
    let [mut weights, mut d_scores] = [(); 2].map(|()| vec![0.; QUERY_TILE * STRIDE]);
    let [mut k, mut k_t, mut v_t, mut packed] = [(); 4].map(|()| Panels::new(isa));
    for keys in cut(0..segment.keys, KEY_TILE) {
        let key_tile = key_head.matrix(inputs.k).part(keys.clone(), 0..size);
        k.pack(key_tile);
        k_t.pack(key_tile.t());
        v_t.pack(key_head.matrix(inputs.v).part(keys.clone(), 0..size).t());
        for queries in cut(0..segment.queries, QUERY_TILE) {
            let seen = within(&keys, segment.seen_by_any(&queries));
            if seen.is_empty() {
                continue;
            }
            let (height, width) = (queries.len(), seen.end);
            let (query_start, key_start) = (queries.start * size, keys.start * size);
            for (rows, keys, scores) in [(&q, &k_t, &mut weights), (&dy, &v_t, &mut d_scores)] {
                let rows = Left::by_rows(&rows[query_start..], size, size);
                multiply(
                    rows,
                    keys,
                    Base::Zero,
                    Block::new(scores, height, keys.whole(width), STRIDE),
                );
            }
            vectorized(
                #[inline(always)]
                || {
                    let rows =
                        weights.chunks_exact_mut(STRIDE).zip(d_scores.chunks_exact_mut(STRIDE));
                    for (query, (weights, d_scores)) in queries.zip(rows) {
                        let seen = within(&keys, segment.seen_by(query));
                        for masked in [0..seen.start, seen.end..width] {
                            weights[masked.clone()].fill(0.);
                            d_scores[masked].fill(0.);
                        }
                        let keys = keys.start + seen.start..keys.start + seen.end;
                        let d_bias = d_bias.get_mut(query * segment.keys + keys.start..);
                        through_softmax(
                            &Row { segment, head, query, keys },
                            (inputs.bias, d_bias.unwrap_or_default()),
                            [log_sums[query], means[query]],
                            [&mut weights[seen.clone()], &mut d_scores[seen]],
                            &mut scratch,
                        );
                    }
                },
            );
            for (scores, rows, sums) in [(&weights, &dy, &mut dv), (&d_scores, &q, &mut dk)] {
                // These rows are still in the cache, so packing them again costs less than fetching a packed copy.
                packed.pack(Matrix::new(
                    Values::F32(&rows[query_start..][..height * size]),
                    height,
                    size,
                ));
                let sums = Block::new(&mut sums[key_start..], width, size, size);
                multiply(Left::by_columns(scores, height, STRIDE), &packed, Base::Output, sums);
            }
            let dq = Block::new(&mut dq[query_start..], height, size, size);
            multiply(Left::by_rows(&d_scores, width, STRIDE), &k, Base::Output, dq);
        }
    }
    math::scale(&mut dq, segment.of.scale);
    [dq, dk, dv, d_bias]
}

/// Turns a row's scaled products into its weights, and the gradients of the weights into those of the products.
/// `d_bias` is empty if it is not wanted.
#[inline(always)]
fn through_softmax(
    row: &Row,
    (bias, d_bias): (Values, &mut [f32]),
    [log_sum, mean]: [f32; 2],
    [weights, d_scores]: [&mut [f32]; 2],
    [capped, scratch]: &mut [[f32; KEY_TILE]; 2],
) {
    let cap = row.segment.of.cap;
    row.cap(weights);
    if cap.is_some() {
        capped[..weights.len()].copy_from_slice(weights);
    }
    row.add_bias(bias, weights, scratch);
    row.drop(d_scores);
    for (weight, d_score) in weights.iter_mut().zip(d_scores.iter_mut()) {
        *weight = math::exp(*weight - log_sum);
        *d_score = *weight * (*d_score - mean);
    }
    row.drop(weights);
    math::add_to(d_bias, d_scores);
    if let Some(cap) = cap {
        for (d_score, capped) in d_scores.iter_mut().zip(capped) {
            *d_score *= 1. - (*capped / cap).powi(2);
        }
    }
}
