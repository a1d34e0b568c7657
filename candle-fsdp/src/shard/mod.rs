//! Sharded weights, and the units that gather them while they run.
//!
//! A [`blueprint`] records what a model's constructor asks for, and a [`sharder`] turns that into a
//! plan. From then on the [`engine`] owns the weights, and every [`call`] of a [`unit`] goes
//! through it.

#![allow(dead_code)]

mod announce;
mod backward;
mod blueprint;
mod call;
mod config;
mod engine;
mod layout;
mod network;
mod param;
mod region;
mod report;
mod residency;
mod sharded;
mod sharder;
mod stack;
mod tensors;
mod trace;
mod unit;
mod usage;

pub(crate) use blueprint::{Blueprint, Supply};
pub use config::{MixedPrecision, ShardConfig};
pub(crate) use layout::Layout;
pub use layout::Placement;
pub use network::Network;
pub(crate) use param::Param;
pub(crate) use region::Region;
pub use report::LoadReport;
pub use sharded::{Sharded, Stats};
pub use sharder::{FullyShard, Sharder};
pub(crate) use stack::FileTensor;
pub use tensors::Tensors;
pub use unit::Unit;
pub(crate) use usage::CURE;
