//! Attention through cuDNN. Tensors go to it as they are, unless they need padding, another dtype or an
//! aligned address.

use std::ops::Range;

use super::{AttentionGraph, Pass, Role};
use crate::gpu::launch::{Argument, Grid, VECTOR, launch};
use crate::gpu::{Gpu, Result, Scratch, Span, SpanMut};
use crate::{Attention, Float, Mask, Segment};

/// A pass that cuDNN has a plan for, over the whole batch or over one document.
pub(super) struct Fused<'a> {
    gpu: &'a dyn Gpu,
    sizes: Attention,
    /// The place of the first query among all those of the batch. A document's keys start there too.
    first_token: usize,
    key_lengths: Vec<usize>,
    graph: AttentionGraph,
    workspace: usize,
}

/// A call's part of a tensor, as `rows` of `width` elements from `start`, and the form in which cuDNN has it.
#[derive(Clone, Copy)]
struct Layout {
    start: usize,
    rows: usize,
    width: usize,
    padded_width: usize,
    float: Float,
}

impl<'a> Fused<'a> {
    /// Plans the pass, as one call or as one for each document. The error is the reason to refuse it.
    pub fn plan(
        pass: Pass,
        sizes: &Attention,
        mask: &Mask,
        q: Span<'a>,
    ) -> std::result::Result<Vec<Self>, String> {
        let call = |sizes: Attention, first_token, key_lengths: Vec<usize>| {
            let graph_of =
                |pass| AttentionGraph::new(pass, q.float, &sizes, !key_lengths.is_empty());
            // cuDNN's dropout masks are not those of the tiles, so it takes both passes or neither.
            if sizes.dropout.is_some() {
                q.gpu.plan_attention(&graph_of(Pass::Forward))?;
                q.gpu.plan_attention(&graph_of(Pass::backward_of(&sizes)))?;
            }
            let graph = graph_of(pass);
            let workspace = q.gpu.plan_attention(&graph)?;
            Ok(Self { gpu: q.gpu, sizes, first_token, key_lengths, graph, workspace })
        };
        let document = |Segment { sample, first_query, queries, keys, .. }| {
            // With a length it is padded to one of a few sizes. Causal attention always is.
            let lengths = if sizes.causal { Vec::new() } else { vec![keys] };
            let first_token = sample * sizes.queries + first_query;
            call(Attention { batch: 1, queries, keys, ..*sizes }, first_token, lengths)
        };
        match mask {
            // A bias may hide every key of a query, and its gradient takes cuDNN memory for every score.
            _ if sizes.bias.is_some() => Err("it has a bias".into()),
            Mask::None => Ok(vec![call(*sizes, 0, Vec::new())?]),
            Mask::Documents(_) => sizes.segments(mask).into_iter().map(document).collect(),
            // Either may leave a query with no key, and cuDNN does not promise it zeros.
            Mask::Unpadded(keys)
                if sizes.window.is_some() || keys.iter().any(|keys| keys.start > 0) =>
            {
                Err("its keys are padded at the start, or beside a window".into())
            }
            Mask::Unpadded(keys) => {
                Ok(vec![call(*sizes, 0, keys.iter().map(Range::len).collect())?])
            }
        }
    }

    pub fn forward(&self, [q, k, v]: [Span; 3], y: &mut SpanMut, log_sums: &mut SpanMut) -> Result {
        let [of_queries, of_keys, of_stats] = self.layouts();
        let (y, log_sums) = (y.slice(of_queries.range()), log_sums.slice(of_stats.range()));
        let (q, k, v) = (of_queries.read(q)?, of_keys.read(k)?, of_keys.read(v)?);
        let (o, stats) = (of_queries.room_for(&y, false)?, of_stats.room_for(&log_sums, false)?);
        let tensors =
            [(Role::Q, &q), (Role::K, &k), (Role::V, &v), (Role::O, &o), (Role::Stats, &stats)];
        self.run(&tensors.map(|(role, tensor)| (role, tensor.input().address)), 0)?;
        of_queries.deliver(o.input(), None, y)?;
        of_stats.deliver(stats.input(), None, log_sums)
    }

