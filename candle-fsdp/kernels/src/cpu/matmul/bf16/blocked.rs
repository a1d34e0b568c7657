//! The loops that keep a cell's operands in the caches.

use std::ops::Range;

use super::{Cell, even_cut};
use crate::cpu::bf16::pack::{Operand, pack};
use crate::cpu::bf16::tile::{MatrixUnit, Tile, Vectors};
use crate::cpu::bf16::{Job, LANES, SIDE, Step, Sums, row_of};
use crate::cpu::{Target, math};

/// The widest block of the right operand, so that a row of tiles stays in the second-level cache.
const WIDEST: usize = 512;

impl Job for Cell<'_> {
    type Output = ();

    #[inline(always)]
    fn run(self, vectors: impl Vectors, unit: &mut impl MatrixUnit) {
        multiply(vectors, unit, self);
    }
}

/// Each element is one running sum along the depth, so no cut changes a bit of the result.
#[inline(always)]
fn multiply(vectors: impl Vectors, unit: &mut impl MatrixUnit, mut cell: Cell) {
    let Cell { a, b, blocks, .. } = cell;
    let (strips, panels) = (a.rows.div_ceil(SIDE), b.columns.div_ceil(SIDE));
    let most_steps = a.columns.min(blocks.depth).div_ceil(SIDE);
    let most_panels = (blocks.right / (most_steps * SIDE)).min(WIDEST) / SIDE;
    let mut left: Vec<Step> = bytemuck::zeroed_vec(strips * most_steps);
    let mut right: Vec<Step> = bytemuck::zeroed_vec(most_panels * most_steps);
    // With one block of depth, sums go from the cache to the output, and are not kept.
    let keeps_sums = a.columns > blocks.depth;
    let mut sums: Vec<Sums> =
        bytemuck::zeroed_vec(if keeps_sums { strips * panels } else { most_panels });

    for depth in even_cut(a.columns, blocks.depth, SIDE) {
        let steps = depth.len().div_ceil(SIDE);
        pack(vectors, Operand::Left, a.part(0..a.rows, depth.clone()), &mut left);
        for columns in even_cut(b.columns, most_panels * SIDE, SIDE) {
            pack(vectors, Operand::Right, b.part(depth.clone(), columns.clone()), &mut right);
            let panels = columns.len().div_ceil(SIDE);
            for (strip, rows) in cell.rows.chunks_mut(SIDE).enumerate() {
                let kept_at = columns.start / SIDE * strips + strip * panels;
                let sums = &mut sums[if keeps_sums { kept_at } else { 0 }..][..panels];
                for near in even_cut(steps, blocks.near_depth / SIDE, 1) {
                    let left = &left[strip * steps..][near.clone()];
                    for (panel, sums) in sums.iter_mut().enumerate() {
                        let right = &right[panel * steps..][near.clone()];
                        let is_first = depth.start == 0 && near.start == 0;
                        unit.multiply(
                            Tile { left, right, rows: rows.len(), panel, is_first },
                            sums,
                        );
                    }
                }
                if depth.end == a.columns {
                    write(sums, cell.bias, columns.clone(), rows);
                }
            }
        }
    }
}

/// Adds the bias to a row of tiles, and sets or adds the output, which rounds once.
#[inline(always)]
fn write(sums: &[Sums], bias: Option<&[f32]>, columns: Range<usize>, rows: &mut [Target]) {
    let mut lines = [[0; LANES]; WIDEST / LANES];
    for (row, out) in rows.iter_mut().enumerate() {
        for (lines, tile) in lines.as_chunks_mut::<2>().0.iter_mut().zip(sums) {
            *lines = row_of(tile, row);
        }
        let values = &mut bytemuck::cast_slice_mut::<_, f32>(&mut lines)[..columns.len()];
        if let Some(bias) = bias {
            math::add_to(values, &bias[columns.clone()]);
        }
        out.write(columns.start, values);
    }
}
