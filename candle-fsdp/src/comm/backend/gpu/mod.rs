//! The transport of ranks that compute on GPUs.
//!
//! Collectives run on a second stream, the *side* stream, through a [`DeviceBackend`]. They leave from the
//! same queue as on a CPU. The queue's thread agrees on each collective with the other ranks' hosts, queues
//! it on the side stream, and tells the rank's own thread which event to make the compute stream wait for.
//! Neither thread waits for the GPU, unless shards are offloaded.
#![allow(unsafe_code)]

mod device;
mod staging;
mod transport;

pub(crate) use device::{DeviceBackend, Transfer};
pub(crate) use transport::GpuTransport;
