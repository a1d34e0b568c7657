//! Activation functions. Their outputs are recomputed in the backward pass, not kept.

use candle_core::{D, Result, Tensor};
use candle_fsdp_kernels::{self as kernels, Input, Output};

use super::operand::{check_same_shape, for_kernel, in_full_precision, record_recomputable};
use super::split::split;

pub use super::widened::{PReLU, prelu};
use crate::error::refuse;
use crate::memory::read;
pub use candle_nn::Activation;

/// GELU in its tanh form, as `Tensor::gelu`.
pub fn gelu(xs: &Tensor) -> Result<Tensor> {
    activate(xs, Tensor::gelu, kernels::gelu, kernels::gelu_backward)
}

/// The exact GELU, as `Tensor::gelu_erf` and PyTorch's default.
pub fn gelu_erf(xs: &Tensor) -> Result<Tensor> {
    activate(xs, Tensor::gelu_erf, kernels::gelu_erf, kernels::gelu_erf_backward)
}

/// `silu(gate) · up`: SwiGLU, from two projections.
pub fn silu_mul(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    check_same_shape("silu_mul", gate, up)?;
    gated([gate, up], Tensor::silu, kernels::silu_mul, kernels::silu_mul_backward)
}

/// `gelu(gate) · up`, in GELU's tanh form: GeGLU, from two projections.
pub fn gelu_mul(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    check_same_shape("gelu_mul", gate, up)?;
    gated([gate, up], Tensor::gelu, kernels::gelu_mul, kernels::gelu_mul_backward)
}

/// [`silu_mul`] of the two halves of the last dimension, as `candle_nn::ops::swiglu`.
pub fn swiglu(xs: &Tensor) -> Result<Tensor> {
    let width = xs.dim(D::Minus1)?;
    if !width.is_multiple_of(2) {
        refuse!("swiglu needs an even last dimension, not {:?}", xs.shape());
    }
    let [gate, up] = split(xs, [width / 2; 2])?;
    silu_mul(&gate, &up)
}

fn activate(
    xs: &Tensor,
    plain: fn(&Tensor) -> Result<Tensor>,
    forward: fn(Input, Output) -> Result<()>,
    backward: fn(Input, Output) -> Result<()>,
) -> Result<Tensor> {
    let Some([x]) = for_kernel([xs])? else {
        return in_full_precision([xs], |[x]| plain(&x));
    };
    let (input, saved) = (x.detach(), x.detach());
    record_recomputable(
        &[&x],
        move |y| forward(read(&input)?.input(), y),
        // These are a block's widest tensors, so the input's gradient takes the place of the output's.
        move |mut gradient, input_grads| {
            backward(read(&saved)?.input(), gradient.output(false))?;
            input_grads.add(0, gradient)
        },
    )
}

fn gated(
    operands: [&Tensor; 2],
    plain: fn(&Tensor) -> Result<Tensor>,
    forward: fn(Input, Input, Output) -> Result<()>,
    backward: fn(Input, Input, Output, Output) -> Result<()>,
) -> Result<Tensor> {
    let Some([gate, up]) = for_kernel(operands)? else {
        return in_full_precision(operands, |[gate, up]| plain(&gate)? * up);
    };
    let saved = (gate.detach(), up.detach());
    let inputs = saved.clone();
    let write = move |y: Output| forward(read(&inputs.0)?.input(), read(&inputs.1)?.input(), y);
    record_recomputable(&[&gate, &up], write, move |mut gradient, input_grads| {
        let (gate, up) = (read(&saved.0)?, read(&saved.1)?);
        backward(gate.input(), up.input(), gradient.output(false), input_grads.term(1)?.output())?;
        input_grads.add(0, gradient)
    })
}
