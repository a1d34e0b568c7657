//! NCCL's own calls. cudarc's safe wrapper blocks, so it cannot be aborted, and it hides its errors.
//!
//! A non-blocking communicator returns at once from every call. It is then polled, under the same lock, until
//! the call has taken effect. So whoever gets the lock may abort it.

use std::ffi::{CStr, c_int, c_void};
use std::time::{Duration, Instant};

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::CudaStream;
use candle_core::cuda::cudarc::nccl::sys::ncclRedOp_t::ncclSum;
use candle_core::cuda::cudarc::nccl::sys::{
    self, ncclComm_t, ncclConfig_t, ncclDataType_t, ncclResult_t, ncclUniqueId,
};
use parking_lot::Mutex;

use crate::comm::backend::call::{Members, Route};
use crate::comm::backend::gpu::Transfer;
use crate::error::{Error, Result};
use crate::memory::Float;

const ID_LEN: usize = size_of::<ncclUniqueId>();
const BYTES: ncclDataType_t = ncclDataType_t::ncclUint8;

/// A call that is in progress counts as a success, and must then be settled.
fn check(what: &str, result: ncclResult_t) -> Result<()> {
    if matches!(result, ncclResult_t::ncclSuccess | ncclResult_t::ncclInProgress) {
        return Ok(());
    }
    // SAFETY: both return static strings, and the second ignores its argument.
    let [kind, detail] = unsafe {
        [sys::ncclGetErrorString(result), sys::ncclGetLastError(std::ptr::null_mut())]
            .map(|text| CStr::from_ptr(text).to_string_lossy())
    };
    Err(candle_core::Error::Msg(format!("NCCL failed in {what}: {kind}. {detail}")).into())
}

pub(super) fn unique_id() -> Result<Vec<u8>> {
    let mut id = ncclUniqueId { internal: [0; ID_LEN] };
    // SAFETY: `id` is there to be written.
    check("making an id", unsafe { sys::ncclGetUniqueId(&mut id) })?;
    Ok(bytemuck::cast_slice(&id.internal).to_vec())
}

/// NCCL's defaults, but non-blocking.
fn config() -> ncclConfig_t {
    const UNSET: c_int = c_int::MIN;
    ncclConfig_t {
        size: size_of::<ncclConfig_t>(),
        magic: 0xcafe_beef,
        // The version must be no later than this struct's: from 2.30.5, NCCL would read a field from its
        // padding.
        version: 23_000,
        blocking: 0,
        cgaClusterSize: UNSET,
        minCTAs: UNSET,
        maxCTAs: UNSET,
        netName: std::ptr::null(),
        splitShare: UNSET,
        trafficClass: UNSET,
        commName: std::ptr::null(),
        collnetEnable: UNSET,
        CTAPolicy: UNSET,
        shrinkShare: UNSET,
        nvlsCTAs: UNSET,
        nChannelsPerNetPeer: UNSET,
        nvlinkCentricSched: UNSET,
        graphUsageMode: UNSET,
        numRmaCtx: UNSET,
        maxP2pPeers: UNSET,
    }
}

/// An NCCL communicator, which holds `None` once it has been aborted.
pub(super) struct Communicator(Mutex<Option<Live>>);

struct Live {
    handle: ncclComm_t,
    members: Members,
}

// SAFETY: NCCL lets any thread use a communicator, one at a time.
unsafe impl Send for Live {}

impl Communicator {
    /// Starts to connect. [`Self::await_connection`] must follow.
    pub fn connect(stream: &CudaStream, members: Members, id: &[u8]) -> Result<Self> {
        let internal = bytemuck::cast_slice(id)
            .try_into()
            .map_err(|_| Error::Launch(format!("an NCCL id has {} bytes", id.len())))?;
        stream.context().bind_to_thread().w()?;
        let (mut handle, id) = (std::ptr::null_mut(), ncclUniqueId { internal });
        let (size, me) = (members.size() as c_int, members.me as c_int);
        // SAFETY: `handle` is there to be written, and this rank's GPU is the thread's current one.
        let result =
            unsafe { sys::ncclCommInitRankConfig(&mut handle, size, id, me, &mut config()) };
        check("connecting the ranks", result)?;
        Ok(Self(Mutex::new(Some(Live { handle, members }))))
    }

    /// Waits until the ranks are connected, or until `may_wait` fails.
    pub fn await_connection(&self, may_wait: impl Fn() -> Result<()>) -> Result<()> {
        self.with(|live| live.settle("connecting the ranks", may_wait))
    }

    /// Returns any error that has come up since the last call settled. While a call is under way, its own
    /// thread looks for errors.
    pub fn check_health(&self) -> Result<()> {
        let idle = self.0.try_lock();
        idle.as_ref()
            .and_then(|live| live.as_ref())
            .map_or(Ok(()), |live| check("a collective", live.state()?))
    }

    /// Ends whatever is running or waiting, and frees the communicator.
    pub fn abort(&self) {
        if let Some(live) = self.0.lock().take() {
            // SAFETY: the handle is live, no call is under way, and none can start.
            unsafe { sys::ncclCommAbort(live.handle) };
        }
    }

