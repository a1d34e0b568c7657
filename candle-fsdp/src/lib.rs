//! Fully sharded data-parallel training for candle.
//!
//! Each rank of a [`World`] holds a slice of every weight, of its gradient and of its optimizer
//! state. A model marks its boundaries with [`Unit`] and picks among them in [`FullyShard`]. A
//! [`ShardedVarBuilder`] builds it, and from then on each unit gathers its weights only while it runs.
//! The loss's own `backward()` and any candle optimizer work on the result.
//!
//! Models that are to be trained should take their norms, softmax and rope from [`nn`], since
//! `candle_nn`'s cut the gradient.
#![warn(missing_docs)]

pub mod checkpoint;
pub mod data;
pub mod nn;
pub mod optim;
pub mod train;

mod autograd;
mod check;
mod comm;
mod error;
mod hash;
mod launch;
mod load;
mod memory;
mod mesh;
mod pattern;
mod random;
mod shard;

pub use autograd::{NoGrad, no_grad};
pub use candle_fsdp_kernels::Fp8Format;
pub use candle_fsdp_kernels::memory::ReusingAllocator;
#[doc(hidden)]
pub use candle_fsdp_kernels::{console::say, warn};
pub use check::{Agreement, check_against_recorded, check_against_unsharded};
pub use checkpoint::Export;
pub use comm::{
    Collective, CpuOffload, Fp8, Group, Hardware, Sent, Span, Timeline, Traffic, World,
};
pub use error::{Error, Result};
#[doc(hidden)]
pub use launch::Launcher;
pub use launch::{Job, StopSignal, run};
pub use load::{Initial, ModelFiles, Renaming, ShardedVarBuilder, Source, Strictness};
#[doc(hidden)]
pub use load::{Variant, read_header};
pub use mesh::Mesh;
pub use nn::attention::use_deterministic_algorithms;
pub use random::{EvalMode, RandomState, eval_mode};
pub use shard::{
    AutoWrap, BackwardPrefetch, BaseDtype, Experts, FullyShard, GradientScope, LoadReport, Lora,
    MixedPrecision, ModuleInfo, Network, ParallelPlan, Placement, Policy, Reshard, ShardConfig,
    Sharded, Sharder, Stats, Strategy, Tensors, Unit, UnitRecord, WeightRecord, all_to_all,
    defer_all_reduce, frozen, no_sync, stack, tied_name,
};
