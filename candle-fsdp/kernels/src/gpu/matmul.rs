//! Matrix products, in the form that cuBLAS takes.

use super::{Result, Scratch, Span, SpanMut, pointwise};
use crate::{Float, Product, Rows};

/// `c = alpha * a * b`, or `c += …`, for `batch` matrices each. Sums are taken in f32.
///
/// `a` and `b` have one type, and `c` has that or f32. No size is zero, and `c` is not transposed.
#[derive(Clone, Copy, Debug)]
pub struct Gemm {
    pub batch: usize,
    /// `a` is `m` by `k`, and `b` is `k` by `n`.
    pub sizes: [usize; 3],
    pub alpha: f32,
    pub add: bool,
    pub operands: [Operand; 3],
}

/// Row-major matrices, or their transposes. Strides count elements.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub address: u64,
    pub float: Float,
    pub stride: usize,
    pub batch_stride: usize,
    pub transposed: bool,
}

/// An operand with its span, so that its bounds can be checked.
#[derive(Clone, Copy)]
pub(super) struct Matrices<'a> {
    pub span: Span<'a>,
    pub stride: usize,
    pub batch_stride: usize,
    pub transposed: bool,
}

impl<'a> Matrices<'a> {
    pub fn new(span: Span<'a>, stride: usize, batch_stride: usize) -> Self {
        Self { span, stride, batch_stride, transposed: false }
    }

    pub fn t(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    fn checked(self, batch: usize, rows: usize, columns: usize) -> Operand {
        let Self { span, stride, batch_stride, transposed } = self;
        let (lines, len) = if transposed { (columns, rows) } else { (rows, columns) };
        assert!(
            len <= stride && (batch - 1) * batch_stride + (lines - 1) * stride + len <= span.len
        );
        Operand { address: span.address, float: span.float, stride, batch_stride, transposed }
    }
}

/// Checks that each operand lies within its span.
fn checked(
    batch: usize,
    sizes: [usize; 3],
    alpha: f32,
    [a, b, c]: [Matrices; 3],
    add: bool,
) -> Gemm {
    let [m, k, n] = sizes;
    assert!(a.span.float == b.span.float && [a.span.float, Float::F32].contains(&c.span.float));
    let operands = [a.checked(batch, m, k), b.checked(batch, k, n), c.checked(batch, m, n)];
    Gemm { batch, sizes, alpha, add, operands }
}

/// `c` must come from a [`SpanMut`].
pub(super) fn gemm(
    batch: usize,
    sizes: [usize; 3],
    alpha: f32,
    matrices @ [.., c]: [Matrices; 3],
    add: bool,
) -> Result {
    // SAFETY: each operand is checked to lie within a span that is borrowed on this stream.
    unsafe { c.span.gpu.gemm(checked(batch, sizes, alpha, matrices, add)) }
}

/// The operands and the result of a product, or of many that lie one after another.
fn laid_out(
    Product { sizes: [m, k, n], transposed }: Product,
    [a, b, c]: [Span; 3],
) -> [Matrices; 3] {
    let stored = |span, rows: usize, columns, transposed| match transposed {
        true => Matrices::new(span, rows, rows * columns).t(),
        false => Matrices::new(span, columns, rows * columns),
    };
    [stored(a, m, k, transposed[0]), stored(b, k, n, transposed[1]), stored(c, m, n, false)]
}

pub fn matmuls(product: Product, count: usize, a: Span, b: Span, out: SpanMut) -> Result {
    if count == 0 || product.sizes.contains(&0) {
        return pointwise::clear(out);
    }
    let a = Scratch::converted(a, b.float)?;
    gemm(count, product.sizes, 1., laid_out(product, [a.input(), b, out.span]), out.add)
}

/// `a` is converted to the type of `b`, which is a layer's weight or its input.
pub fn matmul(product: Product, a: Span, b: Span, bias: Span, mut out: SpanMut) -> Result {
    let Product { sizes: sizes @ [m, k, n], .. } = product;
    assert!(out.span.len == m * n && (bias.len == 0 || bias.len == n && !out.add));
    if ![b.float, Float::F32].contains(&out.span.float) {
        let mut sums = Scratch::new(b.gpu, Float::F32, m * n)?;
        matmul(product, a, b, bias, sums.output(false))?;
        return pointwise::copy(sums.input(), out);
    }
    let a = Scratch::converted(a, b.float)?;
    let matrices = laid_out(product, [a.input(), b, out.span]);
    if bias.len > 0 {
        // cuBLASLt's epilogue is dependable only with one dtype throughout, and for matrices, not vectors.
        if b.float == out.span.float && m > 0 && k.min(n) > 1 {
            let (bias, gemm) =
                (Scratch::converted(bias, b.float)?, checked(1, sizes, 1., matrices, false));
            // SAFETY: the operands are checked, and the bias has an element for each column.
            if unsafe { b.gpu.gemm_with_bias(gemm, bias.input().address)? } {
                return Ok(());
            }
        }
        let (rows, none) = (Rows { count: m, width: n, groups: 1 }, bias.slice(0..0));
        pointwise::gated_add(rows, none, none, bias, out.slice(0..m * n))?;
        out.add = true;
    }
    if sizes.contains(&0) {
        return pointwise::clear(out);
    }
    gemm(1, sizes, 1., matrices, out.add)
}
