use super::launch::{Argument, Grid, Scalars, launch};
use super::reduce::{Factor, sum_columns};
use super::{Result, Span, SpanMut};
use crate::Rows;

/// A kernel that takes its inputs, then its output, then `rest`, and works element by element.
fn zip(kernel: &'static str, inputs: &[Span], out: SpanMut, rest: &[&dyn Argument]) -> Result {
    assert!(inputs.iter().all(|input| input.len == out.span.len));
    let arguments: Vec<&dyn Argument> = inputs
        .iter()
        .map(|input| input as _)
        .chain([&out as _])
        .chain(rest.iter().copied())
        .collect();
    // SAFETY: each span has an element for each of the grid's.
    unsafe { launch(out.span.gpu, kernel, Grid::Elements(out.span.len), &[], &arguments) }
}

pub fn scale(factor: f32, x: Span, out: SpanMut) -> Result {
    zip("scale", &[x], out, &[&factor])
}

pub fn copy(x: Span, out: SpanMut) -> Result {
    scale(1., x, out)
}

pub fn clear(out: SpanMut) -> Result {
    if out.add { Ok(()) } else { zip("clear", &[], out, &[]) }
}

pub fn scale_in_place(factor: Span, values: SpanMut) -> Result {
    assert_eq!(factor.len, 1);
    zip("scale_in_place", &[], SpanMut { add: false, ..values }, &[&Scalars(factor)])
}

pub fn add(a: Span, b: Span, out: SpanMut) -> Result {
    zip("add", &[a, b], out, &[])
}

pub fn gelu(x: Span, y: SpanMut) -> Result {
    zip("gelu", &[x], y, &[])
}

pub fn gelu_backward(x: Span, gradient: SpanMut) -> Result {
    zip("gelu_backward", &[x], gradient, &[])
}

pub fn gelu_erf(x: Span, y: SpanMut) -> Result {
    zip("gelu_erf", &[x], y, &[])
}

pub fn gelu_erf_backward(x: Span, gradient: SpanMut) -> Result {
    zip("gelu_erf_backward", &[x], gradient, &[])
}

pub fn gelu_mul(gate: Span, up: Span, y: SpanMut) -> Result {
    zip("gelu_mul", &[gate, up], y, &[])
}

pub fn gelu_mul_backward(gate: Span, up: Span, gradient: SpanMut, d_up: SpanMut) -> Result {
    assert_eq!(gradient.span.len, d_up.span.len);
    zip("gelu_mul_backward", &[gate, up], gradient, &[&d_up])
}

pub fn silu_mul(gate: Span, up: Span, y: SpanMut) -> Result {
    zip("silu_mul", &[gate, up], y, &[])
}

pub fn silu_mul_backward(gate: Span, up: Span, gradient: SpanMut, d_up: SpanMut) -> Result {
    assert_eq!(gradient.span.len, d_up.span.len);
    zip("silu_mul_backward", &[gate, up], gradient, &[&d_up])
}

/// Either of `residual` and `x` may be empty, and then counts as zeros or as ones.
pub fn gated_add(rows: Rows, residual: Span, x: Span, gate: Span, y: SpanMut) -> Result {
    assert!([residual.len, x.len].iter().all(|len| [0, y.span.len].contains(len)));
    assert!(y.span.len == rows.count * rows.width && gate.len == rows.groups * rows.width);
    // SAFETY: the assertions give every span its rows.
    unsafe {
        launch(gate.gpu, "gated_add", Grid::of(rows), &[], &[&rows, &residual, &x, &gate, &y])
    }
}

pub fn gated_add_backward(
    rows: Rows,
    x: Span,
    gate: Span,
    dy: Span,
    dx: SpanMut,
    d_gate: SpanMut,
) -> Result {
    gated_add(rows, dy.slice(0..0), dy, gate, dx)?;
    sum_columns(rows, dy, Factor::Plain(x), d_gate)
}
