//! Additions to the residual stream.

use candle_core::{Result, Tensor};
use candle_fsdp_kernels::{self as kernels};

use super::operand::{check_same_shape, for_kernel, in_full_precision, output_like, rows_sharing};
use crate::autograd::record;
use crate::memory::read;

/// `a + b`. Unlike candle's addition, it keeps neither of them for the backward pass.
pub fn add(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    check_same_shape("add", a, b)?;
    let Some([a, b]) = for_kernel([a, b])? else {
        return in_full_precision([a, b], |[a, b]| a + b);
    };
    let y = output_like(&a, |y| kernels::add(read(&a)?.input(), read(&b)?.input(), y))?;
    record([&a, &b], y, a.shape(), |dy, input_grads| {
        input_grads.add_copy(1, dy.input())?;
        input_grads.add(0, dy)
    })
}

/// `xs · factor`. Unlike candle's product, it does not round `factor` to the dtype of `xs`, nor keep `xs`.
pub fn scale(xs: &Tensor, factor: f64) -> Result<Tensor> {
    if factor == 1. {
        return Ok(xs.clone());
    }
    let Some([x]) = for_kernel([xs])? else {
        return in_full_precision([xs], |[x]| x * factor);
    };
    let y = output_like(&x, |y| kernels::scale(factor as f32, read(&x)?.input(), y))?;
    record([&x], y, x.shape(), move |dy, input_grads| {
        kernels::scale(factor as f32, dy.input(), input_grads.term(0)?.output())
    })
}

/// `residual + xs · gate`. For `[batch, tokens, width]` the gate is `[batch, 1, width]`,
/// `[batch, tokens, width]` or `[width]`.
pub fn gated_add(residual: &Tensor, xs: &Tensor, gate: &Tensor) -> Result<Tensor> {
    check_same_shape("gated_add", residual, xs)?;
    let rows = rows_sharing("gated_add", xs, gate)?;
    let Some([residual, x, gate]) = for_kernel([residual, xs, gate])? else {
        return in_full_precision([residual, xs, gate], |[residual, x, gate]| {
            residual + x.broadcast_mul(&gate)?
        });
    };
    let saved = (x.detach(), gate.detach());
    let y = output_like(&residual, |y| {
        kernels::gated_add(
            rows,
            read(&residual)?.input(),
            read(&x)?.input(),
            read(&gate)?.input(),
            y,
        )
    })?;
    record([&residual, &x, &gate], y, x.shape(), move |dy, input_grads| {
        let (x, gate) = (read(&saved.0)?, read(&saved.1)?);
        kernels::gated_add_backward(
            rows,
            x.input(),
            gate.input(),
            dy.input(),
            input_grads.term(1)?.output(),
            input_grads.term(2)?.output(),
        )?;
        input_grads.add(0, dy)
    })
}
