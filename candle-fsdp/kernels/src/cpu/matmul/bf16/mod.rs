//! The matmul of two bf16 matrices on a matrix unit, cut into cells for the threads.

mod blocked;
#[cfg(test)]
mod tests;

use super::{Matrix, cell_size, even_cut};
use crate::cpu::bf16::{Machine, SIDE};
use crate::cpu::isa::Bf16Unit;
use crate::cpu::{Isa, Target, parallel};

/// The most that each loop takes at a time, in multiples of [`SIDE`].
#[derive(Clone, Copy)]
struct Blocks {
    /// A block of the left operand, `rows` by `depth`, stays in the third-level cache.
    rows: usize,
    /// The depth of a block. It is long, since AMX multiplies faster than partial sums come from the
    /// third-level cache.
    depth: usize,
    /// The elements of a block of the right operand: half the second-level cache.
    right: usize,
    /// A tile's rows of the left operand, this deep, stay in the first-level cache.
    near_depth: usize,
    /// The columns of a block. With `rows`, this bounds the memory of the partial sums.
    columns: usize,
}

impl Blocks {
    fn of(unit: Bf16Unit) -> Self {
        let right = match unit {
            Bf16Unit::Dots => 256 << 10,
            Bf16Unit::Tiles => 512 << 10,
        };
        Self { rows: 1536, depth: 1536, right, near_depth: 512, columns: 3072 }
    }
}

/// A rectangle of the product, which one thread computes.
struct Cell<'a> {
    a: Matrix<'a>,
    b: Matrix<'a>,
    bias: Option<&'a [f32]>,
    rows: Vec<Target<'a>>,
    blocks: Blocks,
}

/// Multiplies operands that the matrix unit takes. No size may be zero.
pub(super) fn matmul(isa: Isa, a: Matrix, b: Matrix, bias: Option<&[f32]>, out: Target) {
    let blocks = Blocks::of(isa.bf16_unit().expect("the set has a bf16 unit"));
    parallel::map(cells(blocks, a, b, bias, out), |cell| isa.run(cell));
}

fn cells<'a>(
    blocks: Blocks,
    a: Matrix<'a>,
    b: Matrix<'a>,
    bias: Option<&'a [f32]>,
    mut out: Target<'a>,
) -> Vec<Cell<'a>> {
    let (m, k, n) = (a.rows, a.columns, b.columns);
    let (height, width) = cell_size(m, k, n);
    // Each thread's share is cut alike, so that each gets as many cells.
    let within = |share: usize, limit: usize| share.div_ceil(share.div_ceil(limit));
    let across: Vec<_> = even_cut(n, within(width, blocks.columns), SIDE).collect();
    let mut cells = Vec::new();
    for rows in even_cut(m, within(height, blocks.rows), SIDE) {
        let first = cells.len();
        cells.extend(across.iter().map(|columns| Cell {
            a: a.part(rows.clone(), 0..k),
            b: b.part(0..k, columns.clone()),
            bias: bias.map(|bias| &bias[columns.clone()]),
            rows: Vec::with_capacity(rows.len()),
            blocks,
        }));
        for _ in rows {
            for cell in &mut cells[first..] {
                cell.rows.push(out.take_front(cell.b.columns));
            }
        }
    }
    cells
}
