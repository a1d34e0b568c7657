//! The calls into MPI, made safe: one thread at a time, and on buffers that a request owns.
//!
//! The `mpi` crate's own requests borrow their buffers and panic if they are dropped unfinished, which is
//! just what a failed job must do. So this file calls that crate's raw functions.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::mem::MaybeUninit;

use mpi::ffi;
use parking_lot::Mutex;

use crate::error::{Error, Result};

/// Keeps apart the kinds of message that pass between two ranks.
#[derive(Clone, Copy)]
pub(super) enum Tag {
    Header = 1,
    Note,
    NewGroup,
}

/// What a request does. Ranks are numbered within the communicator.
#[derive(Clone, Copy)]
pub(super) enum Operation {
    Send { to: usize, tag: Tag },
    Receive { from: usize, tag: Tag },
    AllGather,
    AllToAll,
    Broadcast { root: usize },
    Scatter { root: usize },
}

/// An MPI communicator. It lives until MPI is finalized.
#[derive(Clone, Copy)]
pub(super) struct Communicator {
    handle: ffi::MPI_Comm,
    pub rank: usize,
    pub size: usize,
}

// SAFETY: a handle is only a name, which any thread may pass to MPI under the library's lock.
unsafe impl Send for Communicator {}
// SAFETY: as for `Send`; nothing changes it.
unsafe impl Sync for Communicator {}

/// Bytes that are aligned for any dtype.
#[derive(Default)]
pub(super) struct Block(Vec<u64>);

impl Block {
    /// The first `len` bytes. The block grows if it must.
    pub fn first(&mut self, len: usize) -> &mut [u8] {
        self.0.resize(self.0.len().max(len.div_ceil(size_of::<u64>())), 0);
        &mut bytemuck::cast_slice_mut(&mut self.0)[..len]
    }
}

#[derive(Default)]
pub(super) struct Buffers {
    pub outgoing: Block,
    pub incoming: Block,
    /// For an all-to-all in which only the start of each member's bytes matters.
    pub counts: Option<Counts>,
}

/// The lengths and offsets of an uneven all-to-all. MPI reads them until the operation ends.
pub(super) struct Counts {
    sent: Vec<c_int>,
    received: Vec<c_int>,
    starts: Vec<c_int>,
}

impl Counts {
    /// The bytes to and from each member.
    pub fn new(sent: Vec<usize>, received: Vec<usize>) -> Self {
        let [sent, received] =
            [sent, received].map(|lens| lens.into_iter().map(|len| len as c_int).collect());
        Self { sent, received, starts: Vec::new() }
    }

    /// Gives each of `members` room for `len` bytes.
    fn lay_out(&mut self, members: usize, len: c_int) -> Result<[*const c_int; 3]> {
        let fits = |lens: &[c_int]| {
            lens.len() == members && lens.iter().all(|one| (0..=len).contains(one))
        };
        assert!(fits(&self.sent) && fits(&self.received));
        let starts = (0..members).map(|member| c_int::try_from(member * len as usize));
        self.starts =
            starts.collect::<std::result::Result<_, _>>().map_err(candle_core::Error::wrap)?;
        Ok([&self.sent, &self.received, &self.starts].map(|numbers| numbers.as_ptr()))
    }
}

impl Buffers {
    pub fn sending(bytes: &[u8]) -> Self {
        let mut buffers = Self::default();
        buffers.outgoing.first(bytes.len()).copy_from_slice(bytes);
        buffers
    }
}

/// An operation under way. If it is dropped, it goes on, and its buffers are never freed.
pub(super) struct Request {
    handle: ffi::MPI_Request,
    buffers: Option<Buffers>,
}

impl Drop for Request {
    fn drop(&mut self) {
        std::mem::forget(self.buffers.take());
    }
}

pub(super) struct Library {
    /// False once MPI is finalized. Every call into MPI holds this lock.
    is_open: Mutex<bool>,
    /// Every rank, numbered host by host.
    pub world: Communicator,
}

