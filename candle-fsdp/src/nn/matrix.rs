//! The weight of a linear layer, as the products read it.

use candle_core::{Result, Tensor};
use candle_fsdp_kernels::{self as kernels, Input, Output, Product};

/// A weight `[..., outputs, inputs]`, which may be a view. No copy of it is kept, since that would outlive
/// the resharding of the weight itself.
pub(super) struct Matrix {
    /// The weight, or its transpose if that is how it lies in memory. The gradient has this tensor's shape.
    pub stored: Tensor,
    is_transposed: bool,
    inputs: usize,
    outputs: usize,
}

impl Matrix {
    pub fn of(weight: &Tensor) -> Result<Self> {
        let (transposed, rank) = (weight.t()?, weight.rank());
        let is_transposed = !weight.is_contiguous() && transposed.is_contiguous();
        let (outputs, inputs) = (weight.dim(rank - 2)?, weight.dim(rank - 1)?);
        Ok(Self {
            stored: if is_transposed { transposed } else { weight.clone() },
            is_transposed,
            inputs,
            outputs,
        })
    }

    /// The same weight without its graph, for a backward pass to keep.
    pub fn detach(&self) -> Self {
        Self { stored: self.stored.detach(), ..*self }
    }

    /// The values that the products take. They are copied only if the weight is a view other than a transpose.
    pub fn values(&self) -> Result<Tensor> {
        self.stored.detach().contiguous()
    }

    /// `y = x · weightᵀ`.
    pub fn forward(&self, rows: usize) -> Product {
        self.oriented(Product::forward(rows, self.inputs, self.outputs))
    }

    /// `dx = dy · weight`.
    pub fn input_gradient(&self, rows: usize) -> Product {
        self.oriented(Product::input_gradient(rows, self.inputs, self.outputs))
    }

    /// Writes the gradient of [`Self::stored`].
    pub fn gradient(&self, rows: usize, dy: Input, x: Input, out: Output) -> Result<()> {
        let (product, a, b) = match self.is_transposed {
            false => (Product::weight_gradient(rows, self.inputs, self.outputs), dy, x),
            true => (Product::weight_gradient(rows, self.outputs, self.inputs), x, dy),
        };
        kernels::matmul(product, a, b, a.none_like(), out)
    }

    fn oriented(&self, mut product: Product) -> Product {
        product.transposed[1] ^= self.is_transposed;
        product
    }
}
