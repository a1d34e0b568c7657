//! Packs a head into operands, and unpacks tiles of sums into rows. A *strip* is 32 tokens, or 32 of a
//! head's elements.

use std::ops::Range;

use bytemuck::Zeroable;

use crate::cpu::bf16::pack::{Operand, pack, transpose};
use crate::cpu::bf16::tile::Vectors;
use crate::cpu::bf16::{LANES, SIDE, Step, Sums, row_of};
use crate::cpu::matmul::Matrix;
use crate::cpu::parallel::cut;

/// A head, packed for products that sum over its elements.
pub(super) struct ByToken {
    steps: Vec<Step>,
    depth: usize,
}

impl ByToken {
    #[inline(always)]
    pub fn pack(vectors: impl Vectors, operand: Operand, head: Matrix) -> Self {
        let depth = head.columns.div_ceil(SIDE);
        let mut steps = bytemuck::zeroed_vec(head.rows.div_ceil(SIDE) * depth);
        pack(vectors, operand, if operand == Operand::Left { head } else { head.t() }, &mut steps);
        Self { steps, depth }
    }

    #[inline(always)]
    pub fn strip(&self, index: usize) -> &[Step] {
        &self.steps[index * self.depth..][..self.depth]
    }
}

/// A head, packed for products that sum over its tokens, a block of them at a time.
pub(super) struct ByElement {
    blocks: Vec<Vec<Step>>,
    strips: usize,
    strips_a_block: usize,
}

impl ByElement {
    #[inline(always)]
    pub fn pack(
        vectors: impl Vectors,
        operand: Operand,
        head: Matrix,
        strips_a_block: usize,
    ) -> Self {
        let (strips, mut blocks) = (head.columns.div_ceil(SIDE), Vec::new());
        for tokens in cut(0..head.rows, strips_a_block * SIDE) {
            let mut steps = bytemuck::zeroed_vec(strips * tokens.len().div_ceil(SIDE));
            let block = head.part(tokens, 0..head.columns);
            pack(
                vectors,
                operand,
                if operand == Operand::Left { block.t() } else { block },
                &mut steps,
            );
            blocks.push(steps);
        }
        Self { blocks, strips, strips_a_block }
    }

    /// A strip of elements, over strips of `tokens` that lie in one block.
    #[inline(always)]
    pub fn strip(&self, index: usize, tokens: Range<usize>) -> &[Step] {
        let block = &self.blocks[tokens.start / self.strips_a_block];
        &block[block.len() / self.strips * index + tokens.start % self.strips_a_block..]
            [..tokens.len()]
    }
}

#[inline(always)]
pub(super) fn load_row<V: Vectors>(v: V, tile: &Sums, row: usize) -> [V::Register; 2] {
    let [first, second] = &tile[row / LANES];
    [v.load(&first.0[row % LANES]), v.load(&second.0[row % LANES])]
}

#[inline(always)]
pub(super) fn store_row<V: Vectors>(v: V, halves: [V::Register; 2], tile: &mut Sums, row: usize) {
    v.store(halves[0], &mut tile[row / LANES][0].0[row % LANES]);
    v.store(halves[1], &mut tile[row / LANES][1].0[row % LANES]);
}

/// Stores two rounded rows of a tile as one pair along a right operand's depth.
#[inline(always)]
pub(super) fn store_pair<V: Vectors>(
    v: V,
    [even, odd]: [V::Register; 2],
    step: &mut Step,
    pair: usize,
) {
    let halves = v.zip_halves(even, odd);
    v.store(halves[0], &mut step[0].0[pair]);
    v.store(halves[1], &mut step[1].0[pair]);
}

/// A mask with a bit set for each of a row's first `count` columns.
#[inline(always)]
pub(super) fn first_columns(count: usize) -> u32 {
    ((1u64 << count.min(SIDE)) - 1) as u32
}

/// A row of scores times `factor`, and minus infinity in the columns that are not `seen`.
#[inline(always)]
pub(super) fn scale_and_mask<V: Vectors>(
    v: V,
    row: [V::Register; 2],
    factor: f32,
    seen: u32,
) -> [V::Register; 2] {
    let (factor, hidden) = (v.float(factor), v.float(f32::NEG_INFINITY));
    [
        v.select(seen as u16, v.multiply(row[0], factor), hidden),
        v.select((seen >> LANES) as u16, v.multiply(row[1], factor), hidden),
    ]
}

/// The sums of a head, as `[strip of tokens][strip of elements]`.
pub(super) struct HeadSums {
    tiles: Vec<Sums>,
    tokens: usize,
    size: usize,
}

impl HeadSums {
    pub fn zeros(tokens: usize, size: usize) -> Self {
        Self {
            tiles: vec![Sums::zeroed(); tokens.div_ceil(SIDE) * size.div_ceil(SIDE)],
            tokens,
            size,
        }
    }

    #[inline(always)]
    pub fn strip(&mut self, index: usize) -> &mut [Sums] {
        let across = self.size.div_ceil(SIDE);
        &mut self.tiles[index * across..][..across]
    }

    /// Transposes each tile, for sums whose columns are tokens.
    #[inline(always)]
    pub fn transposed(mut self, vectors: impl Vectors) -> Self {
        for tile in &mut self.tiles {
            for square in tile.as_flattened_mut() {
                transpose(vectors, square);
            }
            tile.as_flattened_mut().swap(1, 2);
        }
        self
    }

    /// Unpacks the sums into contiguous rows. The rows of each tile must be tokens.
    #[inline(always)]
    pub fn into_rows(mut self, factor: impl Fn(usize) -> f32) -> Vec<f32> {
        let mut rows: Vec<f32> = bytemuck::zeroed_vec(self.tokens * self.size);
        for (token, out) in rows.chunks_exact_mut(self.size).enumerate() {
            let (factor, row) = (factor(token), token % SIDE);
            for (out, tile) in out.chunks_mut(SIDE).zip(self.strip(token / SIDE)) {
                let sums: [f32; SIDE] = bytemuck::cast(row_of(tile, row));
                for (out, sum) in out.iter_mut().zip(sums) {
                    *out = sum * factor;
                }
            }
        }
        rows
    }
}
