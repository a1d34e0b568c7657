//! The two collectives of sharded training: the all-gather of weights and the reduction of gradients.

mod fp8;
mod gather;
mod gpu;
mod options;
mod reduce;

pub(crate) use gather::{Gathering, Weight};
pub(crate) use options::TransferOptions;
pub use options::{CpuOffload, Fp8};
pub(crate) use reduce::{Gradient, Reduction};
