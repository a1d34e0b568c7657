//! Dropout, whose mask the GPU draws itself.

use super::launch::{Argument, Grid, Packed, launch};
use super::{Result, Span, SpanMut};
use crate::Dropout;

/// The words of a ChaCha block.
const BLOCK: usize = 16;

impl Argument for Dropout {
    fn push(&self, packed: &mut Packed) {
        self.key.as_chunks().0.iter().for_each(|word| u32::from_le_bytes(*word).push(packed));
        self.threshold.push(packed);
        self.factor.push(packed);
    }
}

pub fn dropout(mask: Dropout, x: Span, y: SpanMut) -> Result {
    assert_eq!(x.len, y.span.len);
    let grid = Grid::Threads(x.len.div_ceil(BLOCK));
    // SAFETY: the kernel stops at the length of both spans.
    unsafe { launch(x.gpu, "dropout", grid, &[x.len], &[&x.len, &mask, &x, &y]) }
}
