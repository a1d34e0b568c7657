//! NCCL as the [`Fabric`]. Only a real GPU can test this module.

mod communicator;
mod watchdog;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::{CudaContext, CudaStream};
use candle_core::{CudaDevice, DType, Device, Tensor};
use candle_fsdp_kernels::gpu::Gpu;
use candle_fsdp_kernels::gpu::cuda::Cuda;

use self::communicator::{Communicator, ID_LEN, unique_id};
use self::watchdog::Watchdog;
use super::{Fabric, GpuTransport, Transfer};
use crate::comm::environment::Placement;
use crate::comm::queue::Queue;
use crate::comm::{Group, Members, rendezvous};
use crate::memory::Place;
use crate::{Error, Result};

pub(in crate::comm) fn join(placement: Option<&Placement>, timeout: Duration) -> Result<Group> {
    let alone = Placement::alone();
    let placement = placement.unwrap_or(&alone);
    let (id, alarm) = rendezvous::meet(placement, timeout, unique_id)?;
    let start = || {
        let device = open_device(placement.local_rank)?;
        // From candle's own context, and ahead of compute, so that a collective starts as soon as it can.
        let stream = device.cuda_stream().context().new_stream_with_priority(-1).w()?;
        let side = Arc::new(Cuda::new(stream.clone())?);
        side.keep_memory_pool_warm()?;
        let world = Members { ranks: (0..placement.size).collect(), me: placement.rank };
        let watchdog = Watchdog::start(alarm.clone(), timeout)?;
        let all = watchdog.connect(&stream, &world, &id)?;
        let nccl = Nccl {
            side: side.clone(),
            stream,
            groups: HashMap::from([(world.ranks.clone(), all.clone())]),
            all,
            watchdog,
        };
        let transport = GpuTransport::new(side, Box::new(nccl), world, alarm.clone(), timeout)?;
        let group = Group::of_all(
            Queue::start(Box::new(transport), alarm.clone())?,
            placement.rank,
            placement.size,
        );
        // The first collective connects the ranks, under the timeout, so it must not be a patient one.
        group.barrier()?;
        Ok(group.at(Place::of(&Device::Cuda(device))?))
    };
    start().inspect_err(|error: &Error| alarm.raise(&error.to_string()))
}

fn open_device(local_rank: usize) -> Result<CudaDevice> {
    let count = CudaContext::device_count()
        .map_err(|cause| Error::Launch(format!("no GPU can be used: {cause}")))?;
    // A launcher may show each rank only its own GPU. If two ranks end up on one, NCCL says so.
    let Some(ordinal) = local_rank.checked_rem(count as usize) else {
        return Err(Error::Launch("no GPU can be used: the driver shows none".into()));
    };
    // A real stream: candle's default is a different one on each thread.
    let device = CudaDevice::new_with_stream(ordinal)?;
    // SAFETY: nothing has been allocated yet, and `gpu::link` orders the two streams with events of its
    // own. cudarc's would add two to every allocation, and miss the side stream's uses all the same.
    unsafe { device.disable_event_tracking() };
    // candle loads its kernels at their first use, which would otherwise come after the weights are read.
    let on_gpu = Device::Cuda(device.clone());
    Tensor::zeros(1, DType::F32, &on_gpu).and_then(|zero| zero.neg()).map_err(|cause| {
        Error::Launch(format!(
            "GPU {ordinal} cannot run candle's kernels: {cause}; build with CUDA_COMPUTE_CAP set to this \
             GPU's compute capability (80 for an A100, 90 for an H100), and with a CUDA toolkit that is no \
             newer than the driver"
        ))
    })?;
    Ok(device)
}

struct Nccl {
    side: Arc<Cuda>,
    stream: Arc<CudaStream>,
    all: Arc<Communicator>,
    /// All work on one stream, in the queue's order, so they cannot deadlock each other.
    groups: HashMap<Arc<[usize]>, Arc<Communicator>>,
    watchdog: Watchdog,
}

impl Nccl {
    /// A group gets its communicator at its first collective. Its first member sends the others the id.
    fn communicator(&mut self, members: &Members) -> Result<Arc<Communicator>> {
        if let Some(communicator) = self.groups.get(&members.ranks) {
            return Ok(communicator.clone());
        }
        let (address, _memory) = self.side.allocate(ID_LEN)?;
        let mut id = if members.me == 0 { unique_id()? } else { vec![0; ID_LEN] };
        // SAFETY: the memory is ours and as long as an id, and the download waits for the stream.
        self.watchdog.timed(|| unsafe {
            self.side.upload(&id, address)?;
            self.all.pass_on(address, ID_LEN, members, &self.stream)?;
            Ok(self.side.download(address, &mut id)?)
        })?;
        let communicator = self.watchdog.connect(&self.stream, members, &id)?;
        self.groups.insert(members.ranks.clone(), communicator.clone());
        Ok(communicator)
    }
}

impl Fabric for Nccl {
    unsafe fn queue(&mut self, members: &Members, transfers: Vec<Transfer>) -> Result<()> {
        let communicator = self.communicator(members)?;
        // The first collective between two ranks connects them, which blocks until both have come.
        // SAFETY: the caller's promise.
        self.watchdog.timed(|| unsafe { communicator.queue(&transfers, &self.stream) })
    }
}
