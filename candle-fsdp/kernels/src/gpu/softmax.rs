use super::launch::{Argument, Grid, Scalars, launch};
use super::reduce::sum_all;
use super::{Result, Scratch, Span, SpanMut};
use crate::{Float, LogitScale, Rows};

pub fn softmax(width: usize, x: Span, y: SpanMut) -> Result {
    assert_eq!(x.len, y.span.len);
    // SAFETY: both spans have the grid's rows.
    unsafe { launch(x.gpu, "softmax", Grid::of(Rows::of(x.len, width)), &[], &[&width, &x, &y]) }
}

pub fn softmax_backward(width: usize, y: Span, dy: Span, dx: SpanMut) -> Result {
    assert!([dy.len, dx.span.len] == [y.len; 2]);
    let grid = Grid::of(Rows::of(y.len, width));
    // SAFETY: all three spans have the grid's rows.
    unsafe { launch(y.gpu, "softmax_backward", grid, &[], &[&width, &y, &dy, &dx]) }
}

pub fn cross_entropy(
    targets: &[Option<usize>],
    scale: LogitScale,
    logits: SpanMut,
    loss: SpanMut,
) -> Result {
    let (gpu, count) = (logits.span.gpu, targets.len());
    let width = logits.span.len / count.max(1);
    assert!(targets.iter().flatten().all(|target| *target < width));
    let classes: Vec<i64> =
        targets.iter().map(|target| target.map_or(-1, |class| class as i64)).collect();
    let (classes, mut losses) =
        (Scratch::of_indices(gpu, &classes)?, Scratch::new(gpu, Float::F32, count)?);
    let logits = SpanMut { add: false, ..logits };
    let arguments: [&dyn Argument; _] = [
        &width,
        &scale.factor,
        &scale.cap.unwrap_or(0.),
        &classes.input().address,
        &logits,
        &Scalars(losses.output(false)),
    ];
    // SAFETY: there is a row of logits, a class within it and a loss for each target.
    unsafe { launch(gpu, "cross_entropy", Grid::Rows { count, width }, &[], &arguments)? };
    sum_all(losses.input(), false, loss)
}
