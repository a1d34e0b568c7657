//! A tensor's bytes on the host, taken with as short a stall as can be.

use candle_core::{Result, Tensor};
use candle_fsdp_kernels::Input;
use candle_fsdp_kernels::gpu::HostMemory;
use rayon::prelude::*;

use super::{float_of, read, to_bytes};

/// Bytes that one thread copies at a time.
const PIECE: usize = 1 << 20;

/// A host's copy of a tensor. It keeps its memory, which is pinned for a GPU's tensors, from one copy to the next.
#[derive(Default)]
pub(crate) struct HostCopy(HostMemory);

impl HostCopy {
    /// Takes the values that `tensor` has now. On a GPU the copy is only queued.
    pub fn start(&mut self, tensor: &Tensor) -> Result<()> {
        if float_of(tensor.dtype()).is_err() {
            return self.fill(&to_bytes(tensor)?);
        }
        match read(&tensor.detach().contiguous()?)?.input() {
            Input::Cpu(values) => self.fill(values.bytes()),
            Input::Gpu(span) => self.0.start_download(span, true),
        }
    }

    /// Waits for the copy.
    pub fn bytes(&mut self) -> Result<&[u8]> {
        Ok(self.0.bytes()?)
    }

    fn fill(&mut self, bytes: &[u8]) -> Result<()> {
        let pieces = self.0.resize(bytes.len(), None)?.par_chunks_mut(PIECE);
        pieces.zip(bytes.par_chunks(PIECE)).for_each(|(to, from)| to.copy_from_slice(from));
        Ok(())
    }
}
