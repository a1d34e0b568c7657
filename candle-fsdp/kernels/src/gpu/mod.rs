//! Kernels for a GPU.
//!
//! Everything here is written against the [`Gpu`] trait. With the `cuda` feature that is a CUDA stream.
//! With `emulation` it is also the host, running the same kernel source, so that all but a thin layer
//! is tested on machines that have no GPU.
#![allow(unsafe_code)]

pub(crate) mod adamw;
pub(crate) mod attention;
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

#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(feature = "emulation")]
pub mod emulator;

mod host;
mod idle;
mod launch;
mod span;

use std::any::Any;
use std::sync::Arc;

pub use host::{Direction, HostMemory, upload};
pub use idle::Idle;
pub use matmul::{Gemm, Operand};
pub use span::{Scratch, Span, SpanMut};

use crate::cpu::{Values, ValuesMut};

/// The kernels, in CUDA C++ that needs no header.
pub const SOURCE: &str = concat!(
    include_str!("source/common.cu"),
    include_str!("source/digest.cu"),
    include_str!("source/dropout.cu"),
    include_str!("source/fp8.cu"),
    include_str!("source/pointwise.cu"),
    include_str!("source/rows.cu"),
    include_str!("source/softmax.cu"),
);

/// Of attention. With their gradients and narrow copies, 768 MiB in bf16.
const SCORES_AT_ONCE: usize = 1 << 26;

/// The one parameter of every kernel: its arguments, in order, as `Arguments` in `common.cu` reads them.
pub type Words = [u64; 24];

pub type Result<T = ()> = candle_core::Result<T>;

/// An error from a device, in its library's own words.
pub fn fault(what: &str, cause: impl std::fmt::Display) -> candle_core::Error {
    candle_core::Error::Msg(format!("{what} failed: {cause}"))
}

/// One stream of a GPU. Work is queued, and runs later in the order that it was queued in.
pub trait Gpu: Send + Sync {
    /// The address of `bytes` of memory, and its owner. When that is dropped, the memory is freed
    /// after the work that this stream has queued by then.
    fn allocate(&self, bytes: usize) -> Result<(u64, Box<dyn Any + Send>)>;

    /// The address of `bytes` of pinned host memory, and its owner.
    fn allocate_pinned(&self, bytes: usize) -> Result<(u64, Box<dyn Any + Send>)>;

    /// Runs a kernel of [`SOURCE`]. Each loops over its work, so `blocks` is only the most that help.
    ///
    /// # Safety
    /// What the kernel touches, given these arguments, must be memory of this GPU that nothing else
    /// writes, or reads if the kernel writes it, until it has run.
    unsafe fn launch(&self, kernel: &'static str, blocks: usize, arguments: Words) -> Result;

    /// # Safety
    /// As for [`Self::launch`], of the three operands.
    unsafe fn gemm(&self, gemm: Gemm) -> Result;

    /// `bytes` may be dropped on return.
    ///
    /// # Safety
    /// As for [`Self::launch`], of that many bytes at `to`.
    unsafe fn upload(&self, bytes: &[u8], to: u64) -> Result;

    /// Waits for the stream.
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

    /// How many of attention's scores exist at a time.
    fn scores_at_once(&self) -> usize;

    /// Host memory as this GPU's own, which only an emulated one can do.
    fn adopt<'a>(&'a self, _: Values<'a>) -> Option<Span<'a>> {
        None
    }

    /// [`Self::adopt`], to be written.
    fn adopt_mut<'a>(&'a self, _: ValuesMut<'a>, _add: bool) -> Option<SpanMut<'a>> {
        None
    }
}

/// A point in a stream.
pub trait Event: Any + Send + Sync {
    fn is_done(&self) -> Result<bool>;

    /// Holds back the host until it is done.
    fn wait(&self) -> Result;
}
