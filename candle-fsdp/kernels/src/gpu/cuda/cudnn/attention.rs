//! Attention as cuDNN's operations. Its tensors are `[batch, heads, rows, columns]`.
//!
//! cuDNN finds its fused kernels by matching patterns. So no operation may be left out or simplified, and
//! operands must stay in their order.

use super::backend::Result;
use super::graph::DataType::{Boolean, Float, Int32, Int64};
use super::graph::Pointwise::*;
use super::graph::{DataType, Dims, Graph, Home, Reduction, Tensor, packed, swapped};
use crate::gpu::{AttentionGraph, Pass, Role};

/// The ids of the scalars, which follow those of the roles.
#[derive(Clone, Copy)]
enum Scalar {
    Scale = 50,
    /// The share of the weights that dropout keeps, and its inverse.
    KeptShare,
    DropoutFactor,
    Cap,
    MinusInfinity,
    Queries,
    Keys,
    Window,
}

/// The id and the bits of each scalar that a graph has.
pub(super) fn scalars(sizes: &AttentionGraph, scale: f32) -> Vec<(i64, u32)> {
    let is_shifted = sizes.causal && sizes.queries != sizes.keys;
    let all = [
        (Scalar::Scale, scale.to_bits(), true),
        (Scalar::KeptShare, (sizes.kept_share() as f32).to_bits(), sizes.pass != Pass::Forward),
        (
            Scalar::DropoutFactor,
            (sizes.kept_share().recip() as f32).to_bits(),
            sizes.dropout.is_some(),
        ),
        (Scalar::Cap, sizes.cap.unwrap_or(0), sizes.cap.is_some()),
        (Scalar::MinusInfinity, f32::NEG_INFINITY.to_bits(), sizes.causal || sizes.padded),
        (Scalar::Queries, sizes.queries as u32, is_shifted),
        (Scalar::Keys, sizes.keys as u32, is_shifted),
        (Scalar::Window, (sizes.window.unwrap_or(0) as f32).to_bits(), sizes.window.is_some()),
    ];
    all.into_iter()
        .filter(|(.., is_used)| *is_used)
        .map(|(id, bits, _)| (id as i64, bits))
        .collect()
}

pub(super) fn build(sizes: &AttentionGraph) -> Result<Graph> {
    let mut graph = Graph::default();
    let mut lengths = |role: Role| {
        let dims = [sizes.batch, 1, 1, 1];
        sizes.padded.then(|| graph.packed(Home::Device(role as i64), Int32, dims)).transpose()
    };
    let (query_lengths, key_lengths) = (lengths(Role::QueryLengths)?, lengths(Role::KeyLengths)?);
    let mut scalar = |id: Scalar| graph.packed(Home::ByValue(id as i64), Float, [1; 4]);
    let (scale, minus_infinity) = (scalar(Scalar::Scale)?, scalar(Scalar::MinusInfinity)?);
    let cap = sizes.cap.map(|_| scalar(Scalar::Cap)).transpose()?;
    let half = if sizes.float == crate::Float::F16 { DataType::Half } else { DataType::Bfloat16 };
    let mut builder =
        Builder { graph, sizes, half, query_lengths, key_lengths, scale, minus_infinity, cap };
    if sizes.pass == Pass::Forward { builder.forward() } else { builder.backward() }?;
    Ok(builder.graph)
}

struct Builder<'a> {
    graph: Graph,
    sizes: &'a AttentionGraph,
    /// The dtype of the queries, keys and values.
    half: DataType,
    query_lengths: Option<Tensor>,
    key_lengths: Option<Tensor>,
    scale: Tensor,
    minus_infinity: Tensor,
    cap: Option<Tensor>,
}

