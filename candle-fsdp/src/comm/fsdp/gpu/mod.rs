//! Gathers and reductions of ranks that compute on GPUs.
#![allow(unsafe_code)]

mod gather;
mod reduce;

pub(crate) use gather::GpuGathering;
pub(super) use gather::start_gather;
pub(super) use reduce::start_reduce;
