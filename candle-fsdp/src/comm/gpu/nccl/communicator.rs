//! NCCL's own calls. cudarc's safe wrapper cannot be aborted from another thread, and hides its errors.

use std::ffi::{CStr, c_void};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::CudaStream;
use candle_core::cuda::cudarc::nccl::sys::{
    self, ncclComm_t, ncclDataType_t, ncclRedOp_t::ncclSum, ncclResult_t, ncclUniqueId,
};
use parking_lot::Mutex;

use crate::comm::Members;
use crate::comm::gpu::Transfer;
use crate::comm::link::Route;
use crate::memory::Float;
use crate::{Error, Result};

pub(super) const ID_LEN: usize = size_of::<ncclUniqueId>();
const BYTES: ncclDataType_t = ncclDataType_t::ncclUint8;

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

pub(super) struct Communicator {
    handle: ncclComm_t,
    members: Members,
    /// Held during a call, so that an abort can wait for one that is about to return.
    busy: Mutex<()>,
    ended: AtomicBool,
}

// SAFETY: NCCL lets any thread use a communicator, one at a time, which `busy` sees to; and it lets
// another thread ask for its errors meanwhile.
unsafe impl Send for Communicator {}
// SAFETY: as above.
unsafe impl Sync for Communicator {}

impl Communicator {
    /// Blocks until every member has called it.
    pub fn connect(stream: &CudaStream, members: Members, id: &[u8]) -> Result<Self> {
        let internal = bytemuck::cast_slice(id)
            .try_into()
            .map_err(|_| Error::Launch(format!("an NCCL id has {} bytes", id.len())))?;
        stream.context().bind_to_thread().w()?;
        let mut handle = std::ptr::null_mut();
        // SAFETY: `handle` is there to be written, and this rank's GPU is the thread's current one.
        let result = unsafe {
            sys::ncclCommInitRank(
                &mut handle,
                members.size() as i32,
                ncclUniqueId { internal },
                members.me as i32,
            )
        };
        check("connecting the ranks", result)?;
        Ok(Self { handle, members, busy: Mutex::new(()), ended: AtomicBool::new(false) })
    }

    /// An error that has come up since a call returned. For the thread that would abort it.
    pub fn check_health(&self) -> Result<()> {
        let mut state = ncclResult_t::ncclSuccess;
        if !self.ended.load(Ordering::SeqCst) {
            // SAFETY: the handle is live until this same thread aborts it.
            check("asking for errors", unsafe {
                sys::ncclCommGetAsyncError(self.handle, &mut state)
            })?;
        }
        check("a collective", state)
    }

    /// Frees the communicator once it has sent all that it owes.
    pub fn destroy(&self) {
        let _idle = self.busy.lock();
        if !self.ended.swap(true, Ordering::SeqCst) {
            // SAFETY: the handle is live and idle, and no call starts on it from now on.
            unsafe { sys::ncclCommDestroy(self.handle) };
        }
    }

    /// Ends whatever is running or blocked, and frees the communicator.
    pub fn abort(&self) {
        if !self.ended.swap(true, Ordering::SeqCst) {
            let _idle = self.busy.try_lock_for(Duration::from_millis(500));
            // SAFETY: the handle is live, and no call starts on it from now on. A call that has held the
            // lock this long is blocked on another rank. NCCL does not promise that an abort under it is
            // safe, but nothing else ends it, and the job has failed already: a crash beats a hang.
            unsafe { sys::ncclCommAbort(self.handle) };
        }
    }

    fn grouped(
        &self,
        stream: &CudaStream,
        calls: impl FnOnce(sys::cudaStream_t) -> Result<()>,
    ) -> Result<()> {
        let _busy = self.busy.lock();
        if self.ended.load(Ordering::SeqCst) {
            return Err(Error::Launch("NCCL has been aborted".into()));
        }
        stream.context().bind_to_thread().w()?;
        // SAFETY: these take no arguments, and the group is ended whatever happens in it.
        unsafe {
            check("starting a group", sys::ncclGroupStart())?;
            let queued = calls(stream.cu_stream().cast());
            queued.and(check("a collective", sys::ncclGroupEnd()))
        }
    }

    /// Sends `len` bytes from the first of `members`, which are ranks of this communicator, to the rest.
    ///
    /// # Safety
    /// As for `Fabric::queue`.
    pub unsafe fn pass_on(
        &self,
        address: u64,
        len: usize,
        members: &Members,
        stream: &CudaStream,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        self.grouped(stream, |stream| unsafe {
            match members.me {
                0 => members.ranks[1..]
                    .iter()
                    .try_for_each(|rank| self.send(address, len, *rank, stream)),
                _ => self.receive(address, len, members.ranks[0], stream),
            }
        })
    }

    /// # Safety
    /// As for `Fabric::queue`.
    pub unsafe fn queue(&self, transfers: &[Transfer], stream: &CudaStream) -> Result<()> {
        self.grouped(stream, |stream| {
            // SAFETY: the caller's promise.
            let queue = |transfer: &Transfer| unsafe { self.queue_one(*transfer, stream) };
            transfers.iter().try_for_each(queue)
        })
    }

    unsafe fn queue_one(&self, transfer: Transfer, stream: sys::cudaStream_t) -> Result<()> {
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
                    route: Route { personal: false, root: None, .. },
                    len,
                    input,
                    output,
                } => check(
                    "an all-gather",
                    sys::ncclAllGather(at(input), at(output), len, BYTES, handle, stream),
                ),
                Transfer::Move {
                    route: Route { personal: false, root: Some(root), .. },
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
                    route: Route { personal: true, root, .. },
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
                Transfer::ReduceScatter { float, len, whole } => {
                    let own = whole + (me * len * float.size()) as u64;
                    check(
                        "a reduce-scatter",
                        sys::ncclReduceScatter(
                            at(whole),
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
    /// For one that the watchdog never got.
    fn drop(&mut self) {
        self.abort();
    }
}
