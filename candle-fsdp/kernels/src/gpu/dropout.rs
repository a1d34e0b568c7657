//! Dropout, whose mask the GPU draws itself.

use super::launch::{Argument, Grid, launch};
use super::{Result, Span, SpanMut};
use crate::Dropout;

/// The words of a ChaCha block.
const BLOCK: usize = 16;

impl Argument for Dropout {
    fn push(&self, words: &mut Vec<u64>) {
        let key = self.key.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word));
        words.extend(key.chain([self.threshold, self.factor.to_bits()]).map(u64::from));
    }
}

pub fn dropout(mask: Dropout, x: Span, y: SpanMut) -> Result {
    assert_eq!(x.len, y.span.len);
    let grid = Grid::Elements(x.len.div_ceil(BLOCK));
    // SAFETY: the kernel stops at the length of both spans.
    unsafe { launch(x.gpu, "dropout", grid, &[&x.len, &mask, &x, &y]) }
}
