//! Collectives on a GPU's memory, which run on the side stream.
#![allow(unsafe_code)]

mod all_to_all;
mod in_flight;
mod link;
mod offload;

pub(super) use all_to_all::send_rows;
pub(super) use in_flight::Reductions;
pub(crate) use link::SideStreamWork;
pub(crate) use offload::{Offloaded, PinnedPool};
