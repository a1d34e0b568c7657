//! Rows picked by index, or at a stride.

use super::{Target, Values};
use crate::Strided;

pub fn take_rows(rows: &[usize], width: usize, table: Values, mut out: Target) {
    for row in rows {
        out.take_front(width).copy_from(table.slice(row * width..(row + 1) * width));
    }
}

pub fn spread_rows(rows: &[Option<usize>], width: usize, source: Values, mut table: Target) {
    table.start_adding();
    let span = |row: usize| row * width..(row + 1) * width;
    for (at, row) in rows.iter().enumerate() {
        if let Some(row) = row {
            table.slice(span(*row)).copy_from(source.slice(span(at)));
        }
    }
}

pub fn copy_strided(runs: Strided, x: Values, mut out: Target) {
    for run in (0..runs.count).filter(|_| runs.width > 0) {
        let [from, to] = runs.strides.map(|stride| run * stride..run * stride + runs.width);
        out.slice(to).copy_from(x.slice(from));
    }
}
