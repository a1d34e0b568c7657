//! Cutting work into pieces and running them on rayon's threads.

use std::ops::Range;

use rayon::prelude::*;

use super::{Rows, Target, Values};

/// The elements in a piece: enough to be worth handing it to a thread.
pub(crate) const PIECE: usize = 1 << 16;

pub(crate) fn threads() -> usize {
    rayon::current_num_threads()
}

/// Maps in parallel and keeps the order. With one thread it stays on the caller's.
pub(crate) fn map<T: Send, R: Send>(
    pieces: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> R + Sync + Send,
) -> Vec<R> {
    let pieces: Vec<T> = pieces.into_iter().collect();
    if pieces.len() > 1 && threads() > 1 {
        pieces.into_par_iter().map(work).collect()
    } else {
        pieces.into_iter().map(work).collect()
    }
}

/// Cuts `range` into consecutive parts of at most `len`.
pub(crate) fn cut(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let (end, len) = (range.end, len.max(1));
    range.step_by(len).map(move |at| at..end.min(at + len))
}

impl Rows {
    pub(crate) fn group_of(self, row: usize) -> usize {
        row / self.per_group()
    }

    /// Cuts the rows into pieces, none of which crosses from one group to the next.
    pub(crate) fn pieces(self) -> impl Iterator<Item = Range<usize>> {
        let per_group = self.per_group();
        let per_piece = (PIECE / self.width.max(1)).max(16);
        (0..self.groups).flat_map(move |at| cut(at * per_group..(at + 1) * per_group, per_piece))
    }

    /// Runs `work` on each piece with that piece's rows of `out`.
    pub(crate) fn map<R: Send>(
        self,
        mut out: Target,
        work: impl Fn(Range<usize>, Target) -> R + Sync + Send,
    ) -> Vec<R> {
        assert_eq!(out.len(), self.count * self.width);
        let pieces = self.pieces().map(|rows| (out.take_front(rows.len() * self.width), rows));
        map(pieces, |(out, rows)| work(rows, out))
    }

    /// Adds up the pieces' rows of partial sums into one row for each group. An empty `out` means that the
    /// result is not wanted.
    pub(crate) fn total<'a>(self, partials: impl Iterator<Item = &'a Vec<f32>>, mut out: Target) {
        if out.is_empty() {
            return;
        }
        let mut totals = vec![0.; self.groups * self.width];
        for (rows, partial) in self.pieces().zip(partials) {
            let start = self.group_of(rows.start) * self.width;
            crate::cpu::math::add_to(&mut totals[start..start + self.width], partial);
        }
        out.copy_from(Values::F32(&totals));
    }
}
