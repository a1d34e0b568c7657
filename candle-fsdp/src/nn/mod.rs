//! All of `candle_nn`, made trainable, and fused layers that it lacks.
//!
//! `candle_nn`'s fused norms, softmax and rope have no backward and silently cut the gradient, and many of its
//! layers fail or lose their sums in bf16. This module replaces those under the same names and signatures, and
//! re-exports the rest, so `use candle_fsdp::nn as candle_nn` ports a file. None of it needs sharding.
//!
//! On the CPU and on CUDA our layers take f32, bf16 and f16 in any mix, sum in f32, and return the dtype of their
//! first argument. On other devices, and in f64, they run on candle's own ops.
//!
//! Backward frees what a layer saved as it passes, so a second backward through it is an error.
//!
//! [`Function`] makes a fused op of your own.

pub mod activation;
pub mod attention;
pub mod batch_norm;
pub mod conv;
mod dropout;
pub mod embedding;
mod function;
pub mod group_norm;
mod grouped;
pub mod linear;
mod lora;
pub mod loss;
mod matrix;
mod norm;
mod operand;
mod residual;
pub mod rnn;
pub mod rotary_emb;
mod routing;
mod softmax;
mod split;
mod tiles;
mod token_rows;
mod token_split;
pub mod video;
mod widened;

pub use attention::{Attention, Mask};
pub use batch_norm::{BatchNorm, batch_norm};
pub use candle_nn::*;
pub use conv::{
    Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d, conv_transpose1d, conv_transpose1d_no_bias,
    conv_transpose2d, conv_transpose2d_no_bias, conv1d, conv1d_no_bias, conv2d, conv2d_no_bias,
};
pub use dropout::Dropout;
pub use embedding::{Embedding, embedding};
pub use function::Function;
pub use group_norm::{GroupNorm, group_norm};
pub use linear::{Linear, linear, linear_b, linear_no_bias};
pub use norm::{LayerNorm, RmsNorm, layer_norm, layer_norm_no_bias, rms_norm};
pub use rnn::{GRU, LSTM, gru, lstm};
pub use routing::Routing;
pub use tiles::in_tiles;
pub use token_split::TokenSplit;
pub use widened::{PReLU, prelu};

pub use crate::random::is_training;

/// The norms, under the path that `candle_nn` has for them.
pub mod layer_norm {
    pub use candle_nn::LayerNormConfig;

    pub use super::norm::{LayerNorm, RmsNorm, layer_norm, layer_norm_no_bias, rms_norm};
}

/// Functions without weights of their own.
pub mod ops {
    pub use candle_nn::ops::*;

    pub use super::activation::{gelu, gelu_erf, gelu_mul, silu_mul, swiglu};
    pub use super::dropout::{Dropout, dropout};
    pub use super::grouped::grouped_linear;
    pub use super::norm::functions::{
        layer_norm, modulated_layer_norm, modulated_rms_norm, rms_norm,
    };
    pub use super::residual::{add, gated_add, scale};
    pub use super::softmax::softmax_last_dim;
    pub use super::split::split;
    pub use super::widened::{in_f32, log_softmax, softmax};
}
