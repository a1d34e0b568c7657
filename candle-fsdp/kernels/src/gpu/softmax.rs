use super::launch::{Grid, launch};
use super::reduce::sum_rows;
use super::{Result, Scratch, Span, SpanMut};
use crate::{Float, Rows};

pub fn softmax(width: usize, x: Span, y: SpanMut) -> Result {
    assert_eq!(x.len, y.span.len);
    // SAFETY: both spans have the grid's rows.
    unsafe { launch(x.gpu, "softmax", Grid::Rows(Rows::of(x.len, width).count), &[&width, &x, &y]) }
}

pub fn softmax_backward(width: usize, y: Span, dy: Span, dx: SpanMut) -> Result {
    assert!([dy.len, dx.span.len] == [y.len; 2]);
    // SAFETY: all three spans have the grid's rows.
    unsafe {
        launch(
            y.gpu,
            "softmax_backward",
            Grid::Rows(Rows::of(y.len, width).count),
            &[&width, &y, &dy, &dx],
        )
    }
}

pub fn cross_entropy(targets: &[Option<usize>], logits: SpanMut, loss: SpanMut) -> Result {
    let (gpu, width) = (logits.span.gpu, logits.span.len / targets.len().max(1));
    assert!(targets.iter().flatten().all(|target| *target < width));
    let classes: Vec<i64> =
        targets.iter().map(|target| target.map_or(-1, |class| class as i64)).collect();
    let (classes, mut losses) =
        (Scratch::of_indices(gpu, &classes)?, Scratch::new(gpu, Float::F32, targets.len())?);
    let logits = SpanMut { add: false, ..logits };
    // SAFETY: there is a row of logits, a class within it and a loss for each target.
    unsafe {
        launch(
            gpu,
            "cross_entropy",
            Grid::Rows(targets.len()),
            &[&width, &classes.input(), &logits, &losses.output(false)],
        )?
    };
    sum_rows(losses.input(), loss)
}
