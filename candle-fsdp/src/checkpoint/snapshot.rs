//! Copies of tensors, which are written while training changes the originals.

use candle_core::Tensor;
use rayon::prelude::*;

use super::bytes::with_bytes;
use super::format::Outgoing;
use crate::Result;

/// What is to be written.
pub(crate) enum Data {
    /// Training waits, so it will not change.
    Live(Tensor),
    Copied(Vec<u8>),
}

impl Data {
    pub fn with_bytes<T>(&self, look: impl FnOnce(&[u8]) -> T) -> Result<T> {
        match self {
            Self::Live(tensor) => with_bytes(tensor, look),
            Self::Copied(bytes) => Ok(look(bytes)),
        }
    }
}

/// The buffers of the last save, in its order. The next has the same tensors, so they fit.
#[derive(Default)]
pub(super) struct Buffers(Vec<Vec<u8>>);

impl Buffers {
    pub fn copy(&mut self, tensors: &mut [Outgoing]) -> Result<()> {
        let mut buffers = std::mem::take(&mut self.0);
        buffers.resize_with(tensors.len(), Vec::new);
        tensors.par_iter_mut().zip(buffers).try_for_each(|(tensor, mut buffer)| {
            buffer.clear();
            tensor.data.with_bytes(|bytes| buffer.extend_from_slice(bytes))?;
            tensor.data = Data::Copied(buffer);
            Ok(())
        })
    }

    pub fn take_back(&mut self, tensors: Vec<Outgoing>) {
        self.0.extend(tensors.into_iter().filter_map(|tensor| match tensor.data {
            Data::Copied(buffer) => Some(buffer),
            Data::Live(_) => None,
        }));
    }
}
