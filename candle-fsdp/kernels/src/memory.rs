//! Large buffers without the cost of zeroing them or of faulting their pages in again.
#![allow(unsafe_code)]

mod heap;
pub mod ledger;
mod watched;

use std::alloc::{GlobalAlloc, Layout, System};
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use bytemuck::Pod;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous};
pub use watched::WatchedAllocator;

use self::heap::Heap;

/// The memory of a kernel's output, not yet written, as candle makes its own. Zeroing it would double the
/// memory traffic of kernels that only write.
///
/// # Safety
/// Each element must be written before it is read.
pub unsafe fn uninit_output<T: Pod>(len: usize) -> Vec<T> {
    // SAFETY: `T` needs no drop, and the caller reads nothing that it has not written.
    unsafe { Box::new_uninit_slice(len).assume_init() }.into_vec()
}

/// Smaller blocks go to the system allocator. That includes the nodes of the heap's maps, so the
/// allocator never calls itself while it holds its lock.
const LARGE: usize = 64 << 10;
const PAGE: usize = 4 << 10;
/// How much address space is reserved at a time. Only the pages that are touched cost memory.
const RESERVATION: usize = 16 << 30;

/// A global allocator that keeps large freed blocks for reuse, on huge pages.
///
/// A training step frees and allocates the same tensors as the step before. The system allocator
/// gives each back to the kernel and pays a page fault for every 4 KiB of the next; with this one
/// a steady step has few page faults. The process stays at its peak size until it ends, and gaps
/// between blocks add little to that.
#[derive(Debug, Default)]
pub struct ReusingAllocator(Mutex<Heap>);

impl ReusingAllocator {
    pub const fn new() -> Self {
        Self(Mutex::new(Heap::new()))
    }

    fn take(&self, len: usize) -> Option<usize> {
        let mut heap = self.heap();
        let start = heap.take(len).or_else(|| {
            // A strict overcommit policy or an address-space limit may refuse the large request.
            heap.grow(reserve(len.max(RESERVATION)).or_else(|| reserve(len))?);
            heap.take(len)
        })?;
        while let Some(pages) = heap.surplus() {
            let first = std::ptr::with_exposed_provenance_mut(pages.start);
            // SAFETY: no block lies in these pages, and none can be put there while the lock is held.
            let _ = unsafe { madvise(first, pages.len(), Advice::LinuxDontNeed) };
        }
        Some(start)
    }

    fn heap(&self) -> std::sync::MutexGuard<'_, Heap> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn large_len(layout: Layout) -> Option<usize> {
    (layout.size() >= LARGE && layout.align() <= PAGE).then(|| layout.size().next_multiple_of(PAGE))
}

// SAFETY: `Heap` hands out page-aligned ranges of mappings, and none twice before it is given back.
// `large_len` sends a block back to where it came from, as it sees the same layout both times. A
// ledger's large blocks are whole pages too, so `Heap` may take them in, and a ledger unmaps only a
// block that is being freed, which `Heap` then never gets.
unsafe impl GlobalAlloc for ReusingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises about `layout` are passed on.
        if let Some(block) = unsafe { ledger::take(layout) } {
            return block;
        }
        match large_len(layout) {
            Some(len) => std::ptr::with_exposed_provenance_mut(self.take(len).unwrap_or(0)),
            // SAFETY: the caller's promises about `layout` are passed on.
            None => unsafe { System.alloc(layout) },
        }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on, and a block is as long as its layout.
        unsafe {
            // A ledger's block is zeros already, and must stay untouched.
            ledger::take(layout).unwrap_or_else(|| {
                let block = self.alloc(layout);
                if !block.is_null() {
                    block.write_bytes(0, layout.size());
                }
                block
            })
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        if unsafe { ledger::give_back(block, layout) }.is_some() {
            return;
        }
        match large_len(layout) {
            Some(len) => self.heap().give_back(block.expose_provenance(), len),
            // SAFETY: a block of this layout came from `System`.
            None => unsafe { System.dealloc(block, layout) },
        }
    }
}

fn reserve(len: usize) -> Option<Range<usize>> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
    // SAFETY: the kernel picks the address, so the mapping overlaps nothing.
    let start = unsafe { mmap_anonymous(std::ptr::null_mut(), len, access, flags) }.ok()?;
    // SAFETY: this advice changes no contents. A kernel without huge pages refuses it, harmlessly.
    let _ = unsafe { madvise(start, len, Advice::LinuxHugepage) };
    let start = start.expose_provenance();
    Some(start..start + len)
}
