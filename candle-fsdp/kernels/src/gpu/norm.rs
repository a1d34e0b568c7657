use super::launch::{Grid, launch};
use super::reduce::{Factor, sum_columns};
use super::{Result, Scratch, Span, SpanMut};
use crate::{Float, Norm};

pub fn norm(
    Norm { rows, remove_mean, eps }: Norm,
    x: Span,
    scale: Span,
    shift: Span,
    y: SpanMut,
) -> Result {
    assert!([x.len, y.span.len] == [rows.count * rows.width; 2]);
    assert!(scale.len == rows.groups * rows.width && [0, scale.len].contains(&shift.len));
    // SAFETY: the assertions give every span its rows.
    unsafe {
        launch(
            x.gpu,
            "norm_forward",
            Grid::Rows(rows.count),
            &[&rows.width, &rows.per_group(), &remove_mean, &eps, &x, &scale, &shift, &y],
        )
    }
}

pub fn norm_backward(
    Norm { rows, remove_mean, eps }: Norm,
    x: Span,
    scale: Span,
    dy: Span,
    dx: SpanMut,
    d_scale: SpanMut,
    d_shift: SpanMut,
) -> Result {
    assert!(
        [x.len, dy.len, dx.span.len] == [rows.count * rows.width; 3]
            && scale.len == rows.groups * rows.width
    );
    let mut statistics = Scratch::new(x.gpu, Float::F32, 2 * rows.count)?;
    let (per_group, out) = (rows.per_group(), statistics.output(false));
    // SAFETY: the assertion gives every span its rows, and the statistics have two elements a row.
    unsafe {
        launch(
            x.gpu,
            "norm_backward",
            Grid::Rows(rows.count),
            &[&rows.width, &per_group, &remove_mean, &eps, &x, &scale, &dy, &dx, &out],
        )?
    };
    sum_columns(rows, dy, Factor::Normalized(x, statistics.input()), d_scale)?;
    sum_columns(rows, dy, Factor::One, d_shift)
}
