use super::launch::{Grid, Scalars, launch};
use super::{Result, Span, SpanMut};
use crate::{Code, Float};

pub fn dequantize(code: Code, words: Span, out: SpanMut) -> Result {
    assert!(words.float == Float::F32 && Code::words(out.span.len) <= words.len);
    let fraction_bits = match code {
        Code::Int8 => 0,
        Code::Fp8(format) => format.fraction_bits(),
    };
    let grid = Grid::Elements(out.span.len);
    // SAFETY: `words` has a block for each element of `out`.
    unsafe { launch(words.gpu, "dequantize", grid, &[], &[&fraction_bits, &Scalars(words), &out]) }
}
