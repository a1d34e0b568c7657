//! The [`Transport`] of GPU ranks. The hosts' own messages go over sockets if they are small, and through the
//! side stream if not, as when weights are loaded.

use std::sync::Arc;

use candle_fsdp_kernels::gpu::Gpu;

use super::staging::Staging;
use super::{DeviceBackend, Transfer};
use crate::comm::backend::abort::AbortSignal;
use crate::comm::backend::call::{Call, Members, Route};
use crate::comm::backend::rendezvous::MAX_GATHERED;
use crate::comm::backend::transport::{ALIGNMENT, Payload, Transport};
use crate::error::Result;

/// How many bytes pass through the GPU at a time, each way.
const STAGE: usize = 8 << 20;

pub(crate) struct GpuTransport {
    pub side: Arc<dyn Gpu>,
    pub backend: Box<dyn DeviceBackend>,
    pub staging: Staging,
    world: Members,
    abort_signal: Arc<dyn AbortSignal>,
}

impl GpuTransport {
    pub fn new(
        side: Arc<dyn Gpu>,
        backend: Box<dyn DeviceBackend>,
        world: Members,
        abort_signal: Arc<dyn AbortSignal>,
    ) -> Self {
        Self { staging: Staging::default(), side, backend, world, abort_signal }
    }

    /// Waits until the side stream has run all that is queued on it. The device back end aborts a
    /// collective that is stuck.
    pub fn finish(&self) -> Result<()> {
        self.side.record()?.wait()?;
        // An aborted collective ends too, but leaves garbage in its buffers.
        self.abort_signal.check()
    }

    /// Moves the host's bytes between ranks by way of their GPUs.
    fn stage(&mut self, call: &Call, len: usize, input: &[u8], output: &mut [u8]) -> Result<()> {
        let route =
            Route { per_receiver: call.per_receiver, root: call.root, untimed: call.untimed };
        let (sent, _owner) = self.side.allocate(input.len() + output.len())?;
        let received = sent + input.len() as u64;
        // SAFETY: the memory has room for both, and is used and freed in the side stream's order.
        unsafe {
            self.side.upload(input, sent)?;
            self.backend
                .queue(call, vec![Transfer::Move { route, len, input: sent, output: received }])?;
            self.side.download(received, output)?;
        }
        self.abort_signal.check()
    }
}

impl Transport for GpuTransport {
    fn exchange(&mut self, call: &Call, payload: &mut dyn Payload) -> Result<()> {
        let (me, size) = (call.members.me, call.members.size());
        if size == 1 {
            payload.read(0..call.len, &[&[]]);
            return Ok(());
        }
        let senders = call.root.map_or(0..size, |root| root..root + 1);
        let parts = if call.per_receiver { size } else { 1 };
        let is_small = senders.len() * parts * call.len.next_multiple_of(ALIGNMENT) <= MAX_GATHERED;
        if !is_small || call.len == 0 {
            self.backend.agree(call, &[])?;
        }
        let step = if is_small { MAX_GATHERED } else { STAGE / size / ALIGNMENT * ALIGNMENT };
        for chunk in (0..call.len).step_by(step).map(|at| at..call.len.min(at + step)) {
            // The buffers are of `u64`, so that each stream is aligned for any float.
            let padded = chunk.len().next_multiple_of(ALIGNMENT);
            let [mut input, mut output] =
                [usize::from(senders.contains(&me)) * parts, senders.len()]
                    .map(|streams| vec![0u64; streams * padded / size_of::<u64>()]);
            let (input, output): (&mut [u8], &mut [u8]) =
                (bytemuck::cast_slice_mut(&mut input), bytemuck::cast_slice_mut(&mut output));
            for (to, out) in input.chunks_exact_mut(padded).enumerate() {
                payload.write(to, chunk.start, &mut out[..chunk.len()]);
            }
            if is_small {
                let (all, own_part) = (self.backend.agree(call, input)?, me % parts * padded);
                for (out, sent) in output.chunks_exact_mut(padded).zip(&all[senders.clone()]) {
                    out.copy_from_slice(&sent[own_part..][..padded]);
                }
            } else {
                self.stage(call, padded, input, output)?;
            }
            let mut streams: Vec<&[u8]> = vec![&[]; size];
            for (sender, bytes) in senders.clone().zip(output.chunks_exact(padded)) {
                if sender != me {
                    streams[sender] = &bytes[..chunk.len()];
                }
            }
            payload.read(chunk, &streams);
        }
        Ok(())
    }

    fn on_gpu(&mut self) -> Option<&mut GpuTransport> {
        Some(self)
    }
}

impl Drop for GpuTransport {
    /// Ranks leave together, when all have finished on their GPUs, so NCCL can then be aborted with nothing
    /// lost. A rank that is still at a collective gets an error at once, not after the timeout.
    fn drop(&mut self) {
        let world = self.world.clone();
        let call = Call { untimed: true, ..Call::new(&world, "the end of its program".into(), 0) };
        let finished = self.abort_signal.check().and_then(|()| self.finish());
        if let Err(error) = finished.and_then(|()| self.backend.agree(&call, &[])) {
            self.abort_signal.raise_error(&error);
        }
    }
}
