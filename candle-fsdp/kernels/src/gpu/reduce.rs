//! Sums in stages, since atomic additions would land in a different order each run.

use super::launch::{Argument, Grid, Scalars, launch};
use super::{Result, Scratch, Span, SpanMut};
use crate::{Float, Rows};

/// How many rows one thread adds up in a stage of a column's sum.
const RUN: usize = 64;
/// How many elements one block takes in a stage of a reduction to one number.
pub(super) const PIECE: usize = 1 << 14;

/// What each term of a column's sum is multiplied by.
pub(super) enum Factor<'a> {
    One,
    Plain(Span<'a>),
    /// The first span, normalized by each row's mean and inverse deviation, which the second span holds.
    Normalized(Span<'a>, Span<'a>),
}

/// For each group, the sum of its rows of `terms * factor`. An empty `out` means that the result is not
/// wanted.
pub(super) fn sum_columns(rows: Rows, terms: Span, factor: Factor, out: SpanMut) -> Result {
    if out.span.len == 0 {
        return Ok(());
    }
    let (none, per_group) = (terms.slice(0..0), rows.per_group());
    let (factors, statistics) = match factor {
        Factor::One => (none, none),
        Factor::Plain(factors) => (factors, none),
        Factor::Normalized(factors, statistics) => (factors, statistics),
    };
    assert!(terms.len == rows.count * rows.width && [0, terms.len].contains(&factors.len));
    assert!(
        out.span.len == rows.groups * rows.width && [0, 2 * rows.count].contains(&statistics.len)
    );
    let stage = |runs: usize, out: SpanMut| {
        let (run, statistics) = (per_group.div_ceil(runs), Scalars(statistics));
        let arguments: [&dyn Argument; _] =
            [&rows.width, &per_group, &run, &runs, &terms, &factors, &statistics, &out];
        let grid = Grid::Elements(out.span.len);
        // SAFETY: `out` has a row for each run of each group, and the assertions cover the rest.
        unsafe { launch(terms.gpu, "sum_columns", grid, &[rows.width], &arguments) }
    };
    if per_group <= RUN {
        return stage(1, out);
    }
    let runs = per_group.div_ceil(RUN);
    let mut partials = Scratch::new(terms.gpu, Float::F32, runs * out.span.len)?;
    stage(runs, partials.output(false))?;
    sum_columns(Rows { count: rows.groups * runs, ..rows }, partials.input(), Factor::One, out)
}

pub fn sum_rows(x: Span, out: SpanMut) -> Result {
    sum_columns(Rows::of(x.len, out.span.len), x, Factor::One, out)
}

pub fn sum_of_squares(x: Span, out: SpanMut) -> Result {
    sum_all(x, true, out)
}

/// The sum of `x`, or of its squares, into one element.
pub(super) fn sum_all(x: Span, of_squares: bool, out: SpanMut) -> Result {
    assert_eq!(out.span.len, 1);
    let stage = |out: SpanMut| {
        let grid = Grid::Rows { count: out.span.len, width: PIECE.min(x.len) };
        let arguments: [&dyn Argument; _] = [&PIECE, &x.len, &of_squares, &x, &Scalars(out)];
        // SAFETY: the kernel stops at `x.len`, and writes one element a piece.
        unsafe { launch(x.gpu, "sum_pieces", grid, &[x.len], &arguments) }
    };
    if x.len <= PIECE {
        return stage(out);
    }
    let mut partials = Scratch::new(x.gpu, Float::F32, x.len.div_ceil(PIECE))?;
    stage(partials.output(false))?;
    sum_all(partials.input(), false, out)
}
