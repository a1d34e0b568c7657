//! CPU kernels for candle-fsdp: slices in, slices out.
//!
//! Every kernel reads f32, bf16 or f16 ([`Values`]), computes in f32, and sets or adds to its
//! output ([`Target`]). Work is cut into pieces that do not depend on the number of threads, so
//! neither do the results.
//!
//! This crate is an implementation detail of `candle-fsdp`, which checks shapes before calling it.
//! A kernel panics on lengths that contradict each other.

pub mod adamw;
pub mod attention;
pub mod matmul;
pub mod memory;
pub mod norm;
pub mod pointwise;
pub mod reduce;
pub mod rope;
pub mod softmax;

mod isa;
mod math;
mod parallel;
mod values;

pub use isa::Isa;
pub use parallel::Rows;
pub use values::{Target, Values, ValuesMut};

#[cfg(test)]
mod testing;
