//! Optimizer steps on shards, with clipping, schedules and loss scaling.
//!
//! [`AdamW`] is built in. Any other optimizer joins the trainer by implementing [`ShardedOptimizer`].

mod adamw;
mod clip;
mod ema;
mod group;
mod moments;
mod optimizer;
mod scaler;
mod schedule;
mod state;

pub use adamw::{AdamW, ParamsAdamW8bit};
pub use clip::{clip_grad_norm, grad_norm};
pub use ema::Ema;
pub use group::ParamGroup;
pub(crate) use optimizer::step_if_finite;
pub use optimizer::{OptimizerConfig, ShardedOptimizer};
pub use scaler::LossScaler;
pub use schedule::Schedule;
