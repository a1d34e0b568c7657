//! Matrix multiplication in f32, of operands of any float type, transposed or not.
//!
//! The operands are copied block by block into the order that a register tile reads them in. That
//! copy also widens them, so bf16 costs no more than f32 and no whole operand is ever converted.
//! A left operand of f32 rows is read where it lies.

#[cfg(target_arch = "x86_64")]
mod bf16;
pub(crate) mod pack;
pub(crate) mod tile;
mod transpose;

use std::cell::RefCell;
use std::ops::Range;

use self::pack::{Panels, Strips};
use self::tile::{Base, Block, TILE_ROWS, multiply, panel_width};
use crate::Product;
#[cfg(target_arch = "x86_64")]
use crate::cpu::isa::Level;
use crate::cpu::parallel::{self, cut};
use crate::cpu::{Isa, Target, Values, ValuesMut};

/// A block of the left operand, `ROWS` by the depth of [`right_block`], stays in the third-level cache.
const ROWS: usize = 1536;
/// The fewest multiply-adds that are worth waking a thread for.
const WORK_PER_THREAD: usize = 1 << 21;

/// A view of a matrix.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a> {
    pub(crate) values: Values<'a>,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    /// The elements from one row to the next or, if the matrix is transposed, from one column to the next.
    pub(crate) stride: usize,
    pub(crate) transposed: bool,
}

impl<'a> Matrix<'a> {
    /// A row-major matrix.
    pub fn new(values: Values<'a>, rows: usize, columns: usize) -> Self {
        assert_eq!(values.len(), rows * columns);
        Self { values, rows, columns, stride: columns, transposed: false }
    }

    fn stored(values: Values<'a>, rows: usize, columns: usize, transposed: bool) -> Self {
        if transposed {
            Self::new(values, columns, rows).t()
        } else {
            Self::new(values, rows, columns)
        }
    }

    pub fn t(self) -> Self {
        Self { rows: self.columns, columns: self.rows, transposed: !self.transposed, ..self }
    }

    pub(crate) fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let start = match self.transposed {
            true => columns.start * self.stride + rows.start,
            false => rows.start * self.stride + columns.start,
        };
        let values = self.values.slice(start..self.values.len());
        Self { values, rows: rows.len(), columns: columns.len(), ..self }
    }

    /// [`Values::load`] of a row, in a loop over the rows of a matrix that is not transposed.
    #[inline(always)]
    pub(crate) fn load_row<'s>(self, row: usize, scratch: &'s mut [f32]) -> &'s [f32]
    where
        'a: 's,
    {
        self.values.prefetch((row + pack::AHEAD) * self.stride, self.columns);
        self.values.load(row * self.stride, scratch)
    }
}

pub fn matmul(product: Product, a: Values, b: Values, bias: Values, out: Target) {
    let (Product { sizes: [m, k, n], transposed }, bias) = (product, bias.floats());
    let (a, b) = (Matrix::stored(a, m, k, transposed[0]), Matrix::stored(b, k, n, transposed[1]));
    matmul_with(Isa::current(), a, b, Some(&*bias).filter(|bias| !bias.is_empty()), out);
}

pub fn matmuls(product: Product, count: usize, a: Values, b: Values, mut out: Target) {
    let [m, k, n] = product.sizes;
    parallel::map((0..count).map(|at| (at, out.take_front(m * n))), |(at, out)| {
        let (a, b) = (a.slice(at * m * k..(at + 1) * m * k), b.slice(at * k * n..(at + 1) * k * n));
        matmul(product, a, b, a.slice(0..0), out);
    });
}

fn matmul_with(isa: Isa, a: Matrix, b: Matrix, bias: Option<&[f32]>, mut out: Target) {
    let (m, k, n) = (a.rows, a.columns, b.columns);
    assert!(b.rows == k && out.len() == m * n && !(out.add && bias.is_some()));
    if out.is_empty() {
        return;
    }
    if k == 0 {
        out.start_adding();
        return bias.map_or((), |bias| (0..m).for_each(|row| out.write(row * n, bias)));
    }
    #[cfg(target_arch = "x86_64")]
    if super::bf16::takes(isa, &[a.values, b.values]) {
        return bf16::matmul(isa, a, b, bias, out);
    }
    let base = bias.map_or(Base::Zero, Base::EveryRow);
    if let ValuesMut::F32(values) = &mut out.values {
        let base = if out.add { Base::Output } else { base };
        return threaded(isa, a, b, base, Block::new(values, m, n, n));
    }
    // Partial sums are never rounded to a narrower output type.
    let mut sums = bytemuck::zeroed_vec(m.min(ROWS) * n);
    for rows in even_cut(m, ROWS, TILE_ROWS) {
        let sums = &mut sums[..rows.len() * n];
        threaded(isa, a.part(rows.clone(), 0..k), b, base, Block::new(sums, rows.len(), n, n));
        crate::cpu::pointwise::copy(Values::F32(sums), out.take_front(sums.len()));
    }
}

/// Cuts `len` into nearly equal parts of at most `limit`, in multiples of `unit`: a short last part would
/// cost as much packing as a long one.
pub(crate) fn even_cut(
    len: usize,
    limit: usize,
    unit: usize,
) -> impl Iterator<Item = Range<usize>> {
    cut(0..len, len.div_ceil(len.div_ceil(limit)).next_multiple_of(unit))
}

