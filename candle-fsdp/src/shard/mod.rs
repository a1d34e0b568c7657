//! Sharded weights, and the units that gather them while they run.
//!
//! The folders build on each other in this order: [`config`] has the options, [`experts`] and [`sequence`]
//! the exchanges of tokens, [`param`] one sharded weight, [`runtime`] the engine that runs each pass, and [`build`] the way
//! from a constructor to an engine. The files beside this one are what a model's author sees.

mod access;
mod build;
mod config;
mod expert_unit;
mod experts;
mod guards;
mod layer;
mod network;
mod outline;
mod param;
mod record;
mod report;
mod runtime;
pub(crate) mod sequence;
mod sharded;
mod sharder;
mod stack;
mod tensors;
mod tied;
mod unit;

pub(crate) use build::{Adapter, ModelSpec, TOKEN_ROWS, TokenRows, WeightSource, start_token_rows};
pub use config::{
    AutoWrap, BackwardPrefetch, BaseDtype, Lora, MixedPrecision, ModuleInfo, ParallelPlan,
    Placement, Policy, Reshard, ShardConfig, Strategy,
};
pub use experts::{Experts, all_to_all};
pub use guards::{GradientScope, defer_all_reduce, frozen, no_sync};
pub(crate) use layer::Layer;
pub(crate) use network::Handle;
pub use network::Network;
pub use outline::UnitRecord;
pub(crate) use param::{FileTensor, Layout, Param, Region, values_of};
pub use record::WeightRecord;
pub use report::LoadReport;
pub(crate) use runtime::{CURE, Engine, Kept, Split, Towards};
pub use sharded::{Sharded, Stats};
pub use sharder::{FullyShard, Sharder};
pub use stack::stack;
pub use tensors::Tensors;
pub(crate) use tensors::{emptied, flatten, refill};
pub use tied::tied_name;
pub use unit::Unit;
