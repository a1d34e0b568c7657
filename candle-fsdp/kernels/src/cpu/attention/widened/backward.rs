use super::{Attention, Head, Inputs, Outputs};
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
    attention: &Attention,
    inputs: Inputs,
    head: Head,
    outputs: Outputs,
) -> [Vec<f32>; 3] {
    let (size, key_head) = (attention.head_size, attention.key_head(head));
    let (q, dy) = (head.gather(inputs.q, attention.scale), head.gather(outputs.dy, 1.));
    let (log_sums, means) = (outputs.log_sums, outputs.means(attention, head));
    let packed_tiles = |rows: &[f32]| -> Vec<Panels> {
        let pack =
            |tile: &[f32]| Panels::of(isa, Matrix::new(Values::F32(tile), tile.len() / size, size));
        rows.chunks(QUERY_TILE * size).map(pack).collect()
    };
    let (q_tiles, dy_tiles) = (packed_tiles(&q), packed_tiles(&dy));

    let [mut dq, mut dk, mut dv] =
        [attention.queries, attention.keys, attention.keys].map(|tokens| vec![0.; tokens * size]);
    let [mut weights, mut d_scores] = [(); 2].map(|()| vec![0.; QUERY_TILE * STRIDE]);
    let [mut k, mut k_t, mut v_t] = [(); 3].map(|()| Panels::new(isa));
    for keys in cut(0..attention.keys, KEY_TILE) {
        let key_tile = key_head.matrix(inputs.k).part(keys.clone(), 0..size);
        k.pack(key_tile);
        k_t.pack(key_tile.t());
        v_t.pack(key_head.matrix(inputs.v).part(keys.clone(), 0..size).t());
        for (tile, queries) in cut(0..attention.queries, QUERY_TILE).enumerate() {
            let (height, width) = (queries.len(), attention.visible(queries.end - 1, &keys));
            if width == 0 {
                continue;
            }
            let (query_start, key_start) = (queries.start * size, keys.start * size);
            for (rows, keys, scores) in [(&q, &k_t, &mut weights), (&dy, &v_t, &mut d_scores)] {
                let rows = Left::by_rows(&rows[query_start..], size, size);
                multiply(rows, keys, Base::Zero, Block::new(scores, height, width, STRIDE));
            }
            vectorized(
                #[inline(always)]
                || {
                    let rows =
                        weights.chunks_exact_mut(STRIDE).zip(d_scores.chunks_exact_mut(STRIDE));
                    for (query, (weights, d_scores)) in queries.zip(rows) {
                        let (log_sum, mean) = (log_sums[query], means[query]);
                        weights[attention.visible(query, &keys)..width].fill(f32::NEG_INFINITY);
                        for (weight, d_score) in weights[..width].iter_mut().zip(d_scores) {
                            *weight = math::exp(*weight - log_sum);
                            *d_score = *weight * (*d_score - mean);
                        }
                    }
                },
            );
            for (scores, rows, sums) in
                [(&weights, &dy_tiles[tile], &mut dv), (&d_scores, &q_tiles[tile], &mut dk)]
            {
                let sums = Block::new(&mut sums[key_start..], width, size, size);
                multiply(Left::by_columns(scores, height, STRIDE), rows, Base::Output, sums);
            }
            let dq = Block::new(&mut dq[query_start..], height, size, size);
            multiply(Left::by_rows(&d_scores, width, STRIDE), &k, Base::Output, dq);
        }
    }
    math::scale(&mut dq, attention.scale);
    [dq, dk, dv]
}
