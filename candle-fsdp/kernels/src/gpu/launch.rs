//! Choosing a kernel's instantiation and grid, and packing its arguments.

use super::{Gpu, Launch, Result, Span, SpanMut, Words};
use crate::{Float, Rows};

/// The bytes of a vector access, which must also be aligned to them.
pub(super) const VECTOR: usize = 16;
const WARP: usize = 32;
const MAX_THREADS: usize = 256;
/// Enough blocks to fill any GPU several times over. Kernels loop over the rest.
const MAX_BLOCKS: usize = 1 << 16;
/// How many vectors of a row each thread takes. Small blocks put many rows in flight, and wait less at
/// barriers.
const VECTORS_A_THREAD: usize = 4;

/// A kernel's arguments so far.
#[derive(Default)]
pub(super) struct Packed {
    words: Vec<u64>,
    /// The template's name for the dtype of each span.
    dtypes: Vec<&'static str>,
    bytes: usize,
    has_16_bits: bool,
    is_misaligned: bool,
}

impl Packed {
    /// An empty span is `Absent`, which is how a kernel knows that an optional operand is left out.
    fn push_span(&mut self, span: Span, add: bool) {
        self.words.extend([span.address, add.into()]);
        self.bytes += span.len * span.float.size() * (1 + usize::from(add));
        self.dtypes.push(match span.float {
            _ if span.len == 0 => "Absent",
            Float::F32 => "F32",
            Float::Bf16 => "Bf16",
            Float::F16 => "F16",
        });
    }

    fn push_vectors(&mut self, span: Span, add: bool) {
        self.push_span(span, add);
        if span.len > 0 {
            self.has_16_bits |= span.float != Float::F32;
            self.is_misaligned |= !span.address.is_multiple_of(VECTOR as u64);
        }
    }

    /// The elements that a thread takes at a time, which must divide each of `sizes`.
    fn lanes(&self, sizes: &[usize]) -> usize {
        let lanes = VECTOR / if self.has_16_bits { 2 } else { 4 };
        let fits = !self.is_misaligned && sizes.iter().all(|size| size.is_multiple_of(lanes));
        if fits { lanes } else { 1 }
    }
}

pub(super) trait Argument {
    fn push(&self, packed: &mut Packed);
}

macro_rules! integer_arguments {
    ($($type:ty),*) => {$(
        impl Argument for $type {
            fn push(&self, packed: &mut Packed) {
                packed.words.push(*self as u64);
            }
        }
    )*};
}
integer_arguments!(bool, u32, u64, usize);

impl Argument for f32 {
    fn push(&self, packed: &mut Packed) {
        self.to_bits().push(packed);
    }
}

impl Argument for Rows {
    fn push(&self, packed: &mut Packed) {
        self.width.push(packed);
        self.per_group().push(packed);
    }
}

impl Argument for Span<'_> {
    fn push(&self, packed: &mut Packed) {
        packed.push_vectors(*self, false);
    }
}

impl Argument for SpanMut<'_> {
    fn push(&self, packed: &mut Packed) {
        packed.push_vectors(self.span, self.add);
    }
}

/// A span that the kernel takes one element at a time, so it may start anywhere.
pub(super) struct Scalars<T>(pub T);

impl Argument for Scalars<Span<'_>> {
    fn push(&self, packed: &mut Packed) {
        packed.push_span(self.0, false);
    }
}

impl Argument for Scalars<SpanMut<'_>> {
    fn push(&self, packed: &mut Packed) {
        packed.push_span(self.0.span, self.0.add);
    }
}

/// How a kernel shares out its work.
#[derive(Clone, Copy)]
pub(super) enum Grid {
    /// This many elements, of which each thread takes one vector.
    Elements(usize),
    /// This many threads.
    Threads(usize),
    /// A block for each of `count` rows of at most `width` elements.
    Rows { count: usize, width: usize },
}

impl Grid {
    pub fn of(Rows { count, width, .. }: Rows) -> Self {
        Self::Rows { count, width }
    }
}

/// Runs `kernel`, whose first argument is the grid's count. It moves whole vectors only if they divide
/// the grid's elements or width, and each of `also_divided`.
///
/// # Safety
/// The spans must be as long as the kernel takes them to be, given the other arguments.
pub(super) unsafe fn launch(
    gpu: &dyn Gpu,
    kernel: &str,
    grid: Grid,
    also_divided: &[usize],
    arguments: &[&dyn Argument],
) -> Result {
    let (count, divided) = match grid {
        Grid::Elements(count) => (count, count),
        Grid::Threads(count) => (count, 0),
        Grid::Rows { count, width } => (count, width),
    };
    if count == 0 {
        return Ok(());
    }
    let mut packed = Packed::default();
    count.push(&mut packed);
    arguments.iter().for_each(|argument| argument.push(&mut packed));
    let lanes = packed.lanes(&[&[divided], also_divided].concat());
    let (blocks, threads) = match grid {
        Grid::Elements(count) => (count.div_ceil(lanes * MAX_THREADS), MAX_THREADS),
        Grid::Threads(count) => (count.div_ceil(MAX_THREADS), MAX_THREADS),
        Grid::Rows { count, width } => {
            let warps = width.div_ceil(lanes * VECTORS_A_THREAD * WARP);
            (count, (warps * WARP).clamp(WARP, MAX_THREADS))
        }
    };
    let mut arguments = Words::default();
    arguments[..packed.words.len()].copy_from_slice(&packed.words);
    let launch = Launch {
        entry: format!("kernel__{kernel}__{lanes}__{}", packed.dtypes.join("__")),
        blocks: blocks.min(MAX_BLOCKS) as u32,
        threads: threads as u32,
        arguments,
        bytes: packed.bytes,
    };
    // SAFETY: the spans are live borrows on this stream, and the caller has checked their lengths.
    unsafe { gpu.launch(launch) }
}
