//! The register tile: six rows of the product, one panel wide.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;

use super::pack::Panels;
use crate::cpu::isa::{Isa, Level, prefetch};
use crate::cpu::math;

pub(crate) const TILE_ROWS: usize = 6;
const WIDEST_PANEL: usize = 64;
const UNROLL: usize = 4;

/// The columns of a tile: with six rows, they fill three quarters of the vector registers.
pub(crate) fn panel_width(isa: Isa) -> usize {
    match isa.level() {
        #[cfg(target_arch = "x86_64")]
        Level::Avx512 => WIDEST_PANEL,
        _ => 16,
    }
}

/// The left operand in f32. Element `(row, k)` is at
/// `row / 6 * tile_step + row % 6 * row_step + k * depth_step`, and one of the last two steps is 1.
#[derive(Clone, Copy)]
pub(crate) struct Left<'a> {
    pub values: &'a [f32],
    pub depth: usize,
    pub tile_step: usize,
    pub row_step: usize,
    pub depth_step: usize,
}

impl<'a> Left<'a> {
    pub fn by_rows(values: &'a [f32], depth: usize, stride: usize) -> Self {
        Self { values, depth, tile_step: TILE_ROWS * stride, row_step: stride, depth_step: 1 }
    }

    pub fn by_columns(values: &'a [f32], depth: usize, stride: usize) -> Self {
        Self { values, depth, tile_step: TILE_ROWS, row_step: 1, depth_step: stride }
    }
}

/// A rectangle of the product, borrowed exclusively. Unlike a slice it can be split by columns.
pub(crate) struct Block<'a> {
    start: *mut f32,
    rows: usize,
    columns: usize,
    stride: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: a block is an exclusive borrow of its elements, as `&mut [f32]` is.
unsafe impl Send for Block<'_> {}

impl<'a> Block<'a> {
    pub fn new(values: &'a mut [f32], rows: usize, columns: usize, stride: usize) -> Self {
        assert!(columns <= stride && (rows == 0 || (rows - 1) * stride + columns <= values.len()));
        Self { start: values.as_mut_ptr(), rows, columns, stride, borrow: PhantomData }
    }

    pub fn part(&mut self, rows: Range<usize>, columns: Range<usize>) -> Block<'_> {
        self.alias(rows, columns)
    }

    #[inline(always)]
    pub fn row(&mut self, row: usize) -> &mut [f32] {
        assert!(row < self.rows);
        // SAFETY: the row is part of this block, which is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(row * self.stride), self.columns) }
    }

    /// Disjoint blocks of at most `height` by `width`, each with its rows and columns.
    pub fn grid(self, height: usize, width: usize) -> Vec<(Range<usize>, Range<usize>, Self)> {
        let mut cells = Vec::new();
        for rows in crate::cpu::parallel::cut(0..self.rows, height) {
            for columns in crate::cpu::parallel::cut(0..self.columns, width) {
                cells.push((rows.clone(), columns.clone(), self.alias(rows.clone(), columns)));
            }
        }
        cells
    }

    /// A second view of part of this block. Callers must not use it while an overlapping block is in use.
    fn alias(&self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && columns.end <= self.columns);
        Self {
            start: self.start.wrapping_add(rows.start * self.stride + columns.start),
            rows: rows.len(),
            columns: columns.len(),
            ..*self
        }
    }
}

/// What a product is added to.
#[derive(Clone, Copy)]
pub(crate) enum Base<'a> {
    Zero,
    Output,
    EveryRow(&'a [f32]),
}

/// `out = base + left * right`, using as many of `right`'s rows and columns as the others have.
pub(crate) fn multiply(left: Left, right: &Panels, base: Base, out: Block) {
    if out.rows == 0 || out.columns == 0 {
        return;
    }
    assert!((1..=right.depth()).contains(&left.depth) && out.columns <= right.columns());
    assert!(left.row_step == 1 || left.depth_step == 1);
    let row_start = |row: usize| row / TILE_ROWS * left.tile_step + row % TILE_ROWS * left.row_step;
    let last_rows = out.rows.saturating_sub(TILE_ROWS)..out.rows;
    let last_k = (left.depth - 1) * left.depth_step;
    assert!(last_rows.map(row_start).all(|start| start + last_k < left.values.len()));
    if let Base::EveryRow(row) = base {
        assert!(row.len() >= out.columns);
    }
    // SAFETY: the assertions above bound every access, and the panels were packed for an
    // instruction set that this CPU has.
    unsafe {
        match right.isa().level() {
            Level::Portable => tiles::<[f32; 4], 4>(left, right, base, out),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => x86::tiles_avx2(left, right, base, out),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => match right.width() {
                16 => x86::tiles_avx512::<1>(left, right, base, out),
                32 => x86::tiles_avx512::<2>(left, right, base, out),
                48 => x86::tiles_avx512::<3>(left, right, base, out),
                _ => x86::tiles_avx512::<4>(left, right, base, out),
            },
        }
    }
}

