//! Copying a block of an operand into steps, padded with zeros.

use super::tile::Vectors;
use super::{LANES, SIDE, Square, Step};
use crate::cpu::Values;
use crate::cpu::isa::prefetch;
use crate::cpu::matmul::Matrix;
use crate::cpu::parallel::cut;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Operand {
    Left,
    Right,
}

/// Writes `[32 rows of the left operand, or columns of the right][step]`, reading in the order of memory.
#[inline(always)]
pub(crate) fn pack(vectors: impl Vectors, operand: Operand, block: Matrix, out: &mut [Step]) {
    let stored = if block.transposed { block.t() } else { block };
    let Values::Bf16(values) = stored.values else { panic!("only bf16 is packed in pairs") };
    let values: &[u16] = bytemuck::cast_slice(values);
    let has_pairs = (operand == Operand::Left) != block.transposed;
    let steps = if has_pairs { stored.columns } else { stored.rows }.div_ceil(SIDE);
    let mut padded = [0; SIDE * SIDE];
    for (down, rows) in cut(0..stored.rows, SIDE).enumerate() {
        for (across, columns) in cut(0..stored.columns, SIDE).enumerate() {
            let (mut source, mut stride) =
                (&values[rows.start * stored.stride + columns.start..], stored.stride);
            // The hardware does not follow short reads a whole row apart.
            for row in SIDE..2 * SIDE {
                prefetch(source.as_ptr().wrapping_add(row * stride));
            }
            if rows.len() < SIDE || columns.len() < SIDE {
                padded.fill(0);
                for (row, out) in padded.chunks_exact_mut(SIDE).take(rows.len()).enumerate() {
                    out[..columns.len()].copy_from_slice(&source[row * stride..][..columns.len()]);
                }
                (source, stride) = (&padded, SIDE);
            }
            let step =
                &mut out[if has_pairs { down * steps + across } else { across * steps + down }];
            if has_pairs {
                copy_rows(source, stride, step);
            } else {
                interleave_rows(vectors, source, stride, step);
            }
            if block.transposed {
                for square in step {
                    transpose(vectors, square);
                }
            }
        }
    }
}

/// Packs rows that run along the depth, whose neighbouring elements are pairs already.
#[inline(always)]
fn copy_rows(source: &[u16], stride: usize, step: &mut Step) {
    for (row, out) in bytemuck::cast_slice_mut::<_, [u16; SIDE]>(step).iter_mut().enumerate() {
        out.copy_from_slice(&source[row * stride..][..SIDE]);
    }
}

/// Packs rows that run across the depth, by interleaving each two into a row of pairs.
#[inline(always)]
fn interleave_rows(vectors: impl Vectors, source: &[u16], stride: usize, step: &mut Step) {
    for pair in 0..LANES {
        let (even, _) = source[2 * pair * stride..][..SIDE].as_chunks();
        let (odd, _) = source[(2 * pair + 1) * stride..][..SIDE].as_chunks();
        for (half, square) in step.iter_mut().enumerate() {
            vectors.store(vectors.pairs(&even[half], &odd[half]), &mut square.0[pair]);
        }
    }
}

/// Transposes a square. Each round rotates the eight bits of an element's index by one, so four rounds swap
/// its row and its column.
#[inline(always)]
pub(crate) fn transpose<V: Vectors>(vectors: V, square: &mut Square) {
    let mut rows = [vectors.splat(0); LANES];
    for (row, line) in rows.iter_mut().zip(&square.0) {
        *row = vectors.load(line);
    }
    for _ in 0..LANES.ilog2() {
        let before = rows;
        for (at, rows) in rows.as_chunks_mut().0.iter_mut().enumerate() {
            *rows = vectors.zip(before[at], before[at + LANES / 2]);
        }
    }
    for (row, line) in rows.iter().zip(&mut square.0) {
        vectors.store(*row, line);
    }
}