impl Builder<'_> {
    fn forward(&mut self) -> Result {
        let (q, k_t, v) =
            (self.by_query(Role::Q)?, self.transposed(Role::K)?, self.by_key(Role::V)?);
        let (scores, _) = self.scores(q, k_t)?;
        let scores = self.mask(scores)?;

        let largest = self.reduce_rows(Reduction::Max, scores)?;
        let shifted = self.graph.map(Sub, Float, &[scores, largest])?;
        let exponentials = self.graph.map(Exp, Float, &[shifted])?;
        let sums = self.reduce_rows(Reduction::Add, exponentials)?;
        let (logs, stats) = (self.graph.map(Log, Float, &[sums])?, self.by_row(Role::Stats)?);
        self.graph.pointwise((Add, None), Float, &[largest, logs], stats)?;
        let weights = self.graph.packed(Home::Virtual, self.half, scores.dims)?;
        if self.sizes.dropout.is_some() {
            let all = self.graph.map(Div, Float, &[exponentials, sums])?;
            let [mask, factor] = self.dropout()?;
            let kept = self.graph.map(Mul, Float, &[all, mask])?;
            self.graph.pointwise((Mul, None), Float, &[kept, factor], weights)?;
        } else {
            self.graph.pointwise((Div, None), Float, &[exponentials, sums], weights)?;
        }

        let o = self.by_query(Role::O)?;
        self.graph.matmul([weights, v], [self.query_lengths, None, self.key_lengths], o).map(drop)
    }

    fn backward(&mut self) -> Result {
        let (q, o, d_o) =
            (self.by_query(Role::Q)?, self.by_query(Role::O)?, self.by_query(Role::GradO)?);
        let (k_t, v_t) = (self.transposed(Role::K)?, self.transposed(Role::V)?);
        let dropout = self.sizes.dropout.map(|_| self.dropout()).transpose()?;
        let [mask, factor] = [0, 1].map(|at| dropout.map(|both| both[at]));
        let products = self.graph.map(Mul, Float, &[d_o, o])?;
        let (dots, delta) =
            (self.reduce_rows(Reduction::Add, products)?, self.by_row(Role::Delta)?);
        let share = self.graph.packed(Home::ByValue(Scalar::KeptShare as i64), Float, [1; 4])?;
        self.graph.pointwise((Mul, None), Float, &[dots, share], delta)?;

        let ((scores, tanh), stats) = (self.scores(q, k_t)?, self.by_row(Role::Stats)?);
        // To cuDNN a cap is a score modifier, which must hold the masks too, ahead of the subtraction.
        let shifted = if self.cap.is_some() {
            let masked = self.mask(scores)?;
            self.graph.map(Sub, Float, &[masked, stats])?
        } else {
            let shifted = self.graph.map(Sub, Float, &[scores, stats])?;
            self.mask(shifted)?
        };
        let weights = self.graph.map(Exp, Float, &[shifted])?;
        let kept = self.multiply(weights, mask)?;
        let kept = self.multiply(kept, factor)?;
        self.sum_over_queries(kept, d_o, Role::GradV)?;

        let d_kept = self.query_by_key(d_o, v_t)?;
        let d_weights = self.multiply(d_kept, mask)?;
        let centred = self.graph.map(Sub, Float, &[d_weights, delta])?;
        let d_capped = self.graph.map(Mul, Float, &[centred, weights])?;
        let mut d_scaled = self.multiply(d_capped, factor)?;
        if let Some(tanh) = tanh {
            // The cap's slope is 1 − tanh².
            let once = self.graph.map(Mul, Float, &[d_scaled, tanh])?;
            let twice = self.graph.map(Mul, Float, &[once, tanh])?;
            d_scaled = self.graph.map(Sub, Float, &[d_scaled, twice])?;
        }
        let d_scores = self.graph.map(Mul, Float, &[d_scaled, self.scale])?;
        self.sum_over_queries(d_scores, q, Role::GradK)?;

        let k = self.graph.transpose(k_t, Float, swapped(self.key_layout().1))?;
        let (d_q, lengths) =
            (self.by_query(Role::GradQ)?, [self.query_lengths, None, self.key_lengths]);
        // A product straight into the gradient is how cuDNN is asked for its deterministic kernel.
        if self.sizes.pass == Pass::DeterministicBackward {
            return self.graph.matmul([d_scores, k], lengths, d_q).map(drop);
        }
        let sum = self.graph.packed(Home::Device(Role::GradQSum as i64), Float, d_q.dims)?;
        self.graph.matmul([d_scores, k], lengths, sum)?;
        self.graph.pointwise((Identity, None), Float, &[sum], d_q).map(drop)
    }

    /// The scores, scaled and capped. With a cap, also its tanh.
    fn scores(&mut self, q: Tensor, k_t: Tensor) -> Result<(Tensor, Option<Tensor>)> {
        let products = self.query_by_key(q, k_t)?;
        let scaled = self.graph.map(Mul, Float, &[products, self.scale])?;
        let Some(cap) = self.cap else { return Ok((scaled, None)) };
        let input = self.graph.map(Div, Float, &[scaled, cap])?;
        let tanh = self.graph.map(Tanh, Float, &[input])?;
        let capped = self.graph.map(Mul, Float, &[tanh, cap])?;
        Ok((capped, Some(tanh)))
    }

    /// Dropout's mask, and the factor on the weights that it keeps.
    fn dropout(&mut self) -> Result<[Tensor; 2]> {
        let &AttentionGraph { batch, heads, queries, keys, .. } = self.sizes;
        let [seed, offset] = [Role::Seed, Role::Offset]
            .map(|role| self.graph.packed(Home::Device(role as i64), Int64, [1; 4]));
        let dims = [batch, heads, queries, keys];
        Ok([
            self.graph.bernoulli(self.sizes.kept_share(), [seed?, offset?], dims)?,
            self.graph.packed(Home::ByValue(Scalar::DropoutFactor as i64), Float, [1; 4])?,
        ])
    }

    fn multiply(&mut self, x: Tensor, by: Option<Tensor>) -> Result<Tensor> {
        by.map_or(Ok(x), |by| self.graph.map(Mul, Float, &[x, by]))
    }

    fn mask(&mut self, scores: Tensor) -> Result<Tensor> {
        self.mask_padding(scores).and_then(|scores| self.mask_causally(scores))
    }

    fn mask_padding(&mut self, scores: Tensor) -> Result<Tensor> {
        let Some((queries, keys)) = self.query_lengths.zip(self.key_lengths) else {
            return Ok(scores);
        };
        let (row, column) = (self.graph.indices(scores, 2)?, self.graph.indices(scores, 3)?);
        let is_query = self.graph.map(CmpLt, Boolean, &[row, queries])?;
        let is_key = self.graph.map(CmpLt, Boolean, &[column, keys])?;
        let is_seen = self.graph.map(LogicalAnd, Boolean, &[is_query, is_key])?;
        self.graph.map(BinarySelect, Float, &[scores, self.minus_infinity, is_seen])
    }

    fn mask_causally(&mut self, scores: Tensor) -> Result<Tensor> {
        if !self.sizes.causal {
            return Ok(scores);
        }
        let mut row = self.graph.indices(scores, 2)?;
        // The last query is aligned with the last key.
        if self.sizes.queries != self.sizes.keys {
            for (mode, id) in [(Add, Scalar::Keys), (Sub, Scalar::Queries)] {
                let count = self.graph.packed(Home::ByValue(id as i64), Int32, [1; 4])?;
                row = self.graph.map(mode, Int32, &[row, count])?;
            }
        }
        let column = self.graph.indices(scores, 3)?;
        let is_seen = self.graph.map(CmpGe, Boolean, &[row, column])?;
        let scores =
            self.graph.map(BinarySelect, Float, &[scores, self.minus_infinity, is_seen])?;
        if self.sizes.window.is_none() {
            return Ok(scores);
        }
        let (row, column) = (self.graph.indices(scores, 2)?, self.graph.indices(scores, 3)?);
        let window = self.graph.packed(Home::ByValue(Scalar::Window as i64), Float, [1; 4])?;
        let reach = self.graph.map(Add, Int32, &[column, window])?;
        let is_seen = self.graph.map(CmpGt, Boolean, &[reach, row])?;
        self.graph.map(BinarySelect, Float, &[scores, self.minus_infinity, is_seen])
    }

    /// A product with a row for each query and a column for each key.
    fn query_by_key(&mut self, rows: Tensor, columns: Tensor) -> Result<Tensor> {
        let &AttentionGraph { batch, heads, queries, keys, .. } = self.sizes;
        let out = self.graph.packed(Home::Virtual, Float, [batch, heads, queries, keys])?;
        self.graph.matmul([rows, columns], [self.query_lengths, self.key_lengths, None], out)
    }

    /// `scoresᵀ · rows`, summed over the query heads of each key head.
    fn sum_over_queries(&mut self, scores: Tensor, rows: Tensor, role: Role) -> Result {
        let &AttentionGraph { batch, heads, key_heads, keys, head_size, .. } = self.sizes;
        let transposed = self.graph.transpose(scores, self.half, packed(scores.dims))?;
        let (out, lengths) = (self.by_key(role)?, [self.key_lengths, None, self.query_lengths]);
        if heads == key_heads {
            return self.graph.matmul([transposed, rows], lengths, out).map(drop);
        }
        let ungrouped =
            self.graph.packed(Home::Virtual, self.half, [batch, heads, keys, head_size])?;
        self.graph.matmul([transposed, rows], lengths, ungrouped)?;
        self.graph.reduce(Reduction::Add, ungrouped, out).map(drop)
    }

    fn reduce_rows(&mut self, mode: Reduction, x: Tensor) -> Result<Tensor> {
        let [batch, heads, rows, _] = x.dims;
        let out = self.graph.packed(Home::Virtual, Float, [batch, heads, rows, 1])?;
        self.graph.reduce(mode, x, out)
    }

    /// One f32 for each query of each head.
    fn by_row(&mut self, role: Role) -> Result<Tensor> {
        let &AttentionGraph { batch, heads, queries, .. } = self.sizes;
        self.graph.packed(Home::Device(role as i64), Float, [batch, heads, queries, 1])
    }

    fn by_query(&mut self, role: Role) -> Result<Tensor> {
        let (dims, strides) = self.layout(self.sizes.heads, self.sizes.queries);
        self.graph.tensor(Home::Device(role as i64), self.half, dims, strides)
    }

    fn by_key(&mut self, role: Role) -> Result<Tensor> {
        let (dims, strides) = self.key_layout();
        self.graph.tensor(Home::Device(role as i64), self.half, dims, strides)
    }

    /// The keys or the values, with a column for each token.
    fn transposed(&mut self, role: Role) -> Result<Tensor> {
        let (dims, strides) = self.key_layout();
        self.graph.tensor(Home::Device(role as i64), self.half, swapped(dims), swapped(strides))
    }

    fn key_layout(&self) -> (Dims, Dims) {
        self.layout(self.sizes.key_heads, self.sizes.keys)
    }

    /// The dimensions and strides of what is `[batch, tokens, heads, head size]` in memory.
    fn layout(&self, heads: usize, tokens: usize) -> (Dims, Dims) {
        let &AttentionGraph { batch, head_size, head_splits, .. } = self.sizes;
        let token = head_splits * heads * head_size;
        ([batch, heads, tokens, head_size], [tokens * token, head_size, token, 1])
    }
}
