//! Attention in cache-sized tiles: no more than one tile of scores exists at a time.

mod backward;
mod forward;

use std::ops::Range;

pub use backward::attention_backward;
pub use forward::attention;

use super::matmul::Matrix;
use super::{Isa, Target, Values};
use crate::Attention;

#[derive(Clone, Copy)]
struct Inputs<'a> {
    isa: Isa,
    q: Values<'a>,
    k: Values<'a>,
    v: Values<'a>,
}

/// One head of one sample.
#[derive(Clone, Copy)]
struct Head {
    sample: usize,
    index: usize,
    tokens: usize,
    of: usize,
    size: usize,
}

impl Attention {
    fn query_head(&self, flat: usize) -> Head {
        let (sample, index) = (flat / self.heads, flat % self.heads);
        Head { sample, index, tokens: self.queries, of: self.heads, size: self.head_size }
    }

    fn key_head(&self, query: Head) -> Head {
        let index = query.index / (self.heads / self.key_heads);
        Head { index, tokens: self.keys, of: self.key_heads, ..query }
    }

    /// How many of `keys` the query sees.
    #[inline(always)]
    fn visible(&self, query: usize, keys: &Range<usize>) -> usize {
        self.seen_by(query).clamp(keys.start, keys.end) - keys.start
    }

    /// Heads in groups of one a thread, so that only that many have working memory at a time.
    fn waves(&self) -> impl Iterator<Item = Range<usize>> {
        let heads = if self.queries == 0 { 0 } else { self.batch * self.heads };
        crate::cpu::parallel::cut(0..heads, crate::cpu::parallel::threads())
    }
}

impl Head {
    fn matrix(self, tensor: Values) -> Matrix {
        let width = self.of * self.size;
        Matrix::new(tensor, tensor.len() / width, width).part(
            self.sample * self.tokens..(self.sample + 1) * self.tokens,
            self.index * self.size..(self.index + 1) * self.size,
        )
    }

    /// This head of `tensor` times `factor`, as contiguous rows.
    fn gather(self, tensor: Values, factor: f32) -> Vec<f32> {
        let (matrix, mut rows) =
            (self.matrix(tensor), crate::memory::unfilled(self.tokens * self.size));
        crate::cpu::isa::vectorized(
            #[inline(always)]
            || {
                for (token, row) in rows.chunks_exact_mut(self.size).enumerate() {
                    matrix.widen_row(token, row);
                    crate::cpu::math::scale(row, factor);
                }
            },
        );
        rows
    }

    fn scatter(self, rows: &[f32], tensor: &mut Target) {
        crate::cpu::isa::vectorized(
            #[inline(always)]
            || {
                for (token, row) in rows.chunks_exact(self.size).enumerate() {
                    let head = (self.sample * self.tokens + token) * self.of + self.index;
                    tensor.write(head * self.size, row);
                }
            },
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{assert_close, noise};

    /// Output and gradients of one head, straight from the definition.
    fn naive(a: &Attention, [q, k, v, dy]: [&[f32]; 4]) -> [Vec<f64>; 4] {
        let size = a.head_size;
        let row = |values: &[f32], i: usize| -> Vec<f64> {
            values[i * size..][..size].iter().map(|x| f64::from(*x)).collect()
        };
        let dot = |x: Vec<f64>, y: Vec<f64>| x.iter().zip(y).map(|(x, y)| x * y).sum::<f64>();
        let [mut y, mut dq, mut dk, mut dv] = [q, q, k, v].map(|values| vec![0.; values.len()]);
        for i in 0..a.queries {
            let seen = if a.causal { i + 1 + a.keys - a.queries } else { a.keys };
            let e: Vec<f64> =
                (0..seen).map(|j| (dot(row(q, i), row(k, j)) * f64::from(a.scale)).exp()).collect();
            let total: f64 = e.iter().sum();
            let dp: Vec<f64> = (0..seen).map(|j| dot(row(dy, i), row(v, j))).collect();
            let mean = dot(e.clone(), dp.clone()) / total;
            for j in 0..seen {
                let p = e[j] / total;
                let ds = p * (dp[j] - mean) * f64::from(a.scale);
                for d in 0..size {
                    y[i * size + d] += p * f64::from(v[j * size + d]);
                    dv[j * size + d] += p * f64::from(dy[i * size + d]);
                    dq[i * size + d] += ds * f64::from(k[j * size + d]);
                    dk[j * size + d] += ds * f64::from(q[i * size + d]);
                }
            }
        }
        [y, dq, dk, dv]
    }

    #[test]
    fn every_instruction_set_agrees_with_the_definition_across_tiles() {
        for (queries, keys, head_size, causal) in
            [(1, 1, 1, true), (101, 300, 10, false), (200, 290, 17, true)]
        {
            for isa in Isa::supported() {
                let a = Attention {
                    batch: 1,
                    queries,
                    keys,
                    heads: 1,
                    key_heads: 1,
                    head_size,
                    scale: 1.5,
                    causal,
                };
                let [q, k, v, dy] = [(queries, 1), (keys, 2), (keys, 3), (queries, 4)]
                    .map(|(tokens, seed)| noise(tokens * head_size, seed));
                let inputs =
                    Inputs { isa, q: Values::F32(&q), k: Values::F32(&k), v: Values::F32(&v) };
                let [mut y, mut dq, mut dk, mut dv] =
                    [&q, &q, &k, &v].map(|like| vec![f32::NAN; like.len()]);
                let mut log_sums = vec![f32::NAN; queries];
                forward::run(&a, inputs, Target::set(&mut y), Target::set(&mut log_sums));
                let out = [&mut dq, &mut dk, &mut dv].map(|out| Target::set(out));
                backward::run(&a, inputs, Values::F32(&y), &log_sums, Values::F32(&dy), out);
                for (got, want) in [y, dq, dk, dv].iter().zip(naive(&a, [&q, &k, &v, &dy])) {
                    assert_close(got, &want, 2e-5, &format!("{a:?}"));
                }
            }
        }
    }
}
