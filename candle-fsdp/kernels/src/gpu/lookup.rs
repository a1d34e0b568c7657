use super::launch::{Grid, launch};
use super::{Result, Scratch, Span, SpanMut, pointwise};
use crate::Strided;

pub fn take_rows(rows: &[usize], width: usize, table: Span, out: SpanMut) -> Result {
    assert!(
        out.span.len == rows.len() * width && rows.iter().all(|row| (row + 1) * width <= table.len)
    );
    let indices =
        Scratch::of_indices(table.gpu, &rows.iter().map(|row| *row as i64).collect::<Vec<_>>())?;
    // SAFETY: the assertion bounds every row that is read or written.
    unsafe {
        launch(
            table.gpu,
            "take_rows",
            Grid::Rows { count: rows.len(), width },
            &[],
            &[&width, &indices.input().address, &table, &out],
        )
    }
}

/// The rows are sorted by their row of the table. So one block has all the terms of a table row, and adds
/// them in order.
pub fn spread_rows(
    rows: &[Option<usize>],
    width: usize,
    source: Span,
    mut table: SpanMut,
) -> Result {
    let len = table.span.len;
    assert!(
        source.len == rows.len() * width
            && rows.iter().flatten().all(|row| (row + 1) * width <= len)
    );
    pointwise::clear(table.slice(0..len))?;
    let mut moves: Vec<[i64; 2]> =
        rows.iter().zip(0..).filter_map(|(row, from)| Some([(*row)? as i64, from])).collect();
    moves.sort_unstable();
    let (indices, table) =
        (Scratch::of_indices(source.gpu, moves.as_flattened())?, SpanMut { add: true, ..table });
    // SAFETY: the assertion bounds every row that is read or written.
    unsafe {
        launch(
            source.gpu,
            "spread_rows",
            Grid::Rows { count: moves.len(), width },
            &[],
            &[&width, &indices.input().address, &source, &table],
        )
    }
}

pub fn copy_strided(runs: Strided, x: Span, out: SpanMut) -> Result {
    let Strided { count, width, strides: [from, to] } = runs;
    let len = count * width;
    assert!(len == 0 || (count - 1) * from + width <= x.len);
    assert!(len == 0 || (count - 1) * to + width <= out.span.len);
    let (grid, sizes) = (Grid::Elements(len), [width, from, to]);
    // SAFETY: the assertions bound the last run on both sides.
    unsafe { launch(x.gpu, "copy_strided", grid, &sizes, &[&width, &from, &to, &x, &out]) }
}
