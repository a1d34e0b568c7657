//! Trainable models for [`candle_fsdp`], with the tensor names and numerics of Hugging Face's.
//!
//! Each is written for one device. Built from a plain `VarBuilder` it runs unsharded; built by a
//! [`candle_fsdp::ShardedVarBuilder`] it is sharded block by block.
#![warn(missing_docs)]

pub mod llama;
pub mod wan;

mod limits;
