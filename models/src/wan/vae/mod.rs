//! The video autoencoders of Wan 2.1 and 2.2, as diffusers' `AutoencoderKLWan`, for inference in f32.
//!
//! Frames pass through one at a time, and each convolution keeps the last two that it saw, so memory does not
//! grow with a clip's length. Loading is a collective. Every rank then has all the weights, and works alone.

mod config;
mod decoder;
mod encoder;
mod files;
mod layers;
mod original;
mod shapes;
mod statistics;

use candle_core::{DType, Tensor};
use candle_fsdp::{Group, Result, Source};
use candle_nn::VarBuilder;
pub use config::VaeConfig;
pub use decoder::Decoder;
pub use encoder::Encoder;
pub use files::open;

/// Both halves of the autoencoder. A program that needs only one saves memory by loading that alone.
#[derive(Clone)]
pub struct Vae {
    /// From frames to latents.
    pub encoder: Encoder,
    /// From latents to frames.
    pub decoder: Decoder,
}

impl Vae {
    /// Loads what [`open`] finds, onto each rank's device.
    pub fn load(source: Source, ranks: &Group) -> Result<Self> {
        load(source, ranks, Self::new)
    }

    /// Takes the weights under diffusers' names.
    pub fn new(config: &VaeConfig, vb: VarBuilder) -> candle_core::Result<Self> {
        Ok(Self { encoder: Encoder::new(config, vb.clone())?, decoder: Decoder::new(config, vb)? })
    }

    /// The sizes.
    pub fn config(&self) -> &VaeConfig {
        self.encoder.config()
    }

    /// See [`Encoder::encode`].
    pub fn encode(&self, frames: impl IntoIterator<Item = Result<Tensor>>) -> Result<Tensor> {
        self.encoder.encode(frames)
    }

    /// See [`Decoder::decode`].
    pub fn decode(&self, latents: &Tensor, take: impl FnMut(Tensor) -> Result<()>) -> Result<()> {
        self.decoder.decode(latents, take)
    }
}

fn load<M>(
    source: Source,
    ranks: &Group,
    construct: fn(&VaeConfig, VarBuilder) -> candle_core::Result<M>,
) -> Result<M> {
    let (files, config) = open(source, ranks)?;
    Ok(construct(&config, files.var_builder(DType::F32)?)?)
}
