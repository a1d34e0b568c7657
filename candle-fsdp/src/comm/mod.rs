//! Ranks and the collectives between them.
//!
//! Each rank has one [`queue`], whose thread runs collectives in the order they were asked for, on
//! a [`link`]. The link turns each into streams of bytes, which a [`transport`] moves.

mod all_to_all;
mod cores;
mod environment;
mod fp8;
mod gather;
mod gpu;
mod group;
mod launch;
mod link;
mod mirror;
#[cfg_attr(not(feature = "mpi"), path = "mpi/absent.rs")]
mod mpi;
mod parcels;
mod queue;
mod reduce;
mod relay;
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
mod rendezvous;
mod shards;
mod shm;
mod slurm;
mod spans;
mod stopwatch;
mod timeline;
mod traffic;
mod transit;
mod transport;
mod world;

pub(crate) use all_to_all::{Routes, check_counts};
pub(crate) use gather::{Gathering, Weight};
pub use group::Group;
pub use launch::{Job, Launcher, StopSignal, run};
pub(crate) use link::Members;
pub(crate) use mirror::as_first_rank;
pub(crate) use queue::Pending;

pub(crate) use reduce::{Gradient, Reduction};
pub use spans::Span;
pub use timeline::Timeline;
pub use traffic::{Collective, Sent, Traffic};
pub(crate) use transit::TransferOptions;
pub use transit::{CpuOffload, Fp8};
pub use world::{Hardware, World};
