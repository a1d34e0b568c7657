//! A linear layer's low-rank update. It is added straight into the layer's output, and its input gradient
//! into the layer's, so nothing of the output's size is made twice.
//!
//! Adapters and their gradients are f32. A GPU multiplies in the dtype of the layer's input, since only
//! 16-bit products run on its tensor cores; a CPU widens as it packs, so there f32 costs nothing more.

use candle_core::{DType, Result, Tensor};
use candle_fsdp_kernels::{self as kernels, Input, Output, Product};

use crate::autograd::{InputGrads, Saved};
use crate::memory::{Buffer, Float, Place, float_of, read};
use crate::shard::Adapter;

/// What the backward pass of an update needs.
pub(super) struct Update {
    adapter: Adapter,
    products: Products,
    x: Saved,
    /// `scale · x · downᵀ`, in f32.
    narrow: Buffer,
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

    /// `scale` times a product of `[rows, rank]`.
    fn scaled(
        &self,
        product: Product,
        wide: Input,
        matrix: &Tensor,
        scale: &Tensor,
    ) -> Result<Buffer> {
        let [rows, _, rank] = product.sizes;
        let mut narrow = Buffer::filled(&self.place, Float::F32, rows * rank, |narrow| {
            self.multiply(product, wide, read(matrix)?.input(), narrow)
        })?;
        kernels::scale_in_place(read(scale)?.input(), narrow.output(false))?;
        Ok(narrow)
    }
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
        let (products, down) = (Products::of(x)?, Product::forward(rows, inputs, rank));
        let narrow = products.scaled(down, read(x)?.input(), &self.down, &self.scale)?;
        let up = Product::forward(rows, rank, outputs);
        products.multiply(up, narrow.input(), read(&self.up)?.input(), y)?;
        let adapter =
            Self { down: self.down.detach(), up: self.up.detach(), scale: self.scale.clone() };
        Ok(Update { adapter, products, x: Saved::of(x), narrow, rows })
    }
}

impl Update {
    /// The sinks are those of the layer's input, and of `down` and `up`.
    pub fn backward(
        self,
        dy: Input,
        input_grads: &InputGrads,
        [of_x, of_down, of_up]: [usize; 3],
    ) -> Result<()> {
        let Self { adapter: Adapter { down, up, scale }, products, x, narrow, rows } = self;
        let ((rank, inputs), outputs) = (down.dims2()?, up.dim(0)?);
        if input_grads.wants(of_up) {
            let product = Product::weight_gradient(rows, rank, outputs);
            products.multiply(product, dy, narrow.input(), input_grads.term(of_up)?.output())?;
        }
        let d_narrow =
            products.scaled(Product::input_gradient(rows, rank, outputs), dy, &up, &scale)?;
        let d_narrow = d_narrow.input();
        if input_grads.wants(of_down) {
            let (product, x) = (Product::weight_gradient(rows, inputs, rank), x.get()?);
            let (x, none) = (read(&x)?, dy.none_like());
            kernels::matmul(
                product,
                d_narrow,
                x.input(),
                none,
                input_grads.term(of_down)?.output(),
            )?;
        }
        if input_grads.wants(of_x) {
            let product = Product::input_gradient(rows, inputs, rank);
            products.multiply(
                product,
                d_narrow,
                read(&down)?.input(),
                input_grads.term(of_x)?.output(),
            )?;
        }
        Ok(())
    }
}
