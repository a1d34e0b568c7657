use super::launch::{Argument, Grid, launch};
use super::{Result, Scratch, Span, SpanMut};
use crate::{Float, Fp8Run};

/// Elements that one block of threads searches in the first stage of a run with one scale.
const PIECE: usize = 1 << 14;

impl Argument for Fp8Run {
    fn push(&self, words: &mut Vec<u64>) {
        let fraction_bits = self.format.fraction_bits() as usize;
        let numbers = [fraction_bits, self.block, self.len, self.blocks(), self.words()];
        words.extend(numbers.map(|number| number as u64));
    }
}

fn parts_in(words: Span, run: Fp8Run) -> usize {
    assert!(words.float == Float::F32 && words.len.is_multiple_of(run.words()));
    words.len / run.words()
}

/// For each part of `x`, which are `len` long, that of each `block`. Those of a part are in a row, and
/// `stride` from the next part's.
fn largest_finite(x: Span, [len, block, stride]: [usize; 3], out: &SpanMut) -> Result {
    let (blocks, parts) = (len.div_ceil(block), out.span.len / stride);
    assert!(blocks <= stride);
    let arguments: [&dyn Argument; _] = [&len, &block, &blocks, &stride, &x.len, &x, out];
    // SAFETY: the kernel stops at `x.len`, and writes within each of the strides that `out` has.
    unsafe { launch(x.gpu, "largest_finite", Grid::Rows(parts * blocks), &arguments) }
}

pub fn fp8_encode(run: Fp8Run, _unread: Option<usize>, x: Span, words: SpanMut) -> Result {
    let (parts, words) = (parts_in(words.span, run), SpanMut { add: false, ..words });
    assert!(x.len <= parts * run.len);
    if run.blocks() == 1 && run.len > PIECE {
        let pieces = run.len.div_ceil(PIECE);
        let mut partials = Scratch::new(x.gpu, Float::F32, parts * pieces)?;
        largest_finite(x, [run.len, PIECE, pieces], &partials.output(false))?;
        largest_finite(partials.input(), [pieces, pieces, run.words()], &words)?;
    } else {
        largest_finite(x, [run.len, run.block, run.words()], &words)?;
    }
    let grid = Grid::Elements(parts * run.len);
    // SAFETY: the kernel stops at `x.len`, and `words` has that many whole runs.
    unsafe { launch(x.gpu, "fp8_encode", grid, &[&run, &x.len, &x, &words]) }
}

pub fn fp8_decode(run: Fp8Run, words: Span, out: SpanMut) -> Result {
    assert!(out.span.len <= parts_in(words, run) * run.len);
    // SAFETY: each element of `out` lies in one of the runs.
    unsafe { launch(words.gpu, "fp8_decode", Grid::Elements(out.span.len), &[&run, &words, &out]) }
}

pub fn fp8_sum(run: Fp8Run, own: usize, words: Span, exact: Span, out: SpanMut) -> Result {
    assert_eq!(out.span.len, run.len);
    let parts = parts_in(words, run);
    let arguments: [&dyn Argument; _] = [&run, &parts, &own, &exact.len, &words, &exact, &out];
    // SAFETY: the kernel stops at `exact.len`, and `out` is as long as each of the runs.
    unsafe { launch(words.gpu, "fp8_sum", Grid::Elements(run.len), &arguments) }
}
