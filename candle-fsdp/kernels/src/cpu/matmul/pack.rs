//! Copying blocks of the operands into the order that the tile reads them in, widened to f32.

use super::Matrix;
use super::tile::{Left, TILE_ROWS, panel_width};
use super::transpose::{SIDE, transpose_rows};
use crate::cpu::Values;
use crate::cpu::isa::{Isa, vectorized};
use crate::cpu::parallel::cut;

/// How many rows ahead to prefetch: the hardware does not follow short reads a whole row apart.
pub(crate) const AHEAD: usize = 8;

/// How many rows of a transposed left operand are packed together: whole strips, from whole cache lines.
const AT_ONCE: usize = 48;

/// Reusable memory that starts on a cache line.
#[derive(Default)]
pub(crate) struct Aligned(Vec<f32>);

impl Aligned {
    pub fn resized(&mut self, len: usize) -> &mut [f32] {
        if self.0.len() < len + 16 {
            self.0 = bytemuck::zeroed_vec(len + 16);
        }
        let start = self.0.as_ptr().align_offset(64);
        &mut self.0[start..start + len]
    }

    fn values(&self) -> &[f32] {
        &self.0[self.0.as_ptr().align_offset(64)..]
    }
}

/// A block of the right operand as `[panel][depth][panel width]`, the last panel padded with zeros.
pub(crate) struct Panels {
    isa: Isa,
    memory: Aligned,
    widened: Aligned,
    depth: usize,
    columns: usize,
    width: usize,
}

impl Panels {
    pub fn new(isa: Isa) -> Self {
        let (memory, widened) = Default::default();
        Self { isa, memory, widened, depth: 0, columns: 0, width: panel_width(isa) }
    }

    pub fn isa(&self) -> Isa {
        self.isa
    }

    pub fn depth(&self) -> usize {
        self.depth
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    pub fn width(&self) -> usize {
        self.width
    }

    /// `columns` rounded up to whole panels, which cost the tile no more and are stored faster.
    pub fn whole(&self, columns: usize) -> usize {
        columns.next_multiple_of(self.width).min(self.columns)
    }

    /// The width of a panel and the memory of all, for a caller that fills them itself. `columns` is a multiple
    /// of 16, up to 64. Fewer columns than the usual width make one narrower panel, so none is padded.
    pub fn unfilled(&mut self, depth: usize, columns: usize) -> (usize, &mut [f32]) {
        assert!([16, 32, 48, 64].contains(&columns));
        (self.depth, self.columns, self.width) =
            (depth, columns, columns.min(panel_width(self.isa)));
        (self.width, self.memory.resized(depth * columns))
    }

    #[inline(always)]
    pub fn panel(&self, index: usize) -> &[f32] {
        let len = self.depth * self.width;
        &self.memory.values()[index * len..][..len]
    }

    pub fn pack(&mut self, block: Matrix) {
        let (isa, width) = (self.isa, panel_width(self.isa));
        (self.depth, self.columns, self.width) = (block.rows, block.columns, width);
        let out = self.memory.resized(block.rows * block.columns.next_multiple_of(width));
        if !block.columns.is_multiple_of(width) {
            out[block.columns / width * width * block.rows..].fill(0.);
        }
        let widened = self.widened.resized((SIDE * block.rows).max(block.columns));
        vectorized(
            #[inline(always)]
            || match block.transposed {
                true => pack_columns(isa, block, width, widened, out),
                false => pack_rows(block, width, widened, out),
            },
        );
    }
}

#[inline(always)]
fn pack_rows(block: Matrix, width: usize, widened: &mut [f32], out: &mut [f32]) {
    for k in 0..block.rows {
        block.values.prefetch((k + AHEAD) * block.stride, block.columns);
        let row = block.values.load(k * block.stride, &mut widened[..block.columns]);
        let (lines, rest) = row.as_chunks::<16>();
        // `width` is a power of two, and this loop is too short to afford a division.
        let place = |column: usize| {
            (column & !(width - 1)) * block.rows + k * width + (column & (width - 1))
        };
        for (index, line) in lines.iter().enumerate() {
            out[place(index * 16)..][..16].copy_from_slice(line);
        }
        if !rest.is_empty() {
            out[place(lines.len() * 16)..][..rest.len()].copy_from_slice(rest);
        }
    }
}

#[inline(always)]
fn pack_columns(isa: Isa, block: Matrix, width: usize, widened: &mut [f32], out: &mut [f32]) {
    let depth = block.rows;
    for columns in cut(0..block.columns, SIDE) {
        let out = &mut out[columns.start / width * width * depth + columns.start % width..];
        let mut sources: [&[f32]; SIDE] = [&[]; SIDE];
        for (at, scratch) in widened.chunks_exact_mut(depth).take(columns.len()).enumerate() {
            let column = columns.start + at;
            block.values.prefetch((column + AHEAD) * block.stride, depth);
            sources[at] = block.values.load(column * block.stride, scratch);
        }
        transpose_rows(isa, &sources[..columns.len()], out, width);
    }
}

/// A block of the left operand, six rows at a time.
#[derive(Default)]
pub(crate) struct Strips {
    memory: Aligned,
    widened: Aligned,
}

impl Strips {
    pub fn pack<'a>(&'a mut self, block: Matrix<'a>) -> Left<'a> {
        let depth = block.columns;
        // Rows of f32 are read in place: the tile fetches them while it computes, whereas a copy would have
        // to wait for them.
        if let (Values::F32(values), false) = (block.values, block.transposed) {
            return Left::by_rows(values, depth, block.stride);
        }
        let out = self.memory.resized(block.rows.next_multiple_of(TILE_ROWS) * depth);
        if !block.transposed {
            vectorized(
                #[inline(always)]
                || {
                    for (row, out) in out.chunks_exact_mut(depth).take(block.rows).enumerate() {
                        block.values.prefetch((row + 2) * block.stride, depth);
                        block.values.widen(row * block.stride, out);
                    }
                },
            );
            return Left::by_rows(out, depth, depth);
        }
        let widened = self.widened.resized(AT_ONCE);
        vectorized(
            #[inline(always)]
            || interleave(block, widened, out),
        );
        Left { tile_step: TILE_ROWS * depth, ..Left::by_columns(out, depth, TILE_ROWS) }
    }
}

/// Writes `[strip][depth][6]`, a few strips at a time, so that the stores are few and sequential streams.
#[inline(always)]
fn interleave(block: Matrix, widened: &mut [f32], out: &mut [f32]) {
    let depth = block.columns;
    for (rows, out) in cut(0..block.rows, AT_ONCE).zip(out.chunks_mut(AT_ONCE * depth)) {
        let (out, _) = out.as_chunks_mut::<TILE_ROWS>();
        for k in 0..depth {
            block.values.prefetch((k + AHEAD) * block.stride + rows.start, rows.len());
            let source =
                block.values.load(k * block.stride + rows.start, &mut widened[..rows.len()]);
            let (strips, rest) = source.as_chunks::<TILE_ROWS>();
            for (strip, values) in strips.iter().enumerate() {
                out[strip * depth + k] = *values;
            }
            if !rest.is_empty() {
                out[strips.len() * depth + k][..rest.len()].copy_from_slice(rest);
            }
        }
    }
}
