//! The digest of floats, which is taken on the GPU so that only its sum crosses the bus.

use super::launch::{Argument, Grid, launch};
use super::reduce::PIECE;
use super::{Result, Span, SpanMut};

pub fn digest(first_index: u64, x: Span, sum: SpanMut) -> Result {
    let address = sum.span.address;
    assert!(sum.span.bytes() == size_of::<u64>() && address.is_multiple_of(8));
    let grid = Grid::Rows { count: x.len.div_ceil(PIECE), width: PIECE };
    let arguments: [&dyn Argument; _] = [&PIECE, &x.len, &first_index, &x, &address];
    // SAFETY: the kernel stops at `x.len`, and the assertion makes the sum one aligned word.
    unsafe { launch(x.gpu, "digest", grid, &[x.len], &arguments) }
}
