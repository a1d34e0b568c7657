//! The two ways to multiply a tile, written against traits so that a model can stand in for the CPU.

use super::{LANES, Line, SIDE, Square, Step, Sums};
use crate::cpu::isa::prefetch;

/// The instructions of AVX-512 that are used.
pub(crate) trait Vectors: Copy {
    type Register: Copy;
    fn splat(self, lane: u32) -> Self::Register;
    fn load(self, from: &Line) -> Self::Register;
    fn store(self, register: Self::Register, to: &mut Line);
    /// Puts an element of `even` and one of `odd` in each lane.
    fn pairs(self, even: &[u16; LANES], odd: &[u16; LANES]) -> Self::Register;
    /// Interleaves the lanes: `a[0], b[0], a[1], b[1]` and so on.
    fn zip(self, a: Self::Register, b: Self::Register) -> [Self::Register; 2];
    /// In each lane, `sum` plus the dot product of two pairs.
    fn dot(self, sum: Self::Register, a: Self::Register, b: Self::Register) -> Self::Register;

    /// The 32 floats of `a` and `b`, in that order, each rounded to the nearest bf16.
    fn round(self, a: Self::Register, b: Self::Register) -> Self::Register;
    /// [`Self::zip`] of 16-bit elements, which makes pairs of two rows.
    fn zip_halves(self, a: Self::Register, b: Self::Register) -> [Self::Register; 2];
    /// `a` in the lanes whose bit is set, and `b` in the others.
    fn select(self, lanes: u16, a: Self::Register, b: Self::Register) -> Self::Register;

    // The methods from here on take and return the bits of floats.
    fn add(self, a: Self::Register, b: Self::Register) -> Self::Register;
    fn subtract(self, a: Self::Register, b: Self::Register) -> Self::Register;
    fn multiply(self, a: Self::Register, b: Self::Register) -> Self::Register;
    /// The larger value in each lane, or `b` where either is NaN.
    fn max(self, a: Self::Register, b: Self::Register) -> Self::Register;
    /// `e^x` to one part in 10^5, for a result that is to become bf16. The result is zero below -69, as
    /// that of the scalar `exp` is.
    fn exp(self, x: Self::Register) -> Self::Register;

    #[inline(always)]
    fn float(self, value: f32) -> Self::Register {
        self.splat(value.to_bits())
    }
}

/// The instructions of AMX, on its eight registers.
pub(crate) trait Tiles {
    fn zero<const TO: usize>(&mut self);
    fn load<const TO: usize>(&mut self, from: &Square);
    /// A load that does not push other data out of the first-level cache.
    fn stream<const TO: usize>(&mut self, from: &Square);
    fn store<const FROM: usize>(&mut self, to: &mut Square);
    /// `SUM += A · B`, where `A` is `[row][pair]` and `B` is `[pair][column]`.
    fn dot<const SUM: usize, const A: usize, const B: usize>(&mut self);
    /// Prefetches a line, which need not be valid, into the second-level cache.
    fn prefetch(&self, line: *const Line);
}

pub(crate) struct Tile<'a> {
    pub left: &'a [Step],
    pub right: &'a [Step],
    /// How many rows are in use. The sums of later rows are not needed.
    pub rows: usize,
    /// How many tiles have used `left` before this one.
    pub panel: usize,
    /// Whether the sums start from zero, whatever they hold.
    pub is_first: bool,
}

impl<'a> Tile<'a> {
    #[inline(always)]
    pub fn whole(left: &'a [Step], right: &'a [Step], is_first: bool) -> Self {
        Self { left, right, rows: SIDE, panel: 0, is_first }
    }
}

pub(crate) trait MatrixUnit {
    /// `sums += left · right`.
    fn multiply(&mut self, tile: Tile, sums: &mut Sums);
}

pub(crate) struct ByDots<V>(pub V);

impl<V: Vectors> MatrixUnit for ByDots<V> {
    /// Takes eight rows at a time: their 16 sums hide the latency of two dot products a cycle.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    fn multiply(&mut self, tile: Tile, sums: &mut Sums) {
        const ROWS: usize = 8;
        let v = self.0;
        for start in (0..tile.rows).step_by(ROWS) {
            let (half, first) = (start / LANES % 2, start % LANES / ROWS * ROWS);
            let mut running = [[v.splat(0); 2]; ROWS];
            if !tile.is_first {
                for row in 0..ROWS {
                    for side in 0..2 {
                        running[row][side] = v.load(&sums[half][side].0[first + row]);
                    }
                }
            }
            for (left, right) in tile.left.iter().zip(tile.right) {
                let next = std::ptr::from_ref(right).wrapping_add(1).cast::<[Line; 2]>();
                for pair in 0..LANES {
                    let ahead = next.wrapping_add(pair).cast::<Line>();
                    prefetch(ahead);
                    prefetch(ahead.wrapping_add(1));
                    let b = [v.load(&right[0].0[pair]), v.load(&right[1].0[pair])];
                    for row in 0..ROWS {
                        let a = v.splat(left[half].0[first + row][pair]);
                        for side in 0..2 {
                            running[row][side] = v.dot(running[row][side], a, b[side]);
                        }
                    }
                }
            }
            for row in 0..ROWS {
                for side in 0..2 {
                    v.store(running[row][side], &mut sums[half][side].0[first + row]);
                }
            }
        }
    }
}

pub(crate) struct ByTiles<T>(pub T);

impl<T: Tiles> MatrixUnit for ByTiles<T> {
    /// Registers 0 to 3 are the sums, 4 and 5 the left operand, and 6 and 7 the right one. The CPU does not
    /// rename them, so each is loaded just before its first use, while the others multiply.
    #[inline(always)]
    fn multiply(&mut self, tile: Tile, sums: &mut Sums) {
        /// Eight tiles fetch the rows of the left operand that come next.
        const FETCHED_A_STEP: usize = size_of::<Step>() / size_of::<Line>() / 8;
        let t = &mut self.0;
        if tile.is_first {
            t.zero::<0>();
            t.zero::<1>();
            t.zero::<2>();
            t.zero::<3>();
        } else {
            t.load::<0>(&sums[0][0]);
            t.load::<1>(&sums[0][1]);
            t.load::<2>(&sums[1][0]);
            t.load::<3>(&sums[1][1]);
        }
        let next = tile.left.as_ptr_range().end.cast::<Line>();
        let mut ahead = next.wrapping_add(tile.panel * tile.left.len() * FETCHED_A_STEP);
        for (left, right) in tile.left.iter().zip(tile.right) {
            t.load::<4>(&left[0]);
            t.stream::<6>(&right[0]);
            t.dot::<0, 4, 6>();
            t.stream::<7>(&right[1]);
            t.dot::<1, 4, 7>();
            t.load::<5>(&left[1]);
            t.dot::<2, 5, 6>();
            t.dot::<3, 5, 7>();
            for _ in 0..FETCHED_A_STEP {
                t.prefetch(ahead);
                ahead = ahead.wrapping_add(1);
            }
        }
        t.store::<0>(&mut sums[0][0]);
        t.store::<1>(&mut sums[0][1]);
        t.store::<2>(&mut sums[1][0]);
        t.store::<3>(&mut sums[1][1]);
    }
}
