//! Copies of tensors, which are written while training changes the originals.

use crate::checkpoint::format::{OutgoingTensor, TensorData};
use crate::error::Result;
use crate::memory::HostCopy;

/// The host buffers of the last save, in its order. The next save has the same tensors, so it
/// reuses them.
#[derive(Default)]
pub(super) struct SnapshotBuffers(Vec<HostCopy>);

impl SnapshotBuffers {
    /// Replaces each live tensor with a copy. On a GPU the copies are only queued, ahead of
    /// whatever changes the tensors next.
    pub fn copy(&mut self, tensors: &mut [OutgoingTensor]) -> Result<()> {
        let mut spare = std::mem::take(&mut self.0).into_iter();
        for OutgoingTensor { data, .. } in tensors {
            if let TensorData::Live(tensor) = data {
                let mut copy = spare.next().unwrap_or_default();
                copy.start(tensor)?;
                *data = TensorData::Copied(copy);
            }
        }
        Ok(())
    }

    pub fn take_back(&mut self, tensors: Vec<OutgoingTensor>) {
        self.0.extend(tensors.into_iter().filter_map(|tensor| match tensor.data {
            TensorData::Copied(copy) => Some(copy),
            TensorData::Live(_) => None,
        }));
    }
}