/// The size of a thread's cell of the output. A thread packs both operands for itself, so the squarest
/// cells cost least.
fn cell_size(m: usize, k: usize, n: usize) -> (usize, usize) {
    let threads = parallel::threads().min(m * k * n / WORK_PER_THREAD).max(1);
    (1..=threads)
        .filter(|down| threads.is_multiple_of(*down))
        .map(|down| (m.div_ceil(down), n.div_ceil(threads / down)))
        .min_by_key(|(height, width)| height + width)
        .unwrap_or((m, n))
}

fn threaded(isa: Isa, a: Matrix, b: Matrix, base: Base, out: Block) {
    let (k, (height, width)) = (a.columns, cell_size(a.rows, a.columns, b.columns));
    let cells =
        out.grid(height.next_multiple_of(TILE_ROWS), width.next_multiple_of(panel_width(isa)));
    parallel::map(cells, |(rows, columns, cell)| {
        let base = base.skip_columns(columns.start);
        blocked(isa, a.part(rows, 0..k), b.part(0..k, columns), base, cell);
    });
}

/// The depth and columns of a block of the right operand, which stays in the second-level cache. The
/// servers that have AVX-512 have a MiB or more of that cache.
fn right_block(isa: Isa) -> (usize, usize) {
    match isa.level() {
        #[cfg(target_arch = "x86_64")]
        Level::Avx512 => (576, 256),
        _ => (384, 192),
    }
}

fn blocked(isa: Isa, a: Matrix, b: Matrix, base: Base, mut out: Block) {
    thread_local! {
        static PACKED: RefCell<(Strips, Panels)> = RefCell::new((Strips::default(), Panels::new(Isa::current())));
    }
    let (most_depth, most_columns) = right_block(isa);
    PACKED.with_borrow_mut(|(strips, panels)| {
        if panels.isa() != isa {
            *panels = Panels::new(isa);
        }
        for rows in even_cut(a.rows, ROWS, TILE_ROWS) {
            for depth in even_cut(a.columns, most_depth, 16) {
                let left = strips.pack(a.part(rows.clone(), depth.clone()));
                for columns in even_cut(b.columns, most_columns, panel_width(isa)) {
                    panels.pack(b.part(depth.clone(), columns.clone()));
                    let base = if depth.start == 0 {
                        base.skip_columns(columns.start)
                    } else {
                        Base::Output
                    };
                    multiply(left, panels, base, out.part(rows.clone(), columns));
                }
            }
        }
    });
}

impl Base<'_> {
    fn skip_columns(self, columns: usize) -> Self {
        match self {
            Self::EveryRow(row) => Self::EveryRow(&row[columns..]),
            other => other,
        }
    }
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;
    use crate::testing::{assert_close, noise};

    fn naive(a: Matrix, b: Matrix, base: impl Fn(usize) -> f32) -> Vec<f64> {
        let at = |matrix: Matrix, i: usize, j: usize| {
            f64::from(matrix.part(i..i + 1, j..j + 1).values.load(0, &mut [0.])[0])
        };
        let element = |index: usize| {
            let (i, j) = (index / b.columns, index % b.columns);
            (0..a.columns).map(|k| at(a, i, k) * at(b, k, j)).sum::<f64>() + f64::from(base(index))
        };
        (0..a.rows * b.columns).map(element).collect()
    }

    #[test]
    fn every_instruction_set_agrees_with_a_naive_product() {
        let sizes = [
            (1, 1, 1),
            (7, 15, 3),
            (3, 0, 5),
            (0, 4, 2),
            (16, 9, 64),
            (11, 801, 37),
            (1550, 5, 17),
            (70, 300, 333),
        ];
        for (m, k, n) in sizes {
            let (a, bias, before) = (noise(m * k, 1), noise(n, 3), noise(m * n, 4));
            let b: Vec<bf16> = noise(k * n, 2).into_iter().map(bf16::from_f32).collect();
            for form in 0..4 {
                let a = Matrix::stored(Values::F32(&a), m, k, form & 1 == 1);
                let b = Matrix::stored(Values::Bf16(&b), k, n, form & 2 == 2);
                let (biased, added) =
                    (naive(a, b, |at| bias[at % n]), naive(a, b, |at| before[at]));
                for isa in Isa::supported() {
                    let case = format!("{} {m}x{k}x{n} form {form}", isa.name());
                    let mut out = vec![f32::NAN; m * n];
                    matmul_with(isa, a, b, Some(&bias), Target::set(&mut out));
                    assert_close(&out, &biased, 1e-4, &case);

                    out.copy_from_slice(&before);
                    matmul_with(isa, a, b, None, Target::new(ValuesMut::F32(&mut out), true));
                    assert_close(&out, &added, 1e-4, &case);

                    let mut narrow = vec![bf16::NAN; m * n];
                    matmul_with(
                        isa,
                        a,
                        b,
                        Some(&bias),
                        Target::new(ValuesMut::Bf16(&mut narrow), false),
                    );
                    matmul_with(isa, a, b, Some(&bias), Target::set(&mut out));
                    assert!(
                        narrow.iter().zip(&out).all(|(got, sum)| *got == bf16::from_f32(*sum)),
                        "{case}"
                    );
                }
            }
        }
    }
}
