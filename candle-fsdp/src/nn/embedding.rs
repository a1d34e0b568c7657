//! Embedding tables.

use candle_core::{Module, Result, Tensor};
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
        let rows = self.table.index_select(&ids, 0)?;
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
        let y = Buffer::like(&table, rows.len() * width, |y| {
            kernels::take_rows(&rows, width, read(&table)?.input(), y)
        })?;
        record([&table], y, shape, move |dy, input_grads| {
            let rows: Vec<_> =
                rows.into_iter().map(|row| Some(row).filter(|row| Some(*row) != padding)).collect();
            kernels::spread_rows(&rows, width, dy.input(), input_grads.term(0)?.output())
        })
    }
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