impl Library {
    pub fn initialize() -> Result<Self> {
        static WAS_TRIED: Mutex<bool> = Mutex::new(false);
        if std::mem::replace(&mut WAS_TRIED.lock(), true) || mpi::environment::is_initialized() {
            return Err(Error::Launch("a process can join its MPI job only once".into()));
        }
        // SAFETY: this is the process's one start of MPI, and no other thread can use it yet.
        let world = unsafe {
            let (null, wanted) = (std::ptr::null_mut(), ffi::RSMPI_THREAD_SERIALIZED);
            if output(|given| ffi::MPI_Init_thread(null, null.cast(), wanted, given))? < wanted {
                return Err(Error::Launch("this MPI lacks MPI_THREAD_SERIALIZED".into()));
            }
            // By default MPI would exit the process. Communicators that are made later inherit this.
            check(ffi::MPI_Comm_set_errhandler(ffi::RSMPI_COMM_WORLD, ffi::RSMPI_ERRORS_RETURN))?;
            by_host(describe(ffi::RSMPI_COMM_WORLD)?)?
        };
        Ok(Self { is_open: Mutex::new(true), world })
    }

    /// Ends MPI. This blocks until every rank has called it.
    pub fn finalize(&self) -> Result<()> {
        let mut is_open = self.is_open.lock();
        match std::mem::replace(&mut *is_open, false) {
            // SAFETY: it is open and locked, and nothing is called after this.
            true => check(unsafe { ffi::MPI_Finalize() }),
            false => Ok(()),
        }
    }

    fn locked<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        let is_open = self.is_open.lock();
        if *is_open { calls() } else { Err(Error::Launch("MPI has been finalized".into())) }
    }

    /// Makes a communicator of `ranks`. This blocks until all of them have called it.
    pub fn subgroup(&self, ranks: &[usize]) -> Result<Communicator> {
        let (world, ranks) = (self.world.handle, ranks.iter().map(|rank| *rank as c_int));
        let ranks: Vec<c_int> = ranks.collect();
        // SAFETY: the count is that of `ranks`, and each group is freed once, after its last use.
        self.locked(|| unsafe {
            let mut all = output(|all| ffi::MPI_Comm_group(world, all))?;
            let mut some = output(|some| {
                ffi::MPI_Group_incl(all, ranks.len() as c_int, ranks.as_ptr(), some)
            })?;
            let made = output(|made| {
                ffi::MPI_Comm_create_group(world, some, Tag::NewGroup as c_int, made)
            });
            check(ffi::MPI_Group_free(&mut some))?;
            check(ffi::MPI_Group_free(&mut all))?;
            describe(made?)
        })
    }

    /// Starts to move `len` bytes from each sender to each receiver.
    pub fn start(
        &self,
        operation: Operation,
        among: Communicator,
        len: usize,
        mut buffers: Buffers,
    ) -> Result<Request> {
        use Operation::*;
        let count = c_int::try_from(len).map_err(candle_core::Error::wrap)?;
        let sent = if matches!(operation, AllToAll | Scatter { .. }) { among.size } else { 1 };
        let received = if matches!(operation, AllToAll | AllGather) { among.size } else { 1 };
        let out = buffers.outgoing.first(sent * len).as_mut_ptr().cast();
        let into = buffers.incoming.first(received * len).as_mut_ptr().cast();
        let counts =
            buffers.counts.as_mut().map(|counts| counts.lay_out(among.size, count)).transpose()?;
        // SAFETY: both buffers have just been made long enough for the operation, and the request
        // keeps them alive and out of reach until MPI is done with them.
        let handle = self.locked(|| unsafe {
            let (byte, comm) = (ffi::RSMPI_UINT8_T, among.handle);
            output(|request| match operation {
                Send { to, tag } => {
                    ffi::MPI_Isend(out, count, byte, to as c_int, tag as c_int, comm, request)
                }
                Receive { from, tag } => {
                    ffi::MPI_Irecv(into, count, byte, from as c_int, tag as c_int, comm, request)
                }
                AllGather => {
                    ffi::MPI_Iallgather(out, count, byte, into, count, byte, comm, request)
                }
                AllToAll => match counts {
                    Some([sent, received, starts]) => ffi::MPI_Ialltoallv(
                        out, sent, starts, byte, into, received, starts, byte, comm, request,
                    ),
                    None => ffi::MPI_Ialltoall(out, count, byte, into, count, byte, comm, request),
                },
                Broadcast { root } => {
                    let bytes = if root == among.rank { out } else { into };
                    ffi::MPI_Ibcast(bytes, count, byte, root as c_int, comm, request)
                }
                Scatter { root } => ffi::MPI_Iscatter(
                    out,
                    count,
                    byte,
                    into,
                    count,
                    byte,
                    root as c_int,
                    comm,
                    request,
                ),
            })
        })?;
        Ok(Request { handle, buffers: Some(buffers) })
    }

    /// Moves all operations on, and returns the buffers of this one if it has just ended.
    pub fn poll(&self, request: &mut Request) -> Result<Option<Buffers>> {
        // SAFETY: the handle is MPI's own, which it sets to the null request when that ends.
        let ended = self.locked(|| unsafe {
            output(|ended| ffi::MPI_Test(&mut request.handle, ended, ffi::RSMPI_STATUS_IGNORE))
        })?;
        Ok(request.buffers.take_if(|_| ended != 0))
    }

    /// A message of up to `limit` bytes from any rank, if one has come.
    pub fn try_receive(&self, tag: Tag, limit: u16) -> Result<Option<Vec<u8>>> {
        // SAFETY: the receive ends before it returns, and writes at most the `limit` bytes it is given.
        self.locked(|| unsafe {
            let (any, tag, world) = (ffi::RSMPI_ANY_SOURCE, tag as c_int, self.world.handle);
            if output(|found| ffi::MPI_Iprobe(any, tag, world, found, ffi::RSMPI_STATUS_IGNORE))?
                == 0
            {
                return Ok(None);
            }
            let (mut bytes, byte) = (vec![0u8; limit.into()], ffi::RSMPI_UINT8_T);
            let into = bytes.as_mut_ptr().cast();
            let status =
                output(|status| ffi::MPI_Recv(into, limit.into(), byte, any, tag, world, status))?;
            bytes.truncate(output(|len| ffi::MPI_Get_count(&status, byte, len))? as usize);
            Ok(Some(bytes))
        })
    }
}

