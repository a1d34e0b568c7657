//! What the layers do to their arguments before a kernel sees them.

use std::sync::Arc;

use candle_core::{DType, Result, Tensor};
use candle_fsdp_kernels::{Output, Rows};

use super::matrix::Matrix;
use crate::autograd::{Edge, InputGrads, record};
use crate::error::refuse;
use crate::memory::{Buffer, Place, float_of, has_kernels};

/// The arguments, made contiguous; `None` unless our kernels can take them all.
pub(super) fn for_kernel<const N: usize>(tensors: [&Tensor; N]) -> Result<Option<[Tensor; N]>> {
    if !tensors.into_iter().all(suits_kernels) {
        return Ok(None);
    }
    Ok(tensors
        .iter()
        .map(|tensor| tensor.contiguous())
        .collect::<Result<Vec<_>>>()?
        .try_into()
        .ok())
}

/// [`for_kernel`] for the input and the weight of a linear layer.
pub(super) fn for_product(x: &Tensor, weight: &Tensor) -> Result<Option<(Tensor, Matrix)>> {
    let both = || Ok((x.contiguous()?, Matrix::of(weight)?));
    (suits_kernels(x) && suits_kernels(weight)).then(both).transpose()
}

fn suits_kernels(tensor: &Tensor) -> bool {
    has_kernels(tensor.device()) && float_of(tensor.dtype()).is_ok()
}

/// An output of the size and dtype of `like`.
pub(super) fn output_like(
    like: &Tensor,
    write: impl FnOnce(Output) -> Result<()>,
) -> Result<Buffer> {
    Buffer::like(like, like.elem_count(), write)
}

/// Records a node whose output has the shape and dtype of its first input. `write` computes that output now,
/// and again in backward for any layer that would otherwise keep it. So `write` should hold only tensors
/// that `backward` holds anyway.
pub(super) fn record_recomputable(
    inputs: &[&Tensor],
    write: impl Fn(Output) -> Result<()> + Send + Sync + 'static,
    backward: impl FnOnce(Buffer, &InputGrads) -> Result<()> + Send + 'static,
) -> Result<Tensor> {
    let output = output_like(inputs[0], &write)?;
    with_recompute_fn(record(inputs.iter().copied(), output, inputs[0].shape(), backward)?, write)
}

/// Registers `write` as the way to recompute a node's `output`.
pub(super) fn with_recompute_fn(
    output: Tensor,
    write: impl Fn(Output) -> Result<()> + Send + Sync + 'static,
) -> Result<Tensor> {
    let (place, float, shape) =
        (Place::of(output.device())?, float_of(output.dtype())?, output.shape().clone());
    let recompute =
        move || Ok(Buffer::filled(&place, float, shape.elem_count(), &write)?.into_tensor(&shape));
    Edge::set_recompute_fn(&output, Arc::new(recompute));
    Ok(output)
}

pub(super) fn full_precision(dtype: DType) -> DType {
    if dtype == DType::F64 { dtype } else { DType::F32 }
}

/// Runs the reference form of a layer in f32, or f64, and returns the dtype of its first argument.
pub(super) fn in_full_precision<const N: usize>(
    tensors: [&Tensor; N],
    plain: impl FnOnce([Tensor; N]) -> Result<Tensor>,
) -> Result<Tensor> {
    let dtype = tensors[0].dtype();
    if !dtype.is_float() {
        refuse!("expected a tensor of floats, found {}", dtype.as_str());
    }
    let wide = full_precision(dtype);
    let widened = tensors.iter().map(|tensor| tensor.to_dtype(wide)).collect::<Result<Vec<_>>>()?;
    plain(widened.try_into().map_err(|_| candle_core::Error::UnwrapNone)?)?.to_dtype(dtype)
}

/// How the rows of `x` share the rows of `parameter`, which has the same last dimension. The parameter's
/// other dimensions match the first few of `x` and are 1 after that, or are left out.
pub(super) fn rows_sharing(layer: &str, x: &Tensor, parameter: &Tensor) -> Result<Rows> {
    let rows = x.dims().split_last().zip(parameter.dims().split_last()).and_then(
        |((&width, outer), (&own_width, own_outer))| {
            let shared_from =
                own_outer.iter().rposition(|dim| *dim != 1).map_or(0, |last| last + 1);
            let aligned = own_outer.len() == outer.len()
                || (shared_from == 0 && own_outer.len() < outer.len());
            let fits =
                width == own_width && aligned && own_outer[..shared_from] == outer[..shared_from];
            fits.then(|| Rows {
                count: outer.iter().product(),
                width,
                groups: own_outer.iter().product(),
            })
        },
    );
    match rows {
        Some(rows) => Ok(rows),
        None => refuse!(
            "{layer} of {:?} cannot take a parameter of {:?}; for [batch, tokens, width] it takes [width], \
             [batch, 1, width] or [batch, tokens, width]",
            x.shape(),
            parameter.shape()
        ),
    }
}

pub(super) fn check_same_shape(layer: &str, a: &Tensor, b: &Tensor) -> Result<()> {
    if a.shape() != b.shape() {
        refuse!("{layer} needs tensors of one shape, not {:?} and {:?}", a.shape(), b.shape());
    }
    Ok(())
}

/// Integers of any dtype and shape, in order. If they are on a GPU, this waits for it.
pub(super) fn integers(what: &str, tensor: &Tensor) -> Result<Vec<i64>> {
    if !tensor.dtype().is_int() {
        refuse!("{what} must be integers, not {}", tensor.dtype().as_str());
    }
    tensor.to_device(&candle_core::Device::Cpu)?.flatten_all()?.to_dtype(DType::I64)?.to_vec1()
}
