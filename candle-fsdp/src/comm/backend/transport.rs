//! What a back end must provide: a way to move streams of bytes between ranks.

use std::ops::Range;
use std::sync::Arc;

use super::abort::AbortSignal;
use super::call::{Call, Members};
use super::gpu::GpuTransport;
use crate::error::Result;
use crate::memory::Place;

/// Chunks, and the parts of a stream, start at multiples of this.
pub(crate) const ALIGNMENT: usize = 64;

/// The two ends of a collective's streams. Members are numbered within their group.
pub(crate) trait Payload {
    /// Fills `out` with the stream to member `to`, from byte `start`.
    fn write(&mut self, to: usize, start: usize, out: &mut [u8]);

    /// Takes `range` of each member's stream. This member's own, and those of members that do not
    /// send, are empty. Ranges come in order.
    fn read(&mut self, range: Range<usize>, streams: &[&[u8]]);

    /// Whether the payload is the floats of tensors, which a rehearsal does not move.
    fn is_bulk(&self) -> bool {
        true
    }
}

/// Moves bytes between ranks. Every collective is built on this, and only the queue's thread calls it.
pub(crate) trait Transport: Send {
    /// Moves the streams of `call`, and returns once `payload` has read all that this member gets.
    ///
    /// It must fail, not hang, if members differ in [`Call::signature`], if one has gone, if the timeout
    /// passes in a call that has one, or if the abort signal is raised.
    fn exchange(&mut self, call: &Call, payload: &mut dyn Payload) -> Result<()>;

    /// This transport as a GPU's, if it can also move a GPU's memory.
    fn on_gpu(&mut self) -> Option<&mut GpuTransport> {
        None
    }
}

/// The stack size of each thread that calls NCCL. NCCL's search of the topology recurses on the caller's
/// stack, and it asks for this much, which is four times Rust's default.
pub(crate) const STACK: usize = 8 << 20;

/// What a back end returns once this rank has joined its job.
pub(crate) struct Connection {
    pub transport: Box<dyn Transport>,
    pub abort_signal: Arc<dyn AbortSignal>,
    /// Every rank of the job. A back end may number them in its own way, as MPI's does.
    pub world: Members,
    /// Where this rank computes.
    pub place: Place,
}
