//! Copies of tensors, which are written while training changes the originals.

use candle_core::Tensor;

use super::bytes::with_bytes;
use super::format::Outgoing;
use crate::error::Result;
use crate::memory::HostCopy;

/// What is to be written.
pub(crate) enum Data {
    /// Training waits, so it will not change.
    Live(Tensor),
    Copied(HostCopy),
}

impl Data {
    pub fn with_bytes<T>(&mut self, look: impl FnOnce(&[u8]) -> T) -> Result<T> {
        match self {
            Self::Live(tensor) => with_bytes(tensor, look),
            Self::Copied(copy) => Ok(look(copy.bytes()?)),
        }
    }
}

/// The buffers of the last save, in its order. The next has the same tensors, so they fit.
#[derive(Default)]
pub(super) struct Buffers(Vec<HostCopy>);

impl Buffers {
    /// On a GPU the copies are only queued, ahead of whatever changes the tensors next.
    pub fn copy(&mut self, tensors: &mut [Outgoing]) -> Result<()> {
        let mut spare = std::mem::take(&mut self.0).into_iter();
        for Outgoing { data, .. } in tensors {
            if let Data::Live(tensor) = data {
                let mut copy = spare.next().unwrap_or_default();
                copy.start(tensor)?;
                *data = Data::Copied(copy);
            }
        }
        Ok(())
    }

    pub fn take_back(&mut self, tensors: Vec<Outgoing>) {
        self.0.extend(tensors.into_iter().filter_map(|tensor| match tensor.data {
            Data::Copied(copy) => Some(copy),
            Data::Live(_) => None,
        }));
    }
}
