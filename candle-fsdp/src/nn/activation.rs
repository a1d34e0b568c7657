use candle_core::{D, Result, Tensor};
use candle_fsdp_kernels::{self as kernels};

use super::operand::{check_same_shape, for_kernel, in_full_precision, output_like};
use crate::autograd::record;
use crate::error::refuse;
use crate::memory::read;

/// GELU in its tanh form, as `Tensor::gelu`.
pub fn gelu(xs: &Tensor) -> Result<Tensor> {
    let Some([x]) = for_kernel([xs])? else {
        return in_full_precision([xs], |[x]| x.gelu());
    };
    let saved = x.detach();
    let y = output_like(&x, |y| kernels::gelu(read(&x)?.input(), y))?;
    record([&x], y, x.shape(), move |dy, sinks| {
        kernels::gelu_backward(read(&saved)?.input(), dy.input(), sinks.term(0)?.output())
    })
}

/// `silu(gate) · up`: SwiGLU, from two projections.
pub fn silu_mul(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    check_same_shape("silu_mul", gate, up)?;
    let Some([gate, up]) = for_kernel([gate, up])? else {
        return in_full_precision([gate, up], |[gate, up]| gate.silu()? * up);
    };
    let saved = (gate.detach(), up.detach());
    let y = output_like(&gate, |y| kernels::silu_mul(read(&gate)?.input(), read(&up)?.input(), y))?;
    record([&gate, &up], y, gate.shape(), move |dy, sinks| {
        let (gate, up) = (read(&saved.0)?, read(&saved.1)?);
        kernels::silu_mul_backward(gate.input(), up.input(), dy.input(), sinks.term(0)?.output())?;
        kernels::silu_mul(gate.input(), dy.input(), sinks.term(1)?.output())
    })
}

/// [`silu_mul`] of the two halves of the last dimension, as `candle_nn::ops::swiglu`.
pub fn swiglu(xs: &Tensor) -> Result<Tensor> {
    let width = xs.dim(D::Minus1)?;
    if !width.is_multiple_of(2) {
        refuse!("swiglu needs an even last dimension, not {:?}", xs.shape());
    }
    silu_mul(&xs.narrow(D::Minus1, 0, width / 2)?, &xs.narrow(D::Minus1, width / 2, width / 2)?)
}
