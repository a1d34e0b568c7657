//! Sharded weights, and the units that gather them while they run.
//!
//! A [`blueprint`] records what a model's constructor asks for, a [`sharder`] picks its units, and
//! they become a [`plan`]. From then on the [`engine`] owns the weights, and every [`call`] of a [`unit`] goes
//! through it.

mod access;
mod announce;
mod backward;
mod blueprint;
mod call;
mod caller;
mod config;
mod engine;
mod exchange;
mod experts;
mod fingerprint;
mod kept;
mod layer;
mod layout;
mod left_out;
mod modules;
mod network;
mod outline;
mod param;
mod plan;
mod prefetch;
mod record;
mod reduce;
mod region;
mod report;
mod residency;
mod scopes;
mod sharded;
mod sharder;
mod stack;
mod tensors;
mod tied;
mod trace;
mod unit;
mod usage;

pub(crate) use blueprint::{ModelSpec, WeightSource};
pub use config::{
    AutoWrap, BackwardPrefetch, Lora, MixedPrecision, ModuleInfo, ParallelPlan, Policy, Reshard,
    ShardConfig, Strategy,
};
pub use exchange::all_to_all;
pub use experts::Experts;
pub(crate) use kept::Kept;
pub(crate) use layer::{Adapter, Layer};
pub(crate) use layout::Layout;
pub use layout::Placement;
pub(crate) use network::Handle;
pub use network::Network;
pub use outline::UnitRecord;
pub(crate) use param::Param;
pub use record::WeightRecord;
pub(crate) use region::Region;
pub use report::LoadReport;
pub use scopes::{GradientScope, defer_all_reduce, frozen, no_sync};
pub use sharded::{Sharded, Stats};
pub use sharder::{FullyShard, Sharder};
pub(crate) use stack::FileTensor;
pub use stack::stack;
pub use tensors::Tensors;
pub use tied::tied_name;
pub use unit::Unit;
pub(crate) use usage::CURE;