/// The same ranks, renumbered so that those of one host are consecutive. Rank 0 stays rank 0.
///
/// # Safety
/// MPI must be open, and in use by no other thread.
unsafe fn by_host(all: Communicator) -> Result<Communicator> {
    // SAFETY: the broadcast is of one `i32`, and `host` is freed after its last use.
    unsafe {
        let (shared, no_hints) = (ffi::RSMPI_COMM_TYPE_SHARED, ffi::RSMPI_INFO_NULL);
        let mut host =
            output(|host| ffi::MPI_Comm_split_type(all.handle, shared, 0, no_hints, host))?;
        let mut lowest = all.rank as i32;
        check(ffi::MPI_Bcast((&raw mut lowest).cast(), 1, ffi::RSMPI_INT32_T, 0, host))?;
        check(ffi::MPI_Comm_free(&mut host))?;
        // Ranks with equal keys keep their order.
        describe(output(|sorted| ffi::MPI_Comm_split(all.handle, 0, lowest, sorted))?)
    }
}

/// # Safety
/// MPI must be open, and in use by no other thread, and `handle` must be a communicator's.
unsafe fn describe(handle: ffi::MPI_Comm) -> Result<Communicator> {
    // SAFETY: each call writes one integer.
    let (rank, size) = unsafe {
        (
            output(|rank| ffi::MPI_Comm_rank(handle, rank))?,
            output(|size| ffi::MPI_Comm_size(handle, size))?,
        )
    };
    Ok(Communicator { handle, rank: rank as usize, size: size as usize })
}

/// What `call` writes through its pointer.
///
/// # Safety
/// All zeros must be a valid `T`, as they are for MPI's integers, handles and statuses.
unsafe fn output<T>(call: impl FnOnce(*mut T) -> c_int) -> Result<T> {
    let mut value = MaybeUninit::zeroed();
    check(call(value.as_mut_ptr()))?;
    // SAFETY: it is zeros, or what MPI wrote over them.
    Ok(unsafe { value.assume_init() })
}

fn check(code: c_int) -> Result<()> {
    if code == 0 {
        return Ok(());
    }
    let (mut text, mut len) = ([0u8; ffi::MPI_MAX_ERROR_STRING as usize], 0);
    // SAFETY: `text` is as long as MPI asks, and whoever got `code` still has MPI to itself.
    unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut len) };
    let text = String::from_utf8_lossy(text.get(..len as usize).unwrap_or_default());
    Err(Error::Launch(format!("MPI failed with code {code}: {text}")))
}
