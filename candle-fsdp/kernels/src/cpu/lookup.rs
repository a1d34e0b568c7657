//! Rows picked by index.

use super::{Target, Values};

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