    pub fn backward(
        &self,
        [q, k, v, y, log_sums, dy]: [Span; 6],
        [dq, dk, dv]: &mut [SpanMut; 3],
    ) -> Result {
        let ([of_queries, of_keys, of_stats], graph) = (self.layouts(), &self.graph);
        let (dq, dk, dv) =
            (dq.slice(of_queries.range()), dk.slice(of_keys.range()), dv.slice(of_keys.range()));
        let (q, k, v) = (of_queries.read(q)?, of_keys.read(k)?, of_keys.read(v)?);
        let (o, d_o, stats) = (of_queries.read(y)?, of_queries.read(dy)?, of_stats.read(log_sums)?);
        // cuDNN leaves the gradients of padded keys unwritten, and they must be zeros.
        let has_lengths = !self.key_lengths.is_empty();
        let d_q = of_queries.room_for(&dq, false)?;
        let (d_k, d_v) = (of_keys.room_for(&dk, has_lengths)?, of_keys.room_for(&dv, has_lengths)?);
        let rows = graph.batch * graph.heads * graph.queries;
        let sums = if graph.pass == Pass::Backward { rows * graph.head_size } else { 0 };
        let (delta, sums) =
            (Scratch::new(self.gpu, Float::F32, rows)?, Scratch::new(self.gpu, Float::F32, sums)?);

        for call in 0..self.sizes.batch / graph.batch * graph.head_splits {
            let (sample, split) = (call / graph.head_splits, call % graph.head_splits);
            let start = |tensor: &Scratch, layout: Layout, heads: usize| {
                let offset = sample * layout.padded_width + split * heads * graph.head_size;
                tensor.input().address + (offset * graph.float.size()) as u64
            };
            let own_stats =
                Layout { start: call * rows, rows: 1, width: rows, padded_width: rows, ..of_stats }
                    .read(stats.input())?;
            let mut tensors = vec![
                (Role::Stats, own_stats.input().address),
                (Role::Delta, delta.input().address),
            ];
            tensors.extend(
                (graph.pass == Pass::Backward).then(|| (Role::GradQSum, sums.input().address)),
            );
            tensors.extend(
                [(Role::Q, &q), (Role::O, &o), (Role::GradO, &d_o), (Role::GradQ, &d_q)]
                    .map(|(role, tensor)| (role, start(tensor, of_queries, graph.heads))),
            );
            tensors.extend(
                [(Role::K, &k), (Role::V, &v), (Role::GradK, &d_k), (Role::GradV, &d_v)]
                    .map(|(role, tensor)| (role, start(tensor, of_keys, graph.key_heads))),
            );
            self.run(&tensors, sample)?;
        }

        let lengths = has_lengths.then(|| self.upload(self.key_lengths.iter().copied()));
        let (lengths, token) = (lengths.transpose()?, self.sizes.key_heads * graph.head_size);
        let lengths = lengths.as_ref().map(|lengths| (lengths.input(), token));
        of_queries.deliver(d_q.input(), None, dq)?;
        of_keys.deliver(d_k.input(), lengths, dk)?;
        of_keys.deliver(d_v.input(), lengths, dv)
    }

    /// The layouts of the queries, of the keys and of the log sums.
    fn layouts(&self) -> [Layout; 3] {
        let (&Attention { batch, queries, keys, heads, key_heads, head_size, .. }, graph) =
            (&self.sizes, &self.graph);
        [
            (batch, heads * head_size, queries, graph.queries, graph.float),
            (batch, key_heads * head_size, keys, graph.keys, graph.float),
            (batch * heads, 1, queries, graph.queries, Float::F32),
        ]
        .map(|(rows, token, tokens, padded, float)| Layout {
            start: self.first_token * token * rows / batch,
            rows,
            width: tokens * token,
            padded_width: padded * token,
            float,
        })
    }

