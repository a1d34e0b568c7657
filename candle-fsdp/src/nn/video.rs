//! The layers of a causal video autoencoder, for inference. They take one frame at a time, as
//! `[height, width, channels]`, and return f32. They have no backward, so they refuse a tensor that needs one.

use candle_core::{D, DType, Result, Tensor};
pub use candle_fsdp_kernels::Resample;
use candle_fsdp_kernels::{self as kernels, Conv3d, Input};

use crate::error::refuse;
use crate::memory::{Buffer, has_kernels, read};

/// A convolution with filters of 3×3 pixels over a frame and up to two before it. It uses Winograd's algorithm,
/// which takes a quarter of the products, and whose relative error is about 1e-6.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use candle_fsdp::nn::video::{CausalConv3d, Resample};
///
/// let weight = Tensor::randn(0f32, 1., (8, 4, 3, 3, 3), &Device::Cpu)?;
/// let conv = CausalConv3d::new(&weight, &Tensor::new(&[0f32; 8], &Device::Cpu)?, Resample::Up)?;
/// let frame = Tensor::randn(0f32, 1., (5, 7, 4), &Device::Cpu)?;
/// assert_eq!(conv.forward(&[frame], None)?.dims(), [10, 14, 8]);
/// # candle_core::Result::Ok(())
/// ```
#[derive(Clone, Debug)]
pub struct CausalConv3d {
    /// The weight, in the order that [`Conv3d`] describes.
    filters: Tensor,
    bias: Tensor,
    resample: Resample,
}

impl CausalConv3d {
    /// `weight` is `[outputs, inputs, frames, 3, 3]` as in PyTorch, with one to three frames. It is copied.
    pub fn new(weight: &Tensor, bias: &Tensor, resample: Resample) -> Result<Self> {
        let &[outputs @ (1..), inputs @ (1..), taps @ 1..=Conv3d::MAX_TAPS, 3, 3] = weight.dims()
        else {
            refuse!(
                "CausalConv3d needs a weight of [outputs, inputs, 1 to 3, 3, 3], not {:?}",
                weight.shape()
            );
        };
        if bias.dims() != [outputs] {
            refuse!("CausalConv3d has {outputs} outputs, but a bias of {:?}", bias.shape());
        }
        let groups = outputs.div_ceil(Conv3d::GROUP);
        let filters = (constant(weight)?.pad_with_zeros(0, 0, groups * Conv3d::GROUP - outputs)?)
            .reshape((groups, Conv3d::GROUP, ()))?
            .t()?
            .reshape((groups, inputs, taps, 9, Conv3d::GROUP))?;
        Ok(Self { filters, bias: constant(bias)?, resample })
    }

    /// The output for the last of `frames`, plus `residual`. With fewer frames than the filters cover, as at the
    /// start of a clip, those before them count as zeros and cost nothing.
    pub fn forward(&self, frames: &[Tensor], residual: Option<&Tensor>) -> Result<Tensor> {
        let (_, inputs, taps, _, _) = self.filters.dims5()?;
        let shapes: Vec<_> = frames.iter().map(Tensor::dims).collect();
        let image = match shapes[..] {
            [first @ &[height @ (1..), width @ (1..), channels], ..]
                if channels == inputs
                    && shapes.len() <= taps
                    && shapes.iter().all(|shape| *shape == first) =>
            {
                [height, width]
            }
            _ => refuse!(
                "CausalConv3d needs 1 to {taps} frames of one [height, width, {inputs}], not {shapes:?}"
            ),
        };
        let conv = Conv3d {
            image,
            inputs,
            outputs: self.bias.elem_count(),
            taps,
            resample: self.resample,
        };
        let shape = [conv.result()[0], conv.result()[1], conv.outputs];
        if shape.contains(&0) {
            refuse!("CausalConv3d cannot halve a frame of {:?}", shapes[0]);
        }
        if let Some(residual) = residual.filter(|residual| residual.dims() != shape) {
            refuse!("CausalConv3d gives {shape:?}, but its residual is {:?}", residual.shape());
        }
        let frames = frames.iter().map(constant).collect::<Result<Vec<_>>>()?;
        let residual = residual.map(constant).transpose()?;
        if !has_kernels(frames[0].device()) {
            let y = self.plain(conv, &frames)?;
            return residual.map_or(Ok(y.clone()), |residual| y + residual);
        }
        let (filters, bias) = (read(&self.filters)?, read(&self.bias)?);
        let readings = frames.iter().map(read).collect::<Result<Vec<_>>>()?;
        let residual = residual.as_ref().map(read).transpose()?;
        let none = bias.input().none_like();
        let frame = |age: usize| -> Input {
            readings.iter().rev().nth(age).map_or(none, |frame| frame.input())
        };
        let residual = residual.as_ref().map_or(none, |residual| residual.input());
        let y = Buffer::like(&frames[0], shape.iter().product(), |y| {
            kernels::conv3d(
                conv,
                frame(2),
                frame(1),
                frame(0),
                filters.input(),
                bias.input(),
                residual,
                y,
            )
        })?;
        Ok(y.into_tensor(&shape))
    }

    /// The same on candle's ops, with the frames side by side as channels.
    fn plain(
        &self,
        Conv3d { image: [height, width], outputs, taps, .. }: Conv3d,
        frames: &[Tensor],
    ) -> Result<Tensor> {
        let weight =
            self.filters.narrow(2, taps - frames.len(), frames.len())?.permute((0, 4, 2, 1, 3))?;
        let x = Tensor::cat(frames, 2)?.permute((2, 0, 1))?.unsqueeze(0)?.contiguous()?;
        let weight = weight.reshape(((), x.dim(1)?, 3, 3))?.narrow(0, 0, outputs)?;
        let y = match self.resample {
            Resample::Same => x.conv2d(&weight, 1, 1, 1, 1)?,
            Resample::Down => {
                x.pad_with_zeros(2, 0, 1)?.pad_with_zeros(3, 0, 1)?.conv2d(&weight, 0, 2, 1, 1)?
            }
            Resample::Up => {
                x.upsample_nearest2d(2 * height, 2 * width)?.conv2d(&weight, 1, 1, 1, 1)?
            }
        };
        y.squeeze(0)?.permute((1, 2, 0))?.broadcast_add(&self.bias)
    }
}

/// `silu(x / max(‖x‖, 1e-12) · √channels · scale)`, over the last dimension.
pub fn norm_silu(xs: &Tensor, scale: &Tensor) -> Result<Tensor> {
    let channels = xs.dim(D::Minus1)?;
    if scale.dims() != [channels] {
        refuse!("norm_silu of {:?} cannot take a scale of {:?}", xs.shape(), scale.shape());
    }
    let (x, scale) = (constant(xs)?, constant(scale)?);
    if !has_kernels(x.device()) {
        let length = x.sqr()?.sum_keepdim(D::Minus1)?.sqrt()?.maximum(1e-12)?;
        return (x.broadcast_div(&length)? * (channels as f64).sqrt())?
            .broadcast_mul(&scale)?
            .silu();
    }
    let y = Buffer::like(&x, x.elem_count(), |y| {
        kernels::norm_silu(read(&x)?.input(), read(&scale)?.input(), y)
    })?;
    Ok(y.into_tensor(x.shape()))
}

/// The tensor as contiguous f32.
fn constant(tensor: &Tensor) -> Result<Tensor> {
    if tensor.track_op() {
        refuse!(
            "the layers of nn::video have no backward, but a tensor of {:?} needs a gradient: detach it",
            tensor.shape()
        );
    }
    tensor.to_dtype(DType::F32)?.contiguous()
}
