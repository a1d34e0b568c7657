//! Host memory that a GPU copies to and from while the host does something else.

use std::any::Any;
use std::sync::Arc;

use super::{Event, Gpu, Result, Span, SpanMut};
use crate::cpu::Values;

/// Which way a copy goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    ToGpu,
    ToHost,
}

/// Bytes, aligned for any float, that keep their memory from one use to the next. Every access to
/// them waits for the last copy.
#[derive(Default)]
pub struct HostMemory {
    len: usize,
    block: Option<Block>,
    copied: Option<Arc<dyn Event>>,
}

struct Block {
    address: u64,
    len: usize,
    pinned: bool,
    _owner: Box<dyn Any + Send>,
}

pub(super) fn pageable(bytes: usize) -> (u64, Box<dyn Any + Send>) {
    let mut memory = bytemuck::zeroed_vec::<u64>(bytes.div_ceil(size_of::<u64>()));
    (memory.as_mut_ptr().expose_provenance() as u64, Box::new(memory))
}

impl HostMemory {
    /// Resizes the memory to `len` bytes of arbitrary contents. They are pinned if `pinned_for` names a
    /// GPU.
    pub fn resize(&mut self, len: usize, pinned_for: Option<&dyn Gpu>) -> Result<&mut [u8]> {
        self.settle()?;
        let pinned = pinned_for.is_some();
        // Pinned memory serves both kinds of use, and is slow to get.
        if !self.block.as_ref().is_some_and(|block| block.len >= len && block.pinned >= pinned) {
            (self.len, self.block) = (0, None);
            let (address, _owner) =
                pinned_for.map_or_else(|| Ok(pageable(len)), |gpu| gpu.allocate_pinned(len))?;
            self.block = Some(Block { address, len, pinned, _owner });
        }
        self.len = len;
        self.bytes()
    }

    pub fn bytes(&mut self) -> Result<&mut [u8]> {
        self.settle()?;
        let Some(Block { address, .. }) = self.block else { return Ok(&mut []) };
        let start = std::ptr::with_exposed_provenance_mut(address as usize);
        // SAFETY: the block is this one's own and at least that long, and no copy is under way.
        Ok(unsafe { std::slice::from_raw_parts_mut(start, self.len) })
    }

    /// Queues a copy of `values` on their stream, which replaces these bytes.
    pub fn start_download(&mut self, values: Span, pinned: bool) -> Result {
        self.resize(values.bytes(), pinned.then_some(values.gpu))?;
        // SAFETY: the span is a live borrow on that stream, and as long as these bytes.
        unsafe { self.start(values.gpu, Direction::ToHost, values.address, self.len) }
    }

    /// Queues a copy of these bytes.
    ///
    /// # Safety
    /// As for [`Gpu::launch`], of that many bytes at `to`.
    pub unsafe fn start_upload(&mut self, gpu: &dyn Gpu, to: u64) -> Result {
        self.settle()?;
        // SAFETY: the caller's promise.
        unsafe { self.start(gpu, Direction::ToGpu, to, self.len) }
    }

    /// Queues a copy of the first `len` bytes, without waiting for the last copy.
    ///
    /// # Safety
    /// As for [`Gpu::launch`], of that many bytes at `device`. Any copy that is under way must be on `gpu` too.
    pub unsafe fn start(
        &mut self,
        gpu: &dyn Gpu,
        direction: Direction,
        device: u64,
        len: usize,
    ) -> Result {
        assert!(len <= self.len);
        if let Some(block) = self.block.as_ref().filter(|_| len > 0) {
            // SAFETY: the event guards the block, and the caller answers for the GPU's side.
            unsafe { gpu.start_copy(direction, block.address, device, len)? };
            self.copied = Some(gpu.record()?);
        }
        Ok(())
    }

    /// Whether the last copy has ended, so that an access would not wait.
    #[cfg(feature = "cuda")]
    pub(super) fn is_idle(&self) -> Result<bool> {
        self.copied.as_ref().map_or(Ok(true), |copied| copied.is_done())
    }

    fn settle(&mut self) -> Result {
        self.copied.take().map_or(Ok(()), |copied| copied.wait())
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        let _ = self.settle();
    }
}

/// Overwrites `out` with `values` of the same type.
pub fn upload(values: Values, out: SpanMut) -> Result {
    assert!(values.float() == out.span.float && values.len() == out.span.len);
    // SAFETY: the span is a live borrow on that stream, and as long as the values.
    unsafe { out.span.gpu.upload(values.bytes(), out.span.address) }
}
