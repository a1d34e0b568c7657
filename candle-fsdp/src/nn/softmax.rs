use candle_core::{D, Result, Tensor};
use candle_fsdp_kernels::softmax;

use super::operand::{for_kernel, in_full_precision, output_like};
use crate::autograd::Node;
use crate::host;

/// Softmax over the last dimension.
pub fn softmax_last_dim(xs: &Tensor) -> Result<Tensor> {
    let width = xs.dim(D::Minus1)?;
    let Some([x]) = for_kernel([xs])? else {
        return in_full_precision([xs], |[x]| candle_nn::ops::softmax(&x, D::Minus1));
    };
    let (values, mut node) = (host::read(&x)?, Node::new([&x], None)?);
    let y =
        node.output(output_like(&x, |y| softmax::forward(values.values(), width, y))?, x.shape())?;
    let saved = y.detach();
    node.on_gradient(move |dy, sinks| {
        softmax::backward(host::read(&saved)?.values(), dy.values(), width, sinks.term(0).target());
        Ok(())
    });
    Ok(y)
}
