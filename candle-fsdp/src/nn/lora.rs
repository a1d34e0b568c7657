//! A linear layer's low-rank update. It is added straight into the layer's output, and its input gradient
//! into the layer's, so nothing of the output's size is made twice.

use candle_core::{DType, Result, Tensor};
use candle_fsdp_kernels::{self as kernels, Input, Output, Product};

use crate::autograd::{Saved, Sinks};
use crate::memory::{Buffer, Float, Place, read};
use crate::shard::Adapter;

/// What the backward pass of an update needs.
pub(super) struct Update {
    adapter: Adapter,
    x: Saved,
    /// `scale · x · downᵀ`, in f32.
    narrow: Buffer,
    rows: usize,
}

impl Adapter {
    /// The update of `x`, `[rows, inputs]`, on candle's own ops.
    pub(super) fn plain(&self, x: &Tensor) -> Result<Tensor> {
        let narrow = x.to_dtype(DType::F32)?.matmul(&self.down.t()?)?.broadcast_mul(&self.scale)?;
        narrow.matmul(&self.up.t()?)?.to_dtype(x.dtype())
    }

    /// Adds the update of `x` to `y`.
    pub(super) fn add_to(&self, x: &Tensor, rows: usize, y: Output) -> Result<Update> {
        let ((rank, inputs), outputs) = (self.down.dims2()?, self.up.dim(0)?);
        let narrow =
            self.scaled(Product::forward(rows, inputs, rank), read(x)?.input(), &self.down, rows)?;
        let none = narrow.input().none_like();
        kernels::matmul(
            Product::forward(rows, rank, outputs),
            narrow.input(),
            read(&self.up)?.input(),
            none,
            y,
        )?;
        let adapter =
            Self { down: self.down.detach(), up: self.up.detach(), scale: self.scale.clone() };
        Ok(Update { adapter, x: Saved::of(x), narrow, rows })
    }

    /// `scale` times a product of `[rows, rank]`.
    fn scaled(
        &self,
        product: Product,
        wide: Input,
        matrix: &Tensor,
        rows: usize,
    ) -> Result<Buffer> {
        let (place, len) = (Place::of(matrix.device())?, rows * self.down.dim(0)?);
        let mut narrow = Buffer::filled(&place, Float::F32, len, |narrow| {
            kernels::matmul(product, wide, read(matrix)?.input(), wide.none_like(), narrow)
        })?;
        kernels::scale_in_place(read(&self.scale)?.input(), narrow.output(false))?;
        Ok(narrow)
    }
}

impl Update {
    /// The sinks are those of the layer's input, and of `down` and `up`.
    pub fn backward(
        self,
        dy: Input,
        sinks: &Sinks,
        [of_x, of_down, of_up]: [usize; 3],
    ) -> Result<()> {
        let Self { adapter, x, narrow, rows } = self;
        let ((rank, inputs), outputs, none) =
            (adapter.down.dims2()?, adapter.up.dim(0)?, dy.none_like());
        if sinks.wants(of_up) {
            kernels::matmul(
                Product::weight_gradient(rows, rank, outputs),
                dy,
                narrow.input(),
                none,
                sinks.term(of_up)?.output(),
            )?;
        }
        let d_narrow =
            adapter.scaled(Product::input_gradient(rows, rank, outputs), dy, &adapter.up, rows)?;
        if sinks.wants(of_down) {
            kernels::matmul(
                Product::weight_gradient(rows, inputs, rank),
                d_narrow.input(),
                read(&x.get()?)?.input(),
                none,
                sinks.term(of_down)?.output(),
            )?;
        }
        if sinks.wants(of_x) {
            kernels::matmul(
                Product::input_gradient(rows, inputs, rank),
                d_narrow.input(),
                read(&adapter.down)?.input(),
                none,
                sinks.term(of_x)?.output(),
            )?;
        }
        Ok(())
    }
}
