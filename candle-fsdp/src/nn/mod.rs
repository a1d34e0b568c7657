//! Trainable fused layers, with the names and signatures of `candle_nn`'s where it has them.
//!
//! `candle_nn`'s fused norms, softmax and rope have no backward and silently cut the gradient.
//! The layers here have a backward, and need no sharding to be used.
//!
//! On the CPU and on CUDA they take f32, bf16 and f16 in any mix, sum in f32, and return the dtype of their
//! first argument. On other devices, and in f64, they run on candle's own ops.
//!
//! Backward frees what a layer saved as it passes, so a second backward through it is an error.
//!
//! [`Function`] makes a fused op of your own.

mod activation;
pub(crate) mod attention;
mod dropout;
mod embedding;
mod function;
mod grouped;
mod linear;
mod lora;
pub mod loss;
mod matrix;
mod norm;
mod operand;
mod residual;
pub mod rotary_emb;
mod routing;
mod softmax;
mod split;
mod tiles;
mod token_rows;
mod token_split;

pub use attention::{Attention, Mask};
pub use candle_nn::LayerNormConfig;
pub use dropout::Dropout;
pub use embedding::{Embedding, embedding};
pub use function::Function;
pub use linear::{Linear, linear, linear_b, linear_no_bias};
pub use norm::{LayerNorm, RmsNorm, layer_norm, layer_norm_no_bias, rms_norm};
pub use routing::Routing;
pub use tiles::in_tiles;
pub use token_split::TokenSplit;

pub use crate::random::is_training;

/// Fused functions without weights of their own.
pub mod ops {
    pub use super::activation::{gelu, gelu_erf, gelu_mul, silu_mul, swiglu};
    pub use super::dropout::dropout;
    pub use super::grouped::grouped_linear;
    pub use super::norm::functions::{
        layer_norm, modulated_layer_norm, modulated_rms_norm, rms_norm,
    };
    pub use super::residual::{add, gated_add, scale};
    pub use super::softmax::softmax_last_dim;
    pub use super::split::split;
}
