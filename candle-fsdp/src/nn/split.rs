//! Cutting the output of a fused projection into its parts.

use candle_core::{D, Result, Tensor};
use candle_fsdp_kernels::{self as kernels, Strided};

use super::operand::for_kernel;
use crate::autograd::Node;
use crate::error::refuse;
use crate::memory::{Buffer, read};

/// Cuts the last dimension into contiguous tensors of these `widths`, such as the queries, keys and values
/// of one projection. Unlike `narrow`, it does not keep `xs`, and its backward makes one gradient for all parts.
pub fn split<const N: usize>(xs: &Tensor, widths: [usize; N]) -> Result<[Tensor; N]> {
    let total = widths.iter().try_fold(0usize, |sum, width| sum.checked_add(*width));
    let Some((&width, outer)) = xs.dims().split_last().filter(|(width, _)| Some(**width) == total)
    else {
        refuse!("{:?} cannot be split into the widths {widths:?}", xs.shape());
    };
    let parts: [_; N] = std::array::from_fn(|at| (widths[..at].iter().sum::<usize>(), widths[at]));
    let mut outputs = Vec::new();
    if let Some([x]) = for_kernel([xs])? {
        let (count, len) = (outer.iter().product(), x.elem_count());
        let mut node = Node::new([&x], None)?;
        for (start, own) in parts {
            let runs = Strided { count, width: own, strides: [width, own] };
            let part = Buffer::like(&x, count * own, |out| {
                kernels::copy_strided(runs, read(&x)?.input().slice(start.min(len)..len), out)
            })?;
            outputs.push(node.output(part, [outer, &[own]].concat())?);
        }
        node.on_backward(move |gradients, input_grads| {
            let Some(any) = gradients.iter().flatten().next() else { return Ok(()) };
            let mut dx = Buffer::unfilled(any.place(), any.float(), len)?;
            if gradients.iter().any(Option::is_none) {
                kernels::clear(dx.output(false))?;
            }
            for (dy, (start, own)) in gradients.into_iter().zip(parts) {
                let Some(dy) = dy else { continue };
                let runs = Strided { count, width: own, strides: [own, width] };
                let out = dx.output(false).narrow(start.min(len)..len);
                kernels::copy_strided(runs, dy.input(), out)?;
            }
            input_grads.add(0, dx)
        });
    } else {
        for (start, own) in parts {
            outputs.push(xs.narrow(D::Minus1, start, own)?.contiguous()?);
        }
    }
    outputs.try_into().map_err(|_| candle_core::Error::UnwrapNone)
}
