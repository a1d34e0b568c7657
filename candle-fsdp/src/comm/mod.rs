//! Ranks and the collectives between them.
//!
//! Each rank has one [`queue`], whose thread runs collectives in the order they were asked for, on
//! a [`link`]. The link turns each into streams of bytes, which a [`transport`] moves.

mod cores;
mod environment;
mod gpu;
mod group;
mod launch;
mod link;
#[cfg_attr(not(feature = "mpi"), path = "mpi/absent.rs")]
mod mpi;
mod queue;
mod relay;
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
mod rendezvous;
mod shards;
mod shm;
mod slurm;
mod transport;
mod weights;
mod world;

#[cfg(feature = "emulation")]
pub use gpu::emulation::on_emulated_gpus;
pub use group::Group;
pub use launch::{Launcher, run};
pub(crate) use link::Members;
pub(crate) use queue::Pending;

pub(crate) use weights::{Gathering, Gradient, Reduction, Weight};
pub use world::{Hardware, World};
