//! The digest of floats, which is taken on the GPU so that only its sum crosses the bus.

use super::launch::{Grid, launch};
use super::reduce::PIECE;
use super::{Result, Span, SpanMut};

pub fn digest(first_index: u64, x: Span, sum: SpanMut) -> Result {
    assert!(sum.span.bytes() == size_of::<u64>() && sum.span.address.is_multiple_of(8));
    let grid = Grid::Rows(x.len.div_ceil(PIECE));
    // SAFETY: the kernel stops at `x.len`, and the assertion makes the sum one aligned word.
    unsafe { launch(x.gpu, "digest", grid, &[&PIECE, &x.len, &first_index, &x, &sum]) }
}
