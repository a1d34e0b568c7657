//! The compute kernels of candle-fsdp, for CPUs and GPUs: slices in, slices out.
//!
//! The functions at the top of this crate take an [`Input`] or [`Output`] in either kind of memory, and
//! run the kernel of [`cpu`] or [`gpu`]. Every kernel reads f32, bf16 or f16, computes in f32, and sets
//! or adds to its output. Sums are taken in a fixed order, so results repeat bit for bit. The one exception
//! is the backward pass of cuDNN's attention, unless it is asked to be deterministic.
//!
//! This crate is an implementation detail of `candle-fsdp`, which checks shapes before calling it.
//! A kernel panics on lengths that contradict each other.

pub mod console;
pub mod cpu;
pub mod gpu;
pub mod memory;

mod attention;
mod conv3d;
mod dispatch;
mod fp8;
mod settings;
mod windows;

pub use attention::{Attention, Mask, Segment};
pub use conv3d::{Conv3d, Resample};
pub use dispatch::*;
pub use fp8::{Code, Fp8Format, Fp8Run};
pub use settings::{
    AdamWStep, Dropout, Float, LogitScale, Moments8, Norm, Product, Rope, Rows, Strided,
};
pub use windows::Windows;

#[cfg(test)]
mod testing;
