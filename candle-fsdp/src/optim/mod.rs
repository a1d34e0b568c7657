//! Optimizer steps and gradient clipping on shards.

mod adamw;
mod clip;

pub use adamw::AdamW;
pub use clip::{clip_grad_norm, grad_norm};
