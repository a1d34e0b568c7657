//! The back ends: the ways in which bytes get from one rank to another.
//!
//! Each of `shm`, `mpi`, `nccl` and `fake` has a `connect` that returns a [`Connection`], which is a
//! [`Transport`] and an [`AbortSignal`]. A back end knows nothing of queues or groups.

mod abort;
mod call;
pub(super) mod fake;
mod gpu;
#[cfg_attr(not(feature = "mpi"), path = "mpi/absent.rs")]
pub(super) mod mpi;
#[cfg_attr(not(feature = "cuda"), path = "nccl/absent.rs")]
pub(super) mod nccl;
mod relay;
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
pub(super) mod rendezvous;
pub(super) mod shm;
mod stopwatch;
mod transport;

pub(crate) use abort::{AbortSignal, Failure};
pub(super) use call::{Call, Members, Route, Uneven};
pub(super) use gpu::{GpuTransport, Transfer};
pub(super) use transport::{ALIGNMENT, Connection, Payload, STACK, Transport};
