//! Products of two bf16 operands on AVX-512 BF16 or AMX, summed in f32.
//!
//! Both multiply *pairs*: two neighbours along the depth, in one 32-bit lane. So they share the
//! packing and the loops of matmul and attention, and differ only in the tile.

#[cfg(test)]
pub(crate) mod model;
pub(crate) mod pack;
pub(crate) mod tile;
mod x86;

use bytemuck::{Pod, Zeroable};

use self::tile::{MatrixUnit, Vectors};
pub(crate) use self::x86::enable_amx;
use crate::cpu::{Isa, Values};

/// The 32-bit lanes of a vector register, and of a row of an AMX register.
pub(crate) const LANES: usize = 16;
/// The rows and the columns of a tile, and the depth of a step.
pub(crate) const SIDE: usize = 2 * LANES;

/// One register's lanes, which hold pairs of bf16 or the bits of f32 sums.
pub(crate) type Line = [u32; LANES];

/// What an AMX register holds.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Square(pub [Line; LANES]);

/// One step of 32 along the depth. It holds 32 rows of the left operand as `[half][row][pair]`, or 32
/// columns of the right one as `[half][pair][column]`.
pub(crate) type Step = [Square; 2];

/// A tile of the product, as `[half of the rows][half of the columns][row][column]`.
pub(crate) type Sums = [[Square; 2]; 2];

#[inline(always)]
pub(crate) fn row_of(tile: &Sums, row: usize) -> [Line; 2] {
    let [first, second] = &tile[row / LANES];
    [first.0[row % LANES], second.0[row % LANES]]
}

/// One thread's work. `run`, and what it calls, must be `#[inline(always)]`, to be compiled for the matrix
/// unit's instructions.
pub(crate) trait Job {
    type Output;
    fn run(self, vectors: impl Vectors, unit: &mut impl MatrixUnit) -> Self::Output;
}

/// An [`Isa`] with a matrix unit or, in tests, a model of one.
pub(crate) trait Machine: Copy + Sync {
    fn run<J: Job>(self, job: J) -> J::Output;
}

pub(crate) fn takes(isa: Isa, operands: &[Values]) -> bool {
    isa.bf16_unit().is_some() && operands.iter().all(|values| matches!(values, Values::Bf16(_)))
}