/// A register of floats. Every method needs the register's instruction set, and `load` and `store`
/// need `LEN` valid elements.
trait Vector: Copy {
    const LEN: usize;
    unsafe fn splat(value: f32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn store(self, to: *mut f32);
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn add_product(self, a: Self, b: Self) -> Self;
}

impl Vector for [f32; 4] {
    const LEN: usize = 4;
    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        [value; 4]
    }
    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller provides four elements.
        unsafe { from.cast::<Self>().read() }
    }
    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller provides four elements.
        unsafe { to.cast::<Self>().write(self) }
    }
    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        std::array::from_fn(|i| self[i] + other[i])
    }
    #[inline(always)]
    unsafe fn add_product(self, a: Self, b: Self) -> Self {
        // Without the instruction, a fused multiply-add is a call into the C library.
        let fused = cfg!(target_arch = "aarch64");
        std::array::from_fn(
            |i| if fused { a[i].mul_add(b[i], self[i]) } else { a[i] * b[i] + self[i] },
        )
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::{Base, Block, Left, Panels, Vector, tiles};

    macro_rules! vector {
        ($register:ty, $len:expr, $splat:ident, $load:ident, $store:ident, $add:ident, $fma:ident) => {
            // Each method is one intrinsic, whose conditions are the trait's.
            #[allow(unsafe_op_in_unsafe_fn)]
            impl Vector for $register {
                const LEN: usize = $len;
                #[inline(always)]
                unsafe fn splat(value: f32) -> Self {
                    $splat(value)
                }
                #[inline(always)]
                unsafe fn load(from: *const f32) -> Self {
                    $load(from)
                }
                #[inline(always)]
                unsafe fn store(self, to: *mut f32) {
                    $store(to, self)
                }
                #[inline(always)]
                unsafe fn add(self, other: Self) -> Self {
                    $add(self, other)
                }
                #[inline(always)]
                unsafe fn add_product(self, a: Self, b: Self) -> Self {
                    $fma(a, b, self)
                }
            }
        };
    }

    vector!(
        __m256,
        8,
        _mm256_set1_ps,
        _mm256_loadu_ps,
        _mm256_storeu_ps,
        _mm256_add_ps,
        _mm256_fmadd_ps
    );
    vector!(
        __m512,
        16,
        _mm512_set1_ps,
        _mm512_loadu_ps,
        _mm512_storeu_ps,
        _mm512_add_ps,
        _mm512_fmadd_ps
    );

    #[target_feature(enable = "avx2,fma")]
    pub(super) unsafe fn tiles_avx2(left: Left, right: &Panels, base: Base, out: Block) {
        // SAFETY: the caller checked the bounds, and this function has the register's features.
        unsafe { tiles::<__m256, 2>(left, right, base, out) }
    }

    #[target_feature(enable = "avx512f")]
    pub(super) unsafe fn tiles_avx512<const VECTORS: usize>(
        left: Left,
        right: &Panels,
        base: Base,
        out: Block,
    ) {
        // SAFETY: the caller checked the bounds, and this function has the register's features.
        unsafe { tiles::<__m512, VECTORS>(left, right, base, out) }
    }
}

/// Six rows of `left` stay in the first-level cache while the panels stream past from the second.
///
/// Needs the bounds that [`multiply`] checks, and panels `VECTORS` registers wide.
#[inline(always)]
unsafe fn tiles<V: Vector, const VECTORS: usize>(
    left: Left,
    right: &Panels,
    base: Base,
    out: Block,
) {
    // Naming the step that is 1 leaves constant offsets in the innermost loop, where there would be
    // a chain of additions as long as the products take.
    // SAFETY: `left` keeps its values, so the caller's bounds are passed on.
    unsafe {
        if left.depth_step == 1 {
            rows_of_tiles::<V, VECTORS>(Left { depth_step: 1, ..left }, right, base, out)
        } else {
            rows_of_tiles::<V, VECTORS>(Left { row_step: 1, ..left }, right, base, out)
        }
    }
}

