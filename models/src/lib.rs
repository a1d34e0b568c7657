//! Trainable models for [`candle_fsdp`], with the tensor names and numerics of Hugging Face's.
//!
//! Each is written for one device. Built from a plain `VarBuilder` it runs unsharded; built by a
//! [`candle_fsdp::ShardedVarBuilder`] it is sharded block by block.
#![warn(missing_docs)]

pub mod decoder;
pub mod wan;

mod limits;

/// The [`decoder`], under the name of one of its families.
pub mod llama {
    pub use crate::decoder::{Decoder as Llama, DecoderConfig as LlamaConfig};
}

/// The [`decoder`], under the name of one of its families.
pub mod qwen3_moe {
    pub use crate::decoder::{Decoder as Qwen3Moe, DecoderConfig as Qwen3MoeConfig};
}
