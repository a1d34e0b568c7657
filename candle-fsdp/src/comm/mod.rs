//! Ranks and the collectives between them.
//!
//! Each rank has one [`queue`], whose thread runs collectives in the order they were asked for, on
//! a [`link`]. The link turns each into streams of bytes, which a [`transport`] moves.

mod environment;
mod gpu;
mod group;
mod launch;
mod link;
mod queue;
mod shards;
mod shm;
mod transport;
mod world;

pub use group::Group;
pub use launch::{Launcher, run};
pub(crate) use link::Members;
pub(crate) use queue::Pending;
pub(crate) use shards::{Piece, Sharding, Summand};
pub use world::{Hardware, World};
