//! A linear layer's low-rank update. It is added straight into the layer's output, and its input gradient
//! into the layer's input gradient, so nothing of the output's size is made twice.
//!
//! Adapters and their gradients are f32. A GPU multiplies in the dtype of the layer's input, since only
//! 16-bit products run on its tensor cores; a CPU widens as it packs, so there f32 costs nothing more.

use std::sync::Arc;

use candle_core::{DType, Result, Tensor};
use candle_fsdp_kernels::{self as kernels, Input, Output, Product};

use super::dropout::{Dropout, dropout};
use crate::autograd::{InputGrads, Saved};
use crate::memory::{Buffer, Float, Place, float_of, read};
use crate::random::ForwardState;
use crate::shard::Adapter;

/// What the backward pass of an update needs.
pub(super) struct Update {
    adapter: Adapter,
    products: Products,
    x: Saved,
    is_dropped: bool,
    /// `scale · x · downᵀ`, in f32.
    low_rank: Buffer,
    rows: usize,
}

/// Where an update's products run, and the dtype of their operands.
struct Products {
    place: Place,
    float: Float,
}

impl Products {
    fn of(x: &Tensor) -> Result<Self> {
        let place = Place::of(x.device())?;
        let float = if place.gpu().is_some() { float_of(x.dtype())? } else { Float::F32 };
        Ok(Self { place, float })
    }

    /// `b` is f32. The kernel converts `a` to whichever dtype `b` then has.
    fn multiply(&self, product: Product, a: Input, b: Input, out: Output) -> Result<()> {
        let cast =
            || Buffer::filled(&self.place, self.float, b.count(), |out| kernels::copy(b, out));
        let cast = (self.float != Float::F32).then(cast).transpose()?;
        kernels::matmul(product, a, cast.as_ref().map_or(b, Buffer::input), a.none_like(), out)
    }

    /// `scale` times the product of `wide` and `matrix`, which is `[rows, rank]`.
    fn scaled(
        &self,
        product: Product,
        wide: Input,
        matrix: &Tensor,
        scale: &Tensor,
    ) -> Result<Buffer> {
        let [rows, _, rank] = product.sizes;
        let mut low_rank = Buffer::filled(&self.place, Float::F32, rows * rank, |low_rank| {
            self.multiply(product, wide, read(matrix)?.input(), low_rank)
        })?;
        kernels::scale_in_place(read(scale)?.input(), low_rank.output(false))?;
        Ok(low_rank)
    }
}

impl Adapter {
    /// The update of `x`, `[rows, inputs]`, on candle's own ops.
    pub(super) fn plain(&self, x: &Tensor) -> Result<Tensor> {
        let dropped = Dropout::new(self.dropout).forward(&x.to_dtype(DType::F32)?, true)?;
        let low_rank = dropped.matmul(&self.down.t()?)?.broadcast_mul(&self.scale)?;
        low_rank.matmul(&self.up.t()?)?.to_dtype(x.dtype())
    }

    /// `x` after the adapter's dropout, and what backward keeps of that. It draws the mask again, so
    /// dropout keeps nothing more in memory.
    fn input(&self, x: &Tensor) -> Result<(Tensor, Saved)> {
        let (random, saved, drop_p) = (ForwardState::current(), Saved::of(x), self.dropout);
        let dropped = Dropout::new(drop_p).forward(x, true)?;
        if dropped.id() == x.id() {
            return Ok((dropped, saved));
        }
        let again = move || random.during(|| dropout(&saved.clone().get()?, drop_p));
        Ok((dropped, Saved::RecomputeFn(Arc::new(again))))
    }

    /// Adds the update of `x` to `y`. It also returns the inputs that it adds to the layer's node: `down`,
    /// `up` and, if dropout changed `x`, the result of that.
    pub(super) fn add_to(
        &self,
        x: &Tensor,
        rows: usize,
        y: Output,
    ) -> Result<(Update, Vec<Tensor>)> {
        let (own, (x, saved)) = (x.id(), self.input(x)?);
        let is_dropped = x.id() != own;
        let ((rank, inputs), outputs) = (self.down.dims2()?, self.up.dim(0)?);
        let (products, down) = (Products::of(&x)?, Product::forward(rows, inputs, rank));
        let low_rank = products.scaled(down, read(&x)?.input(), &self.down, &self.scale)?;
        let up = Product::forward(rows, rank, outputs);
        products.multiply(up, low_rank.input(), read(&self.up)?.input(), y)?;
        let adapter = Self { down: self.down.detach(), up: self.up.detach(), ..self.clone() };
        let update = Update { adapter, products, x: saved, is_dropped, low_rank, rows };
        let inputs =
            [self.down.clone(), self.up.clone()].into_iter().chain(is_dropped.then_some(x));
        Ok((update, inputs.collect()))
    }
}

impl Update {
    /// `first` is where the tensors that [`Adapter::add_to`] returned start among the node's inputs. The layer's
    /// own input is the node's first.
    pub fn backward(self, dy: Input, input_grads: &InputGrads, first: usize) -> Result<()> {
        let Self {
            adapter: Adapter { down, up, scale, .. },
            products,
            x,
            is_dropped,
            low_rank,
            rows,
        } = self;
        let [down_input, up_input, x_input] =
            [first, first + 1, if is_dropped { first + 2 } else { 0 }];
        let ((rank, inputs), outputs) = (down.dims2()?, up.dim(0)?);
        if input_grads.wants(up_input) {
            let product = Product::weight_gradient(rows, rank, outputs);
            products.multiply(
                product,
                dy,
                low_rank.input(),
                input_grads.term(up_input)?.output(),
            )?;
        }
        let d_low_rank =
            products.scaled(Product::input_gradient(rows, rank, outputs), dy, &up, &scale)?;
        let d_low_rank = d_low_rank.input();
        if input_grads.wants(down_input) {
            let (product, x) = (Product::weight_gradient(rows, inputs, rank), x.get()?);
            let (x, none) = (read(&x)?, dy.none_like());
            kernels::matmul(
                product,
                d_low_rank,
                x.input(),
                none,
                input_grads.term(down_input)?.output(),
            )?;
        }
        if input_grads.wants(x_input) {
            let product = Product::input_gradient(rows, inputs, rank);
            products.multiply(
                product,
                d_low_rank,
                read(&down)?.input(),
                input_grads.term(x_input)?.output(),
            )?;
        }
        Ok(())
    }
}
