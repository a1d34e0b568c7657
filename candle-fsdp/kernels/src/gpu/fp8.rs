use super::launch::{Argument, Grid, Packed, Scalars, launch};
use super::reduce::PIECE;
use super::{Result, Scratch, Span, SpanMut};
use crate::{Float, Fp8Run};

/// Runs of one form, one after another.
struct Runs<'a>(Fp8Run, Span<'a>);

impl Runs<'_> {
    fn count(&self) -> usize {
        let Self(run, words) = *self;
        assert!(words.float == Float::F32 && words.len.is_multiple_of(run.words()));
        words.len / run.words()
    }

    /// A vector must lie within one run, one scale's block, and the `given` elements of the other operand.
    fn divided(&self, given: usize) -> [usize; 3] {
        [self.0.len, self.0.block.min(self.0.len), given]
    }
}

impl Argument for Runs<'_> {
    fn push(&self, packed: &mut Packed) {
        let Self(run, words) = *self;
        run.format.fraction_bits().push(packed);
        [run.block, run.len, run.blocks(), run.words()].iter().for_each(|size| size.push(packed));
        words.address.push(packed);
    }
}

/// Finds the largest finite magnitude of each `block` in each part of `x`. Parts are `len` long. The
/// results of a part are consecutive in `out`, and start `stride` after those of the part before.
fn largest_finite(x: Span, [len, block, stride]: [usize; 3], out: SpanMut) -> Result {
    let (blocks, parts) = (len.div_ceil(block), out.span.len / stride);
    assert!(blocks <= stride);
    let grid = Grid::Rows { count: parts * blocks, width: block.min(len) };
    let arguments: [&dyn Argument; _] = [&len, &block, &blocks, &stride, &x.len, &x, &Scalars(out)];
    // SAFETY: the kernel stops at `x.len`, and writes within each of the strides that `out` has.
    unsafe { launch(x.gpu, "largest_finite", grid, &[len, x.len], &arguments) }
}

pub fn fp8_encode(run: Fp8Run, _unread: Option<usize>, x: Span, words: SpanMut) -> Result {
    let (runs, words) = (Runs(run, words.span), SpanMut { add: false, ..words });
    let parts = runs.count();
    assert!(x.len <= parts * run.len);
    if run.blocks() == 1 && run.len > PIECE {
        let pieces = run.len.div_ceil(PIECE);
        let mut partials = Scratch::new(x.gpu, Float::F32, parts * pieces)?;
        largest_finite(x, [run.len, PIECE, pieces], partials.output(false))?;
        largest_finite(partials.input(), [pieces, pieces, run.words()], words)?;
    } else {
        largest_finite(x, [run.len, run.block, run.words()], words)?;
    }
    let grid = Grid::Elements(parts * run.len);
    // SAFETY: the kernel stops at `x.len`, and `words` has that many whole runs.
    unsafe { launch(x.gpu, "fp8_encode", grid, &runs.divided(x.len), &[&runs, &x.len, &x]) }
}

pub fn fp8_decode(run: Fp8Run, words: Span, out: SpanMut) -> Result {
    let (runs, len) = (Runs(run, words), out.span.len);
    assert!(len <= runs.count() * run.len);
    // SAFETY: each element of `out` lies in one of the runs.
    unsafe {
        launch(words.gpu, "fp8_decode", Grid::Elements(len), &runs.divided(len), &[&runs, &out])
    }
}

pub fn fp8_sum(run: Fp8Run, own: usize, words: Span, exact: Span, out: SpanMut) -> Result {
    assert_eq!(out.span.len, run.len);
    let (runs, grid) = (Runs(run, words), Grid::Elements(run.len));
    let arguments: [&dyn Argument; _] = [&runs, &runs.count(), &own, &exact.len, &exact, &out];
    // SAFETY: the kernel stops at `exact.len`, and `out` is as long as each of the runs.
    unsafe { launch(words.gpu, "fp8_sum", grid, &runs.divided(exact.len), &arguments) }
}
