//! Copies of tensors, which are written while training changes the originals.

use crate::checkpoint::format::{Data, Outgoing};
use crate::error::Result;
use crate::memory::HostCopy;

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
