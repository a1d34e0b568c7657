//! An allocator for programs that would rather explain a lack of memory than abort.

use std::alloc::{GlobalAlloc, Layout};

use super::ReusingAllocator;

/// A [`ReusingAllocator`] that tells the program the size of each block. The hooks are `extern "C"` since
/// an allocator must not unwind.
pub struct WatchedAllocator {
    pub inner: ReusingAllocator,
    pub before: extern "C" fn(usize),
    /// Called with the size of a block that could not be allocated.
    pub failed: extern "C" fn(usize),
}

impl WatchedAllocator {
    #[inline]
    fn watch(&self, layout: Layout, allocate: impl FnOnce() -> *mut u8) -> *mut u8 {
        (self.before)(layout.size());
        let block = allocate();
        if block.is_null() {
            (self.failed)(layout.size());
        }
        block
    }
}

// SAFETY: every block is the inner allocator's, and the hooks cannot unwind.
unsafe impl GlobalAlloc for WatchedAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        self.watch(layout, || unsafe { self.inner.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        self.watch(layout, || unsafe { self.inner.alloc_zeroed(layout) })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { self.inner.dealloc(block, layout) }
    }
}
