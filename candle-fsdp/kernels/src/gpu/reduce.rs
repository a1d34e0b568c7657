//! Sums in two stages, since atomic additions would land in a different order each run.

use super::launch::{Grid, launch};
use super::{Result, Scratch, Span, SpanMut};
use crate::{Float, Rows};

/// Rows that one thread adds up in the first stage of a column's sum.
const RUN: usize = 64;
/// Elements that one block adds up in the first stage of a whole sum.
pub(super) const PIECE: usize = 1 << 14;

/// What each term of a column's sum is multiplied by.
pub(super) enum Factor<'a> {
    One,
    Plain(Span<'a>),
    /// Normalized by each row's mean and inverse deviation, which the second span holds.
    Normalized(Span<'a>, Span<'a>),
}

/// For each group, the sum of its rows of `terms * factor`.
pub(super) fn sum_columns(rows: Rows, terms: Span, factor: Factor, out: SpanMut) -> Result {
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
        let sizes = [rows.width, per_group, per_group.div_ceil(runs), runs];
        let [width, per_group, run, runs] = &sizes;
        // SAFETY: `out` has a row for each run of each group, and the assertions cover the rest.
        unsafe {
            launch(
                terms.gpu,
                "sum_columns",
                Grid::Elements(out.span.len),
                &[width, per_group, run, runs, &terms, &factors, &statistics, &out],
            )
        }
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
    let pieces = x.len.div_ceil(PIECE);
    let mut partials = Scratch::new(x.gpu, Float::F32, pieces)?;
    // SAFETY: the kernel stops at `x.len`, and writes one element a piece.
    unsafe {
        launch(
            x.gpu,
            "sum_of_squares",
            Grid::Rows(pieces),
            &[&PIECE, &x.len, &x, &partials.output(false)],
        )?
    };
    sum_rows(partials.input(), out)
}
