//! [`Group`] and its collectives, on any back end.
//!
//! Each rank has one [`queue`], whose thread runs collectives in the order in which they were asked for,
//! on a [`Link`]. The link turns each collective into streams of bytes, which the transport moves.

mod all_to_all;
mod gpu;
mod group;
mod link;
mod profiling;
mod queue;
mod shards;
mod slices;
mod tensors;
mod values;

pub(crate) use all_to_all::{Routes, check_counts};
pub(super) use gpu::SideStreamWork;
pub(crate) use gpu::{Offloaded, PinnedPool};
pub use group::Group;
pub(super) use link::Link;
pub(crate) use queue::Pending;
pub(super) use shards::{Piece, Summand};
pub(super) use slices::AllToAllSlices;
