//! The back end of GPU ranks: NCCL and the sockets to rank 0, as a [`DeviceBackend`].
#![allow(unsafe_code)]

mod communicator;
mod device;
mod watchdog;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use candle_core::Device;
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::CudaStream;
use candle_fsdp_kernels::gpu::cuda::Cuda;
use candle_fsdp_kernels::gpu::{Gpu, silence_attention_paths};

use self::communicator::{Communicator, unique_id};
use self::watchdog::Watchdog;
use super::abort::AbortSignal;
use super::call::{Call, Members};
use super::gpu::{DeviceBackend, GpuTransport, Transfer};
use super::rendezvous::ControlSockets;
use super::stopwatch::Stopwatch;
use super::transport::Connection;
use crate::comm::env::RankEnv;
use crate::error::{Error, Result};
use crate::memory::Place;

/// Opens this rank's GPU, after `meet` has connected it to rank 0. NCCL itself connects at a group's first
/// collective.
pub(crate) fn connect(
    rank_env: &RankEnv,
    timeout: Duration,
    meet: impl FnOnce() -> Result<Arc<ControlSockets>>,
) -> Result<Connection> {
    let sockets = meet()?;
    let start = || {
        let device = device::open(rank_env.local_rank)?;
        // The side stream is from candle's own context, and has priority over compute, so that a collective
        // starts as soon as it can.
        let stream = device.cuda_stream().context().new_stream_with_priority(-1).w()?;
        let side = Arc::new(Cuda::new(stream.clone())?);
        side.keep_memory_pool_warm()?;
        let watchdog = Watchdog::start(sockets.clone(), timeout)?;
        let groups = HashMap::new();
        let nccl = Nccl {
            side: side.clone(),
            stream,
            sockets: sockets.clone(),
            timeout,
            groups,
            watchdog,
        };
        if rank_env.local_rank > 0 {
            silence_attention_paths();
        }
        let place = Place::of(&Device::Cuda(device))?;
        let world = Members::all(rank_env.rank, rank_env.size);
        let transport = GpuTransport::new(side, Box::new(nccl), world.clone(), sockets.clone());
        Ok(Connection {
            transport: Box::new(transport),
            abort_signal: sockets.clone(),
            world,
            place,
        })
    };
    start().inspect_err(|error: &Error| sockets.raise_error(error))
}

struct Nccl {
    side: Arc<Cuda>,
    stream: Arc<CudaStream>,
    sockets: Arc<ControlSockets>,
    timeout: Duration,
    /// Each group's communicator. All use one stream, in the queue's order, so they cannot deadlock each
    /// other.
    groups: HashMap<Arc<[usize]>, Arc<Communicator>>,
    watchdog: Watchdog,
}

impl Nccl {
    /// A group gets its communicator at its first collective. Its first member sends the others the id.
    fn communicator(&mut self, call: &Call) -> Result<Arc<Communicator>> {
        let members = call.members;
        if let Some(communicator) = self.groups.get(&members.ranks) {
            return Ok(communicator.clone());
        }
        let own = if members.me == 0 { unique_id()? } else { Vec::new() };
        let connecting = Call::new(members, format!("connecting NCCL for {}", call.description), 0);
        let ids = self.agree(&connecting, &own)?;
        let communicator = Arc::new(Communicator::connect(&self.stream, members.clone(), &ids[0])?);
        self.watchdog.watch(communicator.clone());
        communicator.await_connection(self.may_wait(&connecting))?;
        self.groups.insert(members.ranks.clone(), communicator.clone());
        Ok(communicator)
    }

    /// A check that fails once the job has failed or the timeout has passed. Every member has come to the
    /// call by now, so even an untimed call has that limit.
    fn may_wait<'a>(&'a self, call: &'a Call) -> impl Fn() -> Result<()> + 'a {
        let start = Stopwatch::start();
        move || match start.elapsed() > self.timeout {
            true => Err(call.timed_out(self.timeout)),
            false => self.sockets.check(),
        }
    }
}

impl DeviceBackend for Nccl {
    fn agree(&mut self, call: &Call, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.sockets.all_gather(call, own, self.timeout)
    }

    unsafe fn queue(&mut self, call: &Call, transfers: Vec<Transfer>) -> Result<()> {
        let communicator = self.communicator(call)?;
        // SAFETY: the caller's promise.
        let queued = unsafe { communicator.queue(&transfers, &self.stream, self.may_wait(call)) };
        // If the communicator was aborted, report the cause of the abort, not NCCL's error.
        self.sockets.check().and(queued)?;
        self.watchdog.expect(self.side.record()?, call.timed_out(self.timeout));
        Ok(())
    }
}
