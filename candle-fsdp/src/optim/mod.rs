//! Optimizer steps on shards, with clipping, schedules and loss scaling.

mod adamw;
mod clip;
mod ema;
mod group;
mod scaler;
mod schedule;
mod state;

pub use adamw::AdamW;
pub use clip::{clip_grad_norm, grad_norm};
pub use ema::Ema;
pub use group::ParamGroup;
pub use scaler::LossScaler;
pub use schedule::Schedule;
