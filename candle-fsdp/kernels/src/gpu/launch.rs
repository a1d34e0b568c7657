//! Packing a kernel's arguments.

use super::{Gpu, Result, Span, SpanMut, Words};
use crate::Float;

/// Elements that a block takes in each round of an element-wise kernel.
const BLOCK: usize = 256;

pub(super) trait Argument {
    fn push(&self, words: &mut Vec<u64>);
}

impl Argument for usize {
    fn push(&self, words: &mut Vec<u64>) {
        words.push(*self as u64);
    }
}

impl Argument for u64 {
    fn push(&self, words: &mut Vec<u64>) {
        words.push(*self);
    }
}

impl Argument for bool {
    fn push(&self, words: &mut Vec<u64>) {
        words.push((*self).into());
    }
}

impl Argument for f32 {
    fn push(&self, words: &mut Vec<u64>) {
        words.push(self.to_bits().into());
    }
}

/// An empty span is a null one, which is how a kernel knows that an optional input is left out.
impl Argument for Span<'_> {
    fn push(&self, words: &mut Vec<u64>) {
        let kind = match self.float {
            Float::F32 => 0,
            Float::Bf16 => 1,
            Float::F16 => 2,
        };
        words.extend([if self.len == 0 { 0 } else { self.address }, kind]);
    }
}

impl Argument for SpanMut<'_> {
    fn push(&self, words: &mut Vec<u64>) {
        self.span.push(words);
        if let Some(kind) = words.last_mut() {
            *kind |= u64::from(self.add) << 2;
        }
    }
}

/// How a kernel shares out its work.
pub(super) enum Grid {
    /// A thread an element.
    Elements(usize),
    /// A block a row.
    Rows(usize),
}

/// The size of the grid is the kernel's first argument.
///
/// # Safety
/// The spans must be as long as the kernel takes them to be, given the other arguments.
pub(super) unsafe fn launch(
    gpu: &dyn Gpu,
    kernel: &'static str,
    grid: Grid,
    arguments: &[&dyn Argument],
) -> Result {
    let (count, blocks) = match grid {
        Grid::Elements(count) => (count, count.div_ceil(BLOCK)),
        Grid::Rows(count) => (count, count),
    };
    if count == 0 {
        return Ok(());
    }
    let mut packed = vec![count as u64];
    arguments.iter().for_each(|argument| argument.push(&mut packed));
    let mut words = Words::default();
    words[..packed.len()].copy_from_slice(&packed);
    // SAFETY: the spans are live borrows on this stream, and the caller has checked their lengths.
    unsafe { gpu.launch(kernel, blocks, words) }
}
