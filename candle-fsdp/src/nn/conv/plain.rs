//! The reference form of a convolution, on candle's own ops. candle's convolutions cannot serve, since their
//! gradients are wrong or missing for some strides and sizes.

use candle_core::{Result, Tensor};
use candle_fsdp_kernels::Windows;

use super::op::Convolution;
use crate::nn::operand::in_full_precision;

impl Convolution {
    pub(super) fn plain(
        &self,
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        shape: Vec<usize>,
    ) -> Result<Tensor> {
        let (&Self { groups, outputs, .. }, Windows { batch, channels, image, .. }) =
            (self, self.windows);
        let ([inner, positions], area) =
            (Windows { batch: 1, ..self.windows }.unfolded(), image[0] * image[1]);
        let pixels = Tensor::from_iter(self.pixels(), x.device())?;
        in_full_precision([x, weight], |[x, weight]| {
            let weight = weight.reshape((groups, outputs / groups, inner / groups))?;
            let y = if self.is_transposed {
                let x = x.reshape((batch, groups, outputs / groups, positions))?;
                let columns = weight.t()?.contiguous()?.broadcast_matmul(&x)?;
                let zeros = Tensor::zeros((batch, channels, area + 1), x.dtype(), x.device())?;
                zeros
                    .index_add(&pixels, &columns.reshape((batch, channels, ()))?, 2)?
                    .narrow(2, 0, area)?
            } else {
                let images = x.reshape((batch, channels, area))?.pad_with_zeros(2, 0, 1)?;
                let columns =
                    images.index_select(&pixels, 2)?.reshape((batch, groups, (), positions))?;
                weight.broadcast_matmul(&columns)?.reshape((batch, outputs, positions))?
            };
            let shifted = |y: Tensor, bias: &&Tensor| {
                y.broadcast_add(&bias.to_dtype(x.dtype())?.unsqueeze(1)?)
            };
            bias.iter().try_fold(y, shifted)?.reshape(shape)
        })
    }

    /// The pixel under each tap of the kernel at each position. Padding is the pixel after the last.
    fn pixels(&self) -> impl Iterator<Item = u32> {
        let Windows { image, positions, kernel, stride, padding, dilation, .. } = self.windows;
        let pairs = |[height, width]: [usize; 2]| {
            (0..height * width).map(move |at| [at / width, at % width])
        };
        let pixel = move |tap: [usize; 2], position: [usize; 2]| {
            let along = |axis: usize| {
                let padded = position[axis] * stride[axis] + tap[axis] * dilation[axis];
                padded.checked_sub(padding[axis]).filter(|pixel| *pixel < image[axis])
            };
            along(0).zip(along(1)).map_or(image[0] * image[1], |(y, x)| y * image[1] + x) as u32
        };
        pairs(kernel)
            .flat_map(move |tap| pairs(positions).map(move |position| pixel(tap, position)))
    }
}