    /// Returns once the transfers are on the stream, as one group, or `may_wait` has failed.
    ///
    /// # Safety
    /// As for `DeviceBackend::queue`.
    pub unsafe fn queue(
        &self,
        transfers: &[Transfer],
        stream: &CudaStream,
        may_wait: impl Fn() -> Result<()>,
    ) -> Result<()> {
        stream.context().bind_to_thread().w()?;
        self.with(|live| {
            // SAFETY: the group is ended whatever happens in it, and the caller answers for the transfers.
            unsafe {
                check("starting a group", sys::ncclGroupStart())?;
                let queue = |transfer: &Transfer| live.queue(*transfer, stream.cu_stream().cast());
                let queued = transfers.iter().try_for_each(queue);
                queued.and(check("a collective", sys::ncclGroupEnd()))?;
            }
            // Until the call has settled, an event that is recorded on the stream could come before the
            // collective.
            live.settle("a collective", may_wait)
        })
    }

    fn with(&self, call: impl FnOnce(&Live) -> Result<()>) -> Result<()> {
        self.0.lock().as_ref().map_or(Err(Error::Launch("NCCL has been aborted".into())), call)
    }
}

impl Live {
    fn state(&self) -> Result<ncclResult_t> {
        let mut state = ncclResult_t::ncclSuccess;
        // SAFETY: the handle is live, and `state` is there to be written.
        let asked = unsafe { sys::ncclCommGetAsyncError(self.handle, &mut state) };
        check("asking for errors", asked).map(|()| state)
    }

    /// Polls until the last call has taken effect. That takes microseconds, unless it has ranks to connect.
    fn settle(&self, what: &str, may_wait: impl Fn() -> Result<()>) -> Result<()> {
        let start = Instant::now();
        loop {
            match self.state()? {
                ncclResult_t::ncclInProgress => may_wait()?,
                state => return check(what, state),
            }
            match start.elapsed() < Duration::from_millis(1) {
                true => std::thread::yield_now(),
                false => std::thread::sleep(Duration::from_millis(1)),
            }
        }
    }

    unsafe fn queue(&self, transfer: Transfer, stream: sys::cudaStream_t) -> Result<()> {
        let (handle, me, size) = (self.handle, self.members.me, self.members.size());
        let at = |address: u64| address as *mut c_void;
        let typed = |float| match float {
            Float::F32 => ncclDataType_t::ncclFloat32,
            Float::Bf16 => ncclDataType_t::ncclBfloat16,
            Float::F16 => ncclDataType_t::ncclFloat16,
        };
        // SAFETY: the caller answers for the memory, with the lengths that `Transfer` describes.
        unsafe {
            match transfer {
                Transfer::Move {
                    route: Route { per_receiver: false, root: None, .. },
                    len,
                    input,
                    output,
                } => check(
                    "an all-gather",
                    sys::ncclAllGather(at(input), at(output), len, BYTES, handle, stream),
                ),
                Transfer::Move {
                    route: Route { per_receiver: false, root: Some(root), .. },
                    len,
                    input,
                    output,
                } => check(
                    "a broadcast",
                    sys::ncclBroadcast(
                        at(input),
                        at(output),
                        len,
                        BYTES,
                        root as i32,
                        handle,
                        stream,
                    ),
                ),
                Transfer::Move {
                    route: Route { per_receiver: true, root, .. },
                    len,
                    input,
                    output,
                } => {
                    let senders = root.map_or(0..size, |root| root..root + 1);
                    for to in (0..size).filter(|_| senders.contains(&me)) {
                        self.send(input + (to * len) as u64, len, to, stream)?;
                    }
                    senders.enumerate().try_for_each(|(place, from)| {
                        self.receive(output + (place * len) as u64, len, from, stream)
                    })
                }
                Transfer::Send { len: 0, .. } | Transfer::Receive { len: 0, .. } => Ok(()),
                Transfer::Send { to, len, input } => self.send(input, len, to, stream),
                Transfer::Receive { from, len, output } => self.receive(output, len, from, stream),
                Transfer::ReduceScatter { float, len, unsharded } => {
                    let own = unsharded + (me * len * float.size()) as u64;
                    check(
                        "a reduce-scatter",
                        sys::ncclReduceScatter(
                            at(unsharded),
                            at(own),
                            len,
                            typed(float),
                            ncclSum,
                            handle,
                            stream,
                        ),
                    )
                }
                Transfer::AllReduce { float, len, values } => check(
                    "an all-reduce",
                    sys::ncclAllReduce(
                        at(values),
                        at(values),
                        len,
                        typed(float),
                        ncclSum,
                        handle,
                        stream,
                    ),
                ),
            }
        }
    }

    unsafe fn send(
        &self,
        address: u64,
        len: usize,
        to: usize,
        stream: sys::cudaStream_t,
    ) -> Result<()> {
        // SAFETY: the caller answers for `len` bytes at `address`.
        check("a send", unsafe {
            sys::ncclSend(address as *const c_void, len, BYTES, to as i32, self.handle, stream)
        })
    }

    unsafe fn receive(
        &self,
        address: u64,
        len: usize,
        from: usize,
        stream: sys::cudaStream_t,
    ) -> Result<()> {
        // SAFETY: the caller answers for `len` bytes at `address`.
        check("a receive", unsafe {
            sys::ncclRecv(address as *mut c_void, len, BYTES, from as i32, self.handle, stream)
        })
    }
}

impl Drop for Communicator {
    /// Aborts a communicator that the watchdog never got.
    fn drop(&mut self) {
        self.abort();
    }
}
