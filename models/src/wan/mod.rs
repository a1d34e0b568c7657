//! The Wan 2.1 text-to-video transformer, as diffusers' `WanTransformer3DModel`.
//!
//! Under mixed precision the time embedder, the modulation tables and the blocks' layer norms stay in
//! f32, as they do in diffusers.

mod block;
mod condition;
mod config;
mod layers;
mod positions;

use candle_core::{DType, Result, Tensor};
use candle_fsdp::nn::{Linear, ops};
use candle_fsdp::{FullyShard, Sharder, Unit};
use candle_nn::VarBuilder;
pub use config::WanConfig;

use self::block::Block;
use self::condition::ConditionEmbedder;
use self::layers::{Modulation, linear, linear_of_shape};
use crate::limits::invalid;

/// Predicts the flow from clean latents to noise.
pub struct Wan {
    /// A convolution whose stride is its size, which is a linear layer on each patch.
    patch_embedding: Linear,
    condition_embedder: ConditionEmbedder,
    blocks: Vec<Unit<Block>>,
    modulation: Modulation<2>,
    proj_out: Linear,
    config: WanConfig,
    dtype: DType,
}

impl Wan {
    /// Asks `vb` for the tensors of a diffusers checkpoint.
    pub fn new(config: &WanConfig, vb: VarBuilder) -> Result<Self> {
        let (dim, [frames, height, width]) = (config.dim(), config.patch_size());
        let block = |at| Unit::new(vb.pp("blocks").pp(at), |vb| Block::new(config, vb));
        Ok(Self {
            patch_embedding: linear_of_shape(
                (dim, config.in_channels(), frames, height, width),
                vb.pp("patch_embedding"),
            )?,
            condition_embedder: ConditionEmbedder::new(config, vb.pp("condition_embedder"))?,
            blocks: (0..config.0.num_layers).map(block).collect::<Result<_>>()?,
            modulation: Modulation::new(dim, &vb)?,
            proj_out: linear(
                dim,
                config.out_channels() * frames * height * width,
                vb.pp("proj_out"),
            )?,
            config: config.clone(),
            dtype: vb.dtype(),
        })
    }

    /// `latents` is `[batch, channels, frames, height, width]`, `timestep` is `[batch]`, from 0 to
    /// 1,000, and `text` is `[batch, tokens, text_dim]`. They may have any float dtype; the timestep is
    /// never rounded. The result has the latents' size, in the compute dtype.
    pub fn forward(&self, latents: &Tensor, timestep: &Tensor, text: &Tensor) -> Result<Tensor> {
        let (config, (batch, channels, frames, height, width)) = (&self.config, latents.dims5()?);
        let text_fits = matches!(*text.dims(), [samples, _, dim] if samples == batch && dim == config.text_dim());
        if channels != config.in_channels() || timestep.dims() != [batch] || !text_fits {
            return invalid(format!(
                "a Wan of {} channels and text of width {} cannot take latents of {:?}, timesteps of {:?} and text of {:?}",
                config.in_channels(),
                config.text_dim(),
                latents.shape(),
                timestep.shape(),
                text.shape()
            ));
        }
        let grid = config.grid([frames, height, width])?;
        let rotary = positions::rotary_tables(grid, config.0.attention_head_dim, latents.device())?;
        let condition = self.condition_embedder.forward(timestep, &text.to_dtype(self.dtype)?)?;

        let mut x = positions::patchify(&latents.to_dtype(self.dtype)?, grid, config.patch_size())?
            .apply(&self.patch_embedding)?;
        for block in &self.blocks {
            let inputs =
                (x, condition.text.clone(), condition.projected_time.clone(), rotary.clone());
            x = block.call_replayable(inputs, Block::forward)?;
        }
        let [shift, scale] = self.modulation.rows(&condition.time)?;
        let x = ops::modulated_layer_norm(&x, &shift, &scale, config.0.eps as f32)?
            .apply(&self.proj_out)?;
        positions::unpatchify(&x, grid, config.patch_size())
    }
}

impl FullyShard for Wan {
    fn fully_shard(&self, sharder: &mut Sharder) -> Result<()> {
        for block in &self.blocks {
            sharder.shard(&block.module().attn1)?;
            sharder.shard(&block.module().attn2)?;
            sharder.shard(&block.module().ffn)?;
            sharder.shard(block)?;
        }
        Ok(())
    }
}
