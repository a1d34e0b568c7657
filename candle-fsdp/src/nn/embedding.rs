//! Embedding tables.

use candle_core::{D, Module, Result, Tensor};
use candle_fsdp_kernels::{self as kernels};
use candle_nn::VarBuilder;

use super::operand::{for_kernel, integers};
use crate::autograd::record;
use crate::error::refuse;
use crate::memory::{Buffer, read};
use crate::shard::Layer;

/// Looks up rows of a table: integer ids `[...]` give `[..., hidden size]`.
///
/// The ids are checked on the host, so they are best left on the CPU even if the table is on a GPU.
/// Backward adds to only the looked-up rows of the table's gradient.
#[derive(Clone, Debug)]
pub struct Embedding {
    table: Tensor,
    hidden_size: usize,
    padding: Option<usize>,
    layer: Layer,
}

impl Embedding {
    /// `embeddings` is `[ids, hidden_size]`.
    pub fn new(embeddings: Tensor, hidden_size: usize) -> Self {
        Self { layer: Layer::embedding(&embeddings), table: embeddings, hidden_size, padding: None }
    }

    /// Looking up this id gives its row no gradient, as with PyTorch's `padding_idx`.
    pub fn with_padding_id(self, id: Option<usize>) -> Self {
        Self { padding: id, ..self }
    }

    /// The table.
    pub fn embeddings(&self) -> &Tensor {
        &self.table
    }

    /// The length of a row.
    pub fn hidden_size(&self) -> usize {
        self.hidden_size
    }

    fn plain(&self, ids: &Tensor) -> Result<Tensor> {
        let ids = ids.to_device(self.table.device())?.flatten_all()?;
        let spliced =
            self.layer.token_rows().map(|own| own.spliced(&self.table, &own.rows, D::Minus2));
        let rows = spliced.unwrap_or(Ok(self.table.clone()))?.index_select(&ids, 0)?;
        match self.padding {
            Some(id) => ids
                .eq(id as f64)?
                .unsqueeze(1)?
                .broadcast_as(rows.shape())?
                .where_cond(&rows.detach(), &rows),
            None => Ok(rows),
        }
    }

    fn look_up(&self, ids: &Tensor) -> Result<Tensor> {
        let ((count, width), padding) = (self.table.dims2()?, self.padding);
        let shape = [ids.dims(), &[width]].concat();
        let Some([table]) = for_kernel([&self.table])? else {
            return self.plain(ids)?.reshape(shape);
        };
        let row_of = |id: i64| match usize::try_from(id) {
            Ok(row) if row < count => Ok(row),
            _ => refuse!("id {id} is outside an embedding of {count} rows"),
        };
        let rows = integers("the ids of an embedding", ids)?
            .into_iter()
            .map(row_of)
            .collect::<Result<Vec<_>>>()?;
        let mut y = Buffer::like(&table, rows.len() * width, |y| {
            kernels::take_rows(&rows, width, read(&table)?.input(), y)
        })?;
        // For each id, the row of `source` that gets its gradient.
        let (mut source, mut targets) = (&table, Vec::from_iter(rows.iter().copied().map(Some)));
        if let Some(own) = self.layer.token_rows() {
            (source, targets) = (&own.rows, own.find(&rows));
            y = with_trained_rows(&y, &own.rows, &targets)?;
        }
        let is_padding = |(_, row): &(_, usize)| Some(*row) == padding;
        targets.iter_mut().zip(rows).filter(is_padding).for_each(|(target, _)| *target = None);
        record([source], y, shape, move |dy, input_grads| {
            kernels::spread_rows(&targets, width, dy.input(), input_grads.term(0)?.output())
        })
    }
}

/// The rows that were `looked_up` in the table, with a `trained` row wherever `found` names one.
fn with_trained_rows(
    looked_up: &Buffer,
    trained: &Tensor,
    found: &[Option<usize>],
) -> Result<Buffer> {
    let (place, float, len) = (looked_up.place(), looked_up.float(), looked_up.len());
    let (width, end) = (trained.dim(1)?, len + trained.elem_count());
    let both = Buffer::filled(place, float, end, |mut both| {
        kernels::copy(looked_up.input(), both.slice(0..len))?;
        kernels::copy(read(trained)?.input(), both.slice(len..end))
    })?;
    let picks = found.iter().enumerate().map(|(at, row)| row.map_or(at, |row| found.len() + row));
    Buffer::filled(place, float, len, |y| {
        kernels::take_rows(&Vec::from_iter(picks), width, both.input(), y)
    })
}

impl Module for Embedding {
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        self.layer.call(ids, |ids| self.look_up(ids))
    }
}

/// An embedding with the table `weight`, which is initialised as in `candle_nn`.
pub fn embedding(in_size: usize, out_size: usize, vb: VarBuilder) -> Result<Embedding> {
    Ok(Embedding::new(candle_nn::embedding(in_size, out_size, vb)?.embeddings().clone(), out_size))
}
