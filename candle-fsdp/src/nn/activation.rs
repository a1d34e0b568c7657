use candle_core::{D, Result, Tensor};
use candle_fsdp_kernels::pointwise;

use super::operand::{check_same_shape, for_kernel, in_full_precision, output_like};
use crate::autograd::record;
use crate::error::refuse;
use crate::host;

/// GELU in its tanh form, as `Tensor::gelu`.
pub fn gelu(xs: &Tensor) -> Result<Tensor> {
    let Some([x]) = for_kernel([xs])? else {
        return in_full_precision([xs], |[x]| x.gelu());
    };
    let saved = x.detach();
    let values = host::read(&x)?;
    let y = output_like(&x, |y| pointwise::gelu(values.values(), y))?;
    record([&x], y, x.shape(), move |dy, sinks| {
        pointwise::gelu_backward(host::read(&saved)?.values(), dy.values(), sinks.term(0).target());
        Ok(())
    })
}

/// `silu(gate) · up`: SwiGLU, from two projections.
pub fn silu_mul(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    check_same_shape("silu_mul", gate, up)?;
    let Some([gate, up]) = for_kernel([gate, up])? else {
        return in_full_precision([gate, up], |[gate, up]| gate.silu()? * up);
    };
    let saved = (gate.detach(), up.detach());
    let values = (host::read(&gate)?, host::read(&up)?);
    let y = output_like(&gate, |y| pointwise::silu_mul(values.0.values(), values.1.values(), y))?;
    record([&gate, &up], y, gate.shape(), move |dy, sinks| {
        let (gate, up) = (host::read(&saved.0)?, host::read(&saved.1)?);
        pointwise::silu_mul_backward(
            gate.values(),
            up.values(),
            dy.values(),
            sinks.term(0).target(),
        );
        pointwise::silu_mul(gate.values(), dy.values(), sinks.term(1).target());
        Ok(())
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
