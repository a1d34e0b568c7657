//! A convolution as matrix products on unfolded images, a few samples at a time.
//!
//! A transposed convolution is the gradient of a convolution by its input, so the same three products serve both.

use std::ops::Range;

use candle_core::{Result, Tensor};
use candle_fsdp_kernels::{self as kernels, Input, Output, Product, Windows};

use crate::autograd::{Saved, record};
use crate::memory::{Buffer, Float, Place, Reading, float_of, read};

/// The most unfolded elements at a time, unless one sample has more.
const UNFOLDED_AT_ONCE: usize = 1 << 24;

/// The convolution from the images of `windows` to `outputs` channels at each of its positions.
#[derive(Clone)]
pub(super) struct Convolution {
    pub windows: Windows,
    pub outputs: usize,
    pub groups: usize,
    /// Whether the layer goes the other way, from the positions to the images.
    pub is_transposed: bool,
}

/// Some samples: the windows on their images, those on their outputs, and their elements of both.
type Chunk = ([Windows; 2], [Range<usize>; 2]);

/// Where working memory goes, and the dtype of the products' operands.
type Operands<'a> = (&'a Place, Float);

impl Convolution {
    /// `x` is contiguous, and the result has `shape`.
    pub fn apply(
        self,
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        shape: Vec<usize>,
    ) -> Result<Tensor> {
        let (place, float) = (Place::holding(x)?, float_of(weight.dtype())?);
        let bias = bias.map(Tensor::contiguous).transpose()?;
        let y = Buffer::like(x, shape.iter().product(), |y| {
            let values = weight.detach().contiguous()?;
            let (x, values, bias) =
                (read(x)?, read(&values)?, bias.as_ref().map(read).transpose()?);
            let bias = bias.as_ref().map_or(x.input().none_like(), Reading::input);
            self.product(self.is_transposed, (&place, float), [x.input(), values.input(), bias], y)
        })?;
        // A copy of the weight would outlive its resharding, so a view is made contiguous again in backward.
        let saved = (weight.track_op().then(|| Saved::of(x)), weight.detach());
        let (device, dtype) = (x.device().clone(), x.dtype());
        record([x, weight].into_iter().chain(&bias), y, shape.clone(), move |dy, input_grads| {
            let ((x, weight), operands) = (saved, (&place, float));
            if let Some(x) = x.filter(|_| input_grads.wants(1)) {
                let x = x.get()?;
                let x = read(&x)?;
                let sides = if self.is_transposed {
                    [dy.input(), x.input()]
                } else {
                    [x.input(), dy.input()]
                };
                // Each chunk adds to the sum of those before it.
                let mut sum = Buffer::zeros(&place, weight.elem_count())?;
                self.weight_gradient(operands, sides, sum.output(true))?;
                input_grads.add(1, sum)?;
            }
            if input_grads.wants(0) {
                let values = weight.contiguous()?;
                let values = read(&values)?;
                let inputs = [dy.input(), values.input(), dy.input().none_like()];
                self.product(!self.is_transposed, operands, inputs, input_grads.term(0)?.output())?;
            }
            if input_grads.wants(2) {
                let (planes, pixels) = (shape[0] * shape[1], shape[2..].iter().product());
                let ones = Tensor::ones(pixels, dtype, &device)?.contiguous()?;
                let of_planes = Buffer::filled(&place, Float::F32, planes, |sums| {
                    let (ones, none) = (read(&ones)?, dy.input().none_like());
                    kernels::matmul(
                        Product::forward(planes, pixels, 1),
                        dy.input(),
                        ones.input(),
                        none,
                        sums,
                    )
                })?;
                kernels::sum_rows(of_planes.input(), input_grads.term(2)?.output())?;
            }
            Ok(())
        })
    }

    /// The convolution of `x` or, if `is_transposed`, its transposed convolution.
    fn product(
        &self,
        is_transposed: bool,
        operands: Operands,
        [x, weight, bias]: [Input; 3],
        mut y: Output,
    ) -> Result<()> {
        let [from, to] = if is_transposed { [1, 0] } else { [0, 1] };
        for (windows, elements) in self.chunks() {
            let columns = unfolded(operands, windows[from], x.slice(elements[from].clone()))?;
            let ([inner, count], [rows, _]) = (windows[from].unfolded(), windows[to].unfolded());
            let sizes = [rows / self.groups, inner / self.groups, count];
            let product = Product { sizes, transposed: [is_transposed, false] };
            let sums = Buffer::filled(operands.0, Float::F32, rows * count, |sums| {
                kernels::matmuls(product, self.groups, weight, columns.input(), sums)
            })?;
            drop(columns);
            kernels::fold(windows[to], sums.input(), bias, y.slice(elements[to].clone()))?;
        }
        Ok(())
    }

    /// `sides` are the values or gradients on the side of the images, and on that of the positions.
    fn weight_gradient(
        &self,
        operands: Operands,
        sides: [Input; 2],
        mut sum: Output,
    ) -> Result<()> {
        for (windows, elements) in self.chunks() {
            let side =
                |at: usize| unfolded(operands, windows[at], sides[at].slice(elements[at].clone()));
            let ([inner, count], (images, outputs)) = (windows[0].unfolded(), (side(0)?, side(1)?));
            let product = Product::forward(self.outputs / self.groups, count, inner / self.groups);
            let sum = sum.slice(0..self.outputs * inner / self.groups);
            kernels::matmuls(product, self.groups, outputs.input(), images.input(), sum)?;
        }
        Ok(())
    }

    fn chunks(&self) -> impl Iterator<Item = Chunk> {
        let [rows, positions] = Windows { batch: 1, ..self.windows }.unfolded();
        let most = (UNFOLDED_AT_ONCE / (rows.max(self.outputs) * positions).max(1)).max(1);
        (0..self.windows.batch).step_by(most).map(move |first| {
            let batch = most.min(self.windows.batch - first);
            let windows = [
                Windows { batch, ..self.windows },
                Windows::pointwise(batch, self.outputs, positions),
            ];
            let of_sample = windows.map(|windows| windows.image_len() / batch);
            (windows, of_sample.map(|len| first * len..(first + batch) * len))
        })
    }
}

fn unfolded((place, float): Operands, windows: Windows, images: Input) -> Result<Buffer> {
    let len = windows.columns_len();
    Buffer::filled(place, float, len, |columns| kernels::unfold(windows, images, columns))
}
