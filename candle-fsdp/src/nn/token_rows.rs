//! Trained rows in the place of a frozen table's. The table is never written or copied: an embedding picks from
//! both, and a head computes the trained rows' logits apart and puts them over the table's.

use std::collections::HashMap;

use candle_core::{D, Result, Tensor};
use candle_fsdp_kernels::{self as kernels, Input, Output, Product, Strided};

use crate::memory::{Buffer, Float, read};
use crate::shard::TokenRows;

impl TokenRows {
    /// For each of `ids`, the trained row that replaces it, if one does.
    pub(super) fn find(&self, ids: &[usize]) -> Vec<Option<usize>> {
        let rows: HashMap<_, _> = self.ids.iter().copied().zip(0..).collect();
        ids.iter().map(|id| rows.get(id).copied()).collect()
    }

    /// Each run of consecutive ids: its first trained row, its first id and its length.
    fn runs(&self) -> impl Iterator<Item = (usize, usize, usize)> {
        self.ids.chunk_by(|id, next| id + 1 == *next).scan(0, |row, run| {
            *row += run.len();
            Some((*row - run.len(), run[0], run.len()))
        })
    }

    /// `whole`, with `own` in the place of the ids along `dim`. It runs on candle's own ops.
    pub(super) fn spliced(&self, whole: &Tensor, own: &Tensor, dim: D) -> Result<Tensor> {
        let (mut runs, mut parts, mut end) = (Vec::from_iter(self.runs()), Vec::new(), 0);
        runs.sort_unstable_by_key(|(_, id, _)| *id);
        for (row, id, len) in runs {
            parts.extend([whole.narrow(dim, end, id - end)?, own.narrow(dim, row, len)?]);
            end = id + len;
        }
        parts.push(whole.narrow(dim, end, whole.dim(dim)? - end)?);
        // candle's CUDA kernels fail on an empty tensor.
        parts.retain(|part| part.elem_count() > 0);
        if parts.is_empty() { Ok(whole.clone()) } else { Tensor::cat(&parts, dim)?.contiguous() }
    }

    /// Overwrites the ids' columns of the `logits` of `x`, which has `count` rows.
    pub(super) fn write_logits(&self, x: Input, count: usize, logits: &mut Buffer) -> Result<()> {
        let (ids, width) = self.rows.dims2()?;
        let own = Buffer::filled(logits.place(), Float::F32, count * ids, |own| {
            let product = Product::forward(count, width, ids);
            kernels::matmul(product, x, read(&self.rows)?.input(), x.none_like(), own)
        })?;
        self.write_columns(&own, count, logits)
    }

    /// Moves the ids' columns out of the gradient of `count` rows of logits. It leaves zeros there, so that
    /// nothing flows back through the rows of the table that were replaced.
    pub(super) fn take_columns(&self, count: usize, d_logits: &mut Buffer) -> Result<Buffer> {
        let (ids, len) = (self.ids.len(), d_logits.len());
        let mut own = Buffer::unfilled(d_logits.place(), d_logits.float(), count * ids)?;
        for (row, id, width) in self.runs().filter(|_| count > 0) {
            let (runs, from) = (Strided { count, width, strides: [len / count, ids] }, id..len);
            let to = own.output(false).narrow(row..count * ids);
            kernels::copy_strided(runs, d_logits.input().slice(from), to)?;
        }
        let zeros = Buffer::filled(own.place(), own.float(), own.len(), kernels::clear)?;
        self.write_columns(&zeros, count, d_logits).map(|()| own)
    }

    fn write_columns(&self, own: &Buffer, count: usize, logits: &mut Buffer) -> Result<()> {
        let len = logits.len();
        for (row, id, width) in self.runs().filter(|_| count > 0) {
            let runs = Strided { count, width, strides: [self.ids.len(), len / count] };
            let from = own.input().slice(row..own.len());
            kernels::copy_strided(runs, from, logits.output(false).narrow(id..len))?;
        }
        Ok(())
    }

    /// Writes the gradient of the rows, from the columns that [`Self::take_columns`] gave.
    pub(super) fn gradient(&self, count: usize, d_own: Input, x: Input, out: Output) -> Result<()> {
        let (ids, width) = self.rows.dims2()?;
        kernels::matmul(Product::weight_gradient(count, width, ids), d_own, x, x.none_like(), out)
    }

    /// Writes the share of the input's gradient that passes through the rows.
    pub(super) fn input_gradient(&self, count: usize, d_own: Input, out: Output) -> Result<()> {
        let ((ids, width), rows) = (self.rows.dims2()?, read(&self.rows)?);
        let product = Product::input_gradient(count, width, ids);
        kernels::matmul(product, d_own, rows.input(), d_own.none_like(), out)
    }
}