    fn upload(&self, lengths: impl Iterator<Item = usize>) -> Result<Scratch<'a>> {
        Scratch::of_indices(self.gpu, &Vec::from_iter(lengths.map(|len| len as i32)))
    }

    /// `tensors` start at `first_sample`.
    fn run(&self, tensors: &[(Role, u64)], first_sample: usize) -> Result {
        let (mut tensors, mut uploaded) = (tensors.to_vec(), Vec::new());
        if self.graph.padded {
            let samples = first_sample..first_sample + self.graph.batch;
            let keys = |sample| *self.key_lengths.get(sample).unwrap_or(&self.sizes.keys);
            uploaded.push((
                Role::QueryLengths,
                self.upload(samples.clone().map(|_| self.sizes.queries))?,
            ));
            uploaded.push((Role::KeyLengths, self.upload(samples.map(keys))?));
        }
        if let Some(dropout) = self.sizes.dropout {
            // Each document gets a seed of its own.
            let seed = bytemuck::cast::<_, u64>(dropout.seed()) ^ self.first_token as u64;
            uploaded.push((Role::Seed, Scratch::of_indices(self.gpu, &[seed])?));
            uploaded.push((Role::Offset, Scratch::of_indices(self.gpu, &[0u64])?));
        }
        tensors.extend(uploaded.iter().map(|(role, tensor)| (*role, tensor.input().address)));
        let (workspace, _owner) = self.gpu.allocate(self.workspace)?;
        // SAFETY: `Layout` has checked or made each tensor for the graph's sizes, and all are borrowed or
        // freed in this stream's order.
        unsafe { self.gpu.run_attention(&self.graph, self.sizes.scale, &tensors, workspace) }
    }
}

impl Layout {
    fn range(self) -> Range<usize> {
        self.start..self.start + self.rows * self.width
    }

    fn suits(self, span: Span) -> bool {
        assert_eq!(span.len, self.rows * self.width);
        self.width == self.padded_width
            && span.float == self.float
            && span.address.is_multiple_of(VECTOR as u64)
    }

    /// An input for cuDNN: this part of `tensor` itself, or a copy that is padded with zeros.
    fn read(self, tensor: Span) -> Result<Scratch> {
        let values = tensor.slice(self.range());
        if self.suits(values) {
            return Ok(Scratch::borrowed(values));
        }
        let mut copy = Scratch::new(values.gpu, self.float, self.rows * self.padded_width)?;
        self.resize(values, None, copy.output(false))?;
        Ok(copy)
    }

    /// Where cuDNN is to write an output: in place, or in scratch memory from which it must be copied.
    fn room_for<'a>(self, out: &SpanMut<'a>, needs_copy: bool) -> Result<Scratch<'a>> {
        if self.suits(out.span) && !out.add && !needs_copy {
            return Ok(Scratch::borrowed(out.span));
        }
        Scratch::new(out.span.gpu, self.float, self.rows * self.padded_width)
    }

    fn deliver(self, written: Span, lengths: Option<(Span, usize)>, out: SpanMut) -> Result {
        if written.address == out.span.address {
            Ok(())
        } else {
            self.resize(written, lengths, out)
        }
    }

    /// Copies `x` to `y`, padding or cutting each row. `lengths` has how many tokens of each row to read,
    /// and how many elements a token has.
    fn resize(self, x: Span, lengths: Option<(Span, usize)>, y: SpanMut) -> Result {
        let (from, to) = (x.len / self.rows, y.span.len / self.rows);
        let (lengths, token) = lengths.map_or((0, 0), |(lengths, token)| (lengths.address, token));
        let arguments: [&dyn Argument; _] = [&from, &to, &token, &lengths, &x, &y];
        // SAFETY: both spans have `rows` rows, as the lengths do, none of which is more than a row's tokens.
        unsafe {
            launch(x.gpu, "resize_rows", Grid::Elements(y.span.len), &[from, to, token], &arguments)
        }
    }
}
