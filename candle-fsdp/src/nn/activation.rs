//! Activation functions. Their outputs are recomputed in the backward pass, not kept.

use candle_core::{D, Result, Tensor};
use candle_fsdp_kernels::{self as kernels, Output};

use super::operand::{check_same_shape, for_kernel, in_full_precision, record_recomputable};

use crate::error::refuse;
use crate::memory::read;

/// GELU in its tanh form, as `Tensor::gelu`.
pub fn gelu(xs: &Tensor) -> Result<Tensor> {
    let Some([x]) = for_kernel([xs])? else {
        return in_full_precision([xs], |[x]| x.gelu());
    };
    let (input, saved) = (x.detach(), x.detach());
    record_recomputable(
        &[&x],
        move |y| kernels::gelu(read(&input)?.input(), y),
        move |dy, input_grads| {
            kernels::gelu_backward(read(&saved)?.input(), dy.input(), input_grads.term(0)?.output())
        },
    )
}

/// `silu(gate) · up`: SwiGLU, from two projections.
pub fn silu_mul(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    check_same_shape("silu_mul", gate, up)?;
    let Some([gate, up]) = for_kernel([gate, up])? else {
        return in_full_precision([gate, up], |[gate, up]| gate.silu()? * up);
    };
    let saved = (gate.detach(), up.detach());
    let inputs = saved.clone();
    let write =
        move |y: Output| kernels::silu_mul(read(&inputs.0)?.input(), read(&inputs.1)?.input(), y);
    record_recomputable(&[&gate, &up], write, move |dy, input_grads| {
        let (gate, up) = (read(&saved.0)?, read(&saved.1)?);
        kernels::silu_mul_backward(
            gate.input(),
            up.input(),
            dy.input(),
            input_grads.term(0)?.output(),
        )?;
        kernels::silu_mul(gate.input(), dy.input(), input_grads.term(1)?.output())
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
