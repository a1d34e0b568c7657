use candle_core::{Result, Tensor};
use candle_fsdp_kernels::pointwise;

use super::operand::{check_same_shape, for_kernel, in_full_precision, output_like, rows_sharing};
use crate::autograd::record;
use crate::host::{self, Buffer};

/// `a + b`. Unlike candle's addition, it keeps neither of them for the backward pass.
pub fn add(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    check_same_shape("add", a, b)?;
    let Some([a, b]) = for_kernel([a, b])? else {
        return in_full_precision([a, b], |[a, b]| a + b);
    };
    let values = (host::read(&a)?, host::read(&b)?);
    let y = output_like(&a, |y| pointwise::add(values.0.values(), values.1.values(), y))?;
    record([&a, &b], y, a.shape(), |dy, sinks| {
        sinks.add_values(1, dy.values());
        sinks.add(0, dy);
        Ok(())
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
    let values = (host::read(&residual)?, host::read(&x)?, host::read(&gate)?);
    let y = output_like(&residual, |y| {
        pointwise::gated_add(rows, values.0.values(), values.1.values(), &values.2.floats(), y)
    })?;
    record([&residual, &x, &gate], y, x.shape(), move |dy, sinks| {
        let (x, gate) = (host::read(&saved.0)?, host::read(&saved.1)?);
        let d_gate = pointwise::gated_add_backward(
            rows,
            x.values(),
            &gate.floats(),
            dy.values(),
            sinks.term(1).target(),
        );
        sinks.add(2, Buffer::F32(d_gate));
        sinks.add(0, dy);
        Ok(())
    })
}