#[inline(always)]
unsafe fn rows_of_tiles<V: Vector, const VECTORS: usize>(
    left: Left,
    right: &Panels,
    base: Base,
    out: Block,
) {
    let width = V::LEN * VECTORS;
    let panels = out.columns.div_ceil(width);
    let mut ragged = [0f32; TILE_ROWS * WIDEST_PANEL];
    let next = Prefetch::of(&left, panels, rounds(width));
    for row in (0..out.rows).step_by(TILE_ROWS) {
        let rows = TILE_ROWS.min(out.rows - row);
        let a = left.values.as_ptr().wrapping_add(row / TILE_ROWS * left.tile_step);
        for panel in 0..panels {
            let (b, column) = (right.panel(panel).as_ptr(), panel * width);
            let columns = width.min(out.columns - column);
            let c = out.start.wrapping_add(row * out.stride + column);
            let base = match base {
                Base::Zero => None,
                Base::Output => Some((c.cast_const(), out.stride)),
                Base::EveryRow(values) => Some((values[column..].as_ptr(), 0)),
            };
            let next = next.for_tile(a.wrapping_add(left.tile_step), panel * rounds(width));
            let whole = columns == width;
            let (base_of_tile, to) =
                if whole { (base, (c, out.stride)) } else { (None, (ragged.as_mut_ptr(), width)) };
            // SAFETY: `rows` rows of `a` exist, a panel is padded to its full width, and `to` and
            // `base_of_tile` have that width. A ragged tile touches only `columns` of the output.
            unsafe {
                match rows {
                    6 => tile::<V, 6, VECTORS>(&left, a, next, b, base_of_tile, to),
                    5 => tile::<V, 5, VECTORS>(&left, a, next, b, base_of_tile, to),
                    4 => tile::<V, 4, VECTORS>(&left, a, next, b, base_of_tile, to),
                    3 => tile::<V, 3, VECTORS>(&left, a, next, b, base_of_tile, to),
                    2 => tile::<V, 2, VECTORS>(&left, a, next, b, base_of_tile, to),
                    _ => tile::<V, 1, VECTORS>(&left, a, next, b, base_of_tile, to),
                }
                if !whole {
                    for (i, sums) in ragged.chunks_exact_mut(width).take(rows).enumerate() {
                        if let Some((base, step)) = base {
                            math::add_to(
                                sums,
                                std::slice::from_raw_parts(base.add(i * step), columns),
                            );
                        }
                        c.add(i * out.stride).copy_from_nonoverlapping(sums.as_ptr(), columns);
                    }
                }
            }
        }
    }
}

/// A core has few buffers for cache lines on their way, and the panel needs them too. So a wide tile prefetches
/// its output in rounds, a row at a time, where one burst would stall the products.
const fn rounds(width: usize) -> usize {
    if width > 16 { TILE_ROWS } else { 1 }
}

/// How the tiles of six rows prefetch the next six: each round takes one run of one row.
#[derive(Clone, Copy)]
struct Prefetch {
    start: *const f32,
    row_step: usize,
    run: usize,
    /// The passes of the unrolled loop in a round, and how far each moves along the run.
    passes: usize,
    bytes: usize,
}

impl Prefetch {
    #[inline(always)]
    fn of(left: &Left, panels: usize, rounds: usize) -> Self {
        // A packed strip is contiguous, and counts as six rows.
        let row_step = if left.depth_step == 1 { left.row_step } else { left.depth };
        let run = left.depth.div_ceil((panels * rounds).div_ceil(TILE_ROWS));
        let passes = left.depth / UNROLL / rounds;
        let bytes = (run * size_of::<f32>()).div_ceil(passes.max(1));
        Self { start: std::ptr::null(), row_step, run, passes, bytes }
    }

    /// For the tile that comes after `done` rounds. The runs go down the `rows`, and then along them.
    #[inline(always)]
    fn for_tile(self, rows: *const f32, done: usize) -> Self {
        let offset = done % TILE_ROWS * self.row_step + done / TILE_ROWS * self.run;
        Self { start: rows.wrapping_add(offset), ..self }
    }
}

/// Needs `ROWS` rows at `a`, laid out as `left` says, a panel at `b`, and `ROWS` full-width rows at
/// `base` and `to`, which are each a pointer and a stride. `next` may point anywhere.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn tile<V: Vector, const ROWS: usize, const VECTORS: usize>(
    left: &Left,
    mut a: *const f32,
    next: Prefetch,
    mut b: *const f32,
    base: Option<(*const f32, usize)>,
    (c, stride): (*mut f32, usize),
) {
    let width = V::LEN * VECTORS;
    // SAFETY: every access is within the rows, depth and width that the caller provides.
    unsafe {
        let mut sums = [[V::splat(0.); VECTORS]; ROWS];
        macro_rules! step {
            () => {
                let mut right = [V::splat(0.); VECTORS];
                for v in 0..VECTORS {
                    right[v] = V::load(b.add(v * V::LEN));
                }
                for row in 0..ROWS {
                    let value = V::splat(*a.add(row * left.row_step));
                    for v in 0..VECTORS {
                        sums[row][v] = sums[row][v].add_product(value, right[v]);
                    }
                }
                a = a.wrapping_add(left.depth_step);
                b = b.add(width);
            };
        }
        let rounds = rounds(width);
        // The barrier keeps the compiler from unrolling the rounds.
        for round in 0..std::hint::black_box(rounds) {
            for row in 0..TILE_ROWS / rounds {
                for column in (0..width).step_by(16) {
                    prefetch(c.wrapping_add((round + row) * stride + column));
                }
            }
            let mut ahead = next.start.wrapping_add(round * next.row_step);
            for _ in 0..next.passes {
                prefetch(ahead);
                ahead = ahead.wrapping_byte_add(next.bytes);
                for _ in 0..UNROLL {
                    step!();
                }
            }
        }
        for _ in 0..left.depth - rounds * next.passes * UNROLL {
            step!();
        }
        for row in 0..ROWS {
            for v in 0..VECTORS {
                let sum = match base {
                    Some((base, step)) => {
                        sums[row][v].add(V::load(base.add(row * step + v * V::LEN)))
                    }
                    None => sums[row][v],
                };
                sum.store(c.add(row * stride + v * V::LEN));
            }
        }
    }
}
