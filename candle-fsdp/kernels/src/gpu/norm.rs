use super::launch::{Argument, Grid, Packed, Scalars, launch};
use super::reduce::{Factor, sum_columns};
use super::{Result, Scratch, Span, SpanMut};
use crate::{Float, Norm};

impl Argument for Norm {
    fn push(&self, packed: &mut Packed) {
        self.rows.push(packed);
        self.remove_mean.push(packed);
        self.eps.push(packed);
        self.scale_offset.push(packed);
    }
}

pub fn norm(norm: Norm, x: Span, scale: Span, shift: Span, y: SpanMut) -> Result {
    let rows = norm.rows;
    assert!([x.len, y.span.len] == [rows.count * rows.width; 2]);
    assert!(scale.len == rows.groups * rows.width && [0, scale.len].contains(&shift.len));
    // SAFETY: the assertions give every span its rows.
    unsafe { launch(x.gpu, "norm_forward", Grid::of(rows), &[], &[&norm, &x, &scale, &shift, &y]) }
}

pub fn norm_backward(
    norm: Norm,
    x: Span,
    scale: Span,
    dy: Span,
    dx: SpanMut,
    d_scale: SpanMut,
    d_shift: SpanMut,
) -> Result {
    let rows = norm.rows;
    assert!(
        [x.len, dy.len, dx.span.len] == [rows.count * rows.width; 3]
            && scale.len == rows.groups * rows.width
    );
    let mut statistics = Scratch::new(x.gpu, Float::F32, 2 * rows.count)?;
    let arguments: [&dyn Argument; _] =
        [&norm, &x, &scale, &dy, &dx, &Scalars(statistics.output(false))];
    // SAFETY: the assertion gives every span its rows, and the statistics have two elements a row.
    unsafe { launch(x.gpu, "norm_backward", Grid::of(rows), &[], &arguments)? };
    sum_columns(rows, dy, Factor::Normalized(x, statistics.input()), d_scale)?;
    sum_columns(rows, dy, Factor::One, d_shift)
}
