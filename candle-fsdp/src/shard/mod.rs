//! Sharded weights, and the units that gather them while they run.
//!
//! A [`blueprint`] records what a model's constructor asks for, and a [`sharder`] turns that into a
//! plan. From then on the [`engine`] owns the weights, and every [`call`] of a [`unit`] goes
//! through it.

mod announce;
mod backward;
mod blueprint;
mod call;
mod config;
mod engine;
mod param;
mod residency;
mod sharded;
mod sharder;
mod tensors;
mod trace;
mod unit;
mod usage;

pub(crate) use blueprint::{Blueprint, Supply};
pub use config::{MixedPrecision, ShardConfig};
pub(crate) use param::Param;
pub use sharded::{Sharded, Stats};
pub use sharder::{FullyShard, Sharder};
pub use tensors::Tensors;
pub use unit::Unit;
