//! Large uploads, through pinned memory. From pageable memory the host would wait for the stream.

use std::collections::VecDeque;

use crate::gpu::{Gpu, HostMemory, Result};

/// The driver queues an upload of up to this many pageable bytes without waiting.
pub(super) const MAX_PAGEABLE: usize = 64 << 10;
const CHUNK: usize = 4 << 20;
/// With this many chunks on their way, the host waits for the first.
const MAX_CHUNKS: usize = 64;

/// Chunks of pinned memory, in the order of their last copies.
#[derive(Default)]
pub(super) struct Uploads(VecDeque<HostMemory>);

impl Uploads {
    /// # Safety
    /// As for [`Gpu::upload`].
    pub unsafe fn start(&mut self, gpu: &dyn Gpu, bytes: &[u8], to: u64) -> Result {
        for (bytes, to) in bytes.chunks(CHUNK).zip((to..).step_by(CHUNK)) {
            let is_reused = match self.0.front() {
                Some(oldest) => self.0.len() == MAX_CHUNKS || oldest.is_idle()?,
                None => false,
            };
            let mut chunk = is_reused.then(|| self.0.pop_front()).flatten().unwrap_or_default();
            // A new chunk gets its full size, so that it never has to be pinned again.
            chunk.resize(CHUNK, Some(gpu))?;
            chunk.resize(bytes.len(), Some(gpu))?.copy_from_slice(bytes);
            // SAFETY: the caller's promise.
            unsafe { chunk.start_upload(gpu, to)? };
            self.0.push_back(chunk);
        }
        Ok(())
    }
}
