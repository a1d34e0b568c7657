//! Kernels for a GPU.
//!
//! Everything here is written against the [`Gpu`] trait. With the `cuda` feature that is a CUDA stream.
//! In a rehearsal it is [`Idle`], which takes the same memory and runs nothing.
#![allow(unsafe_code)]

pub(crate) mod adamw;
pub(crate) mod attention;
pub(crate) mod codes;
pub(crate) mod conv3d;
pub(crate) mod digest;
pub(crate) mod dropout;
pub(crate) mod fp8;
pub(crate) mod lookup;
pub(crate) mod matmul;
pub(crate) mod norm;
pub(crate) mod pointwise;
pub(crate) mod reduce;
pub(crate) mod rope;
pub(crate) mod softmax;
pub(crate) mod unfold;

#[cfg(feature = "cuda")]
pub mod cuda;

mod host;
mod idle;
mod launch;
mod span;

use std::any::Any;
use std::sync::Arc;

pub use attention::{AttentionGraph, Pass, Role, attention_paths, silence_attention_paths};
pub use host::{Direction, HostMemory, upload};
pub use idle::Idle;
pub use matmul::{Gemm, Operand};
pub use span::{Scratch, Span, SpanMut};

use crate::cpu::{Values, ValuesMut};

/// The kernels, as templates in CUDA C++ that needs no header.
pub const SOURCE: &str = concat!(
    include_str!("source/common.cu"),
    include_str!("source/adamw.cu"),
    include_str!("source/dropout.cu"),
    include_str!("source/fp8.cu"),
    include_str!("source/norm.cu"),
    include_str!("source/pointwise.cu"),
    include_str!("source/reduce.cu"),
    include_str!("source/rows.cu"),
    include_str!("source/softmax.cu"),
    include_str!("source/unfold.cu"),
    // These come last, since they build on the sigmoid and the softmax.
    include_str!("source/conv3d.cu"),
    include_str!("source/attention.cu"),
);

/// The one parameter of every kernel: its arguments, in order, as `Arguments` in `common.cu` reads them.
pub type Words = [u64; 32];

/// One run of a kernel of [`SOURCE`].
pub struct Launch {
    /// The symbol of one instantiation: `kernel__gelu__8__Bf16__F32` runs `gelu<8, Bf16, F32>`.
    pub entry: String,
    pub blocks: u32,
    /// The threads in each block.
    pub threads: u32,
    pub arguments: Words,
    /// The bytes of the operands, for a profile. An operand that the kernel adds to counts twice.
    pub bytes: usize,
}

pub type Result<T = ()> = candle_core::Result<T>;

/// An error from a device, in its library's own words.
pub fn fault(what: &str, cause: impl std::fmt::Display) -> candle_core::Error {
    candle_core::Error::Msg(format!("{what} failed: {cause}"))
}

/// One stream of a GPU. Work is queued, and runs later in the order that it was queued in.
///
/// # Safety
/// Each address that it allocates must be of that many bytes, which nothing else uses while their owner
/// lives. Pinned memory is read and written through its address.
pub unsafe trait Gpu: Send + Sync {
    /// The address of `bytes` of memory, and its owner. When that is dropped, the memory is freed
    /// after the work that this stream has queued by then.
    fn allocate(&self, bytes: usize) -> Result<(u64, Box<dyn Any + Send>)>;

    /// The address of `bytes` of pinned host memory, and its owner.
    fn allocate_pinned(&self, bytes: usize) -> Result<(u64, Box<dyn Any + Send>)>;

    /// # Safety
    /// What the kernel touches, given these arguments, must be memory of this GPU that nothing else
    /// writes, or reads if the kernel writes it, until it has run.
    unsafe fn launch(&self, launch: Launch) -> Result;

    /// # Safety
    /// As for [`Self::launch`], of the three operands.
    unsafe fn gemm(&self, gemm: Gemm) -> Result;

    /// One product, with a row of the operands' dtype added to each of its rows before they are stored.
    /// It returns false, having done nothing, if the library has no kernel for that.
    ///
    /// # Safety
    /// As for [`Self::launch`], of the three operands and that row.
    unsafe fn gemm_with_bias(&self, gemm: Gemm, bias: u64) -> Result<bool>;

    /// Queues a copy without waiting for the stream. `bytes` may be dropped on return.
    ///
    /// # Safety
    /// As for [`Self::launch`], of that many bytes at `to`.
    unsafe fn upload(&self, bytes: &[u8], to: u64) -> Result;

    /// Copies from the GPU to the host, and waits for the stream.
    ///
    /// # Safety
    /// As for [`Self::launch`], of that many bytes at `from`.
    unsafe fn download(&self, from: u64, bytes: &mut [u8]) -> Result;

    /// Queues a copy. The host may have to wait for it unless its memory is pinned.
    ///
    /// # Safety
    /// As for [`Self::launch`], of `len` bytes at both addresses.
    unsafe fn start_copy(&self, direction: Direction, host: u64, device: u64, len: usize)
    -> Result;

    /// An event that is done when all that is queued now has run.
    fn record(&self) -> Result<Arc<dyn Event>>;

    /// Holds back later work, but not the host, until an event of another stream of this GPU is done.
    fn wait(&self, event: &Arc<dyn Event>) -> Result;

    /// The bytes of workspace that cuDNN needs for a graph, or why it cannot run it.
    fn plan_attention(&self, graph: &AttentionGraph) -> std::result::Result<usize, String>;

    /// Runs a graph that has been planned. `tensors` has the address of each that it uses.
    ///
    /// # Safety
    /// As for [`Self::launch`], of those tensors and the workspace.
    unsafe fn run_attention(
        &self,
        graph: &AttentionGraph,
        scale: f32,
        tensors: &[(Role, u64)],
        workspace: u64,
    ) -> Result;

    /// Treats host memory as this GPU's own, which only an [`Idle`] GPU can do.
    fn adopt<'a>(&'a self, _: Values<'a>) -> Option<Span<'a>> {
        None
    }

    /// [`Self::adopt`] for memory that is to be written.
    fn adopt_mut<'a>(&'a self, _: ValuesMut<'a>, _add: bool) -> Option<SpanMut<'a>> {
        None
    }
}

/// A point in a stream.
pub trait Event: Any + Send + Sync {
    fn is_done(&self) -> Result<bool>;

    /// Blocks the host until the event is done.
    fn wait(&self) -> Result;
}
