//! Collectives on a GPU's memory, as the queue's thread runs them.
//!
//! Buffers are allocated, written and freed in the compute stream's order. So the side stream first
//! waits for an event that is recorded after the last of those writes, and a buffer is not handed back,
//! or dropped, until the compute stream or the host has waited for the collective.

use std::sync::Arc;

use candle_fsdp_kernels::gpu::{self, Event};
use candle_fsdp_kernels::{Input, Output};

use crate::comm::backend::{Call, GpuTransport, Members, Route, Transfer};
use crate::comm::collectives::group::Group;
use crate::comm::collectives::link::Link;
use crate::comm::collectives::queue::Pending;
use crate::error::Result;
use crate::memory::Place;

impl Link {
    pub(crate) fn gpu(&mut self) -> Result<&mut GpuTransport> {
        let transport = self.transport.on_gpu();
        Ok(transport
            .ok_or_else(|| gpu::fault("a collective", "these ranks were not started on GPUs"))?)
    }

    /// Queues `transfers` on the side stream, behind `ready`, once the members agree on the call.
    ///
    /// # Safety
    /// As for `DeviceBackend::queue`.
    pub(crate) unsafe fn transfer(
        &mut self,
        call: &Call,
        ready: Option<&Arc<dyn Event>>,
        transfers: Vec<Transfer>,
    ) -> Result<()> {
        self.note(&call.description);
        self.sent +=
            transfers.iter().map(|transfer| transfer.bytes_sent(call.members)).sum::<usize>();
        let transport = self.gpu()?;
        transport.backend.agree(call, &[])?;
        ready.map_or(Ok(()), |ready| transport.side.wait(ready))?;
        // SAFETY: the caller's promise.
        unsafe { transport.backend.queue(call, transfers) }
    }

    /// Fills each output with a part from every member. An input has a part for each member if
    /// `per_receiver`, or one for all. Inputs and outputs must be memory of the side stream.
    pub(crate) fn exchange_on_gpu<'a>(
        &mut self,
        members: &Members,
        description: String,
        per_receiver: bool,
        pairs: impl Iterator<Item = (Input<'a>, Output<'a>)>,
    ) -> Result<()> {
        let (route, parts) = (
            Route { per_receiver, ..Route::default() },
            if per_receiver { members.size() } else { 1 },
        );
        let transfers = pairs.map(|(input, output)| {
            let (input, output) = (input.on_gpu()?, output.on_gpu()?.address());
            Ok(Transfer::Move { route, len: input.bytes() / parts, input: input.address(), output })
        });
        // SAFETY: the memory is used and freed in the order of the stream that the transfers run on.
        unsafe {
            self.transfer(
                &Call::new(members, description, 0),
                None,
                transfers.collect::<Result<_>>()?,
            )
        }
    }
}

/// Work that the side stream may still be running. Dropping it makes the compute stream wait for that work.
pub(crate) struct SideStreamWork(Option<(Pending<Arc<dyn Event>>, Place)>);

impl SideStreamWork {
    pub fn nothing() -> Self {
        Self(None)
    }

    /// Runs `queue`, which puts work on the side stream, on the queue's thread.
    pub fn start(
        group: &Group,
        description: String,
        queue: impl FnOnce(&mut Link, &Call) -> Result<()> + Send + 'static,
    ) -> Self {
        let place = group.place().clone();
        let done = group.start(move |link, members| {
            let queued = queue(link, &Call::new(members, description, 0));
            let done = link.gpu().and_then(|transport| Ok(transport.side.record()?));
            // Some of the work may be on the stream, and the rank's thread will get no event to wait for.
            if let (Err(_), Ok(done), Some(compute)) = (&queued, &done, place.gpu()) {
                let _ = compute.wait(done);
            }
            queued.and(done)
        });
        Self(Some((done, group.place().clone())))
    }

    /// Makes the compute stream wait for the work. The host waits only until the work is queued.
    pub fn make_compute_wait(&mut self) -> Result<()> {
        let Some((done, place)) = self.0.take() else { return Ok(()) };
        let done = done.wait()?;
        Ok(place.gpu().map_or(Ok(()), |compute| compute.wait(&done))?)
    }
}

impl Drop for SideStreamWork {
    fn drop(&mut self) {
        let _ = self.make_compute_wait();
    }
}

impl Group {
    /// Connects the members' GPUs now, so that a fault shows before the weights are read.
    pub(crate) fn connect_gpus(&self) -> Result<()> {
        // One rank needs no NCCL.
        if self.size() == 1 {
            return Ok(());
        }
        self.start(|link, members| {
            let call = Call::new(members, "the start of the job".into(), 0);
            // SAFETY: there are no transfers.
            unsafe { link.gpu()?.backend.queue(&call, Vec::new()) }
        })
        .wait()
    }
}
