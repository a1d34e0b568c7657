//! Softmax with a fused backward.

use candle_core::{D, Result, Tensor};
use candle_fsdp_kernels::{self as kernels};

use super::operand::{for_kernel, in_full_precision, output_like};
use crate::autograd::Node;
use crate::memory::read;

/// Softmax over the last dimension.
pub fn softmax_last_dim(xs: &Tensor) -> Result<Tensor> {
    let width = xs.dim(D::Minus1)?;
    let Some([x]) = for_kernel([xs])? else {
        return in_full_precision([xs], |[x]| candle_nn::ops::softmax(&x, D::Minus1));
    };
    let mut node = Node::new([&x], None)?;
    let y = node
        .output(output_like(&x, |y| kernels::softmax(width, read(&x)?.input(), y))?, x.shape())?;
    let saved = y.detach();
    node.on_gradient(move |dy, input_grads| {
        kernels::softmax_backward(
            width,
            read(&saved)?.input(),
            dy.input(),
            input_grads.term(0)?.output(),
        )
    });
    Ok(y)
}
