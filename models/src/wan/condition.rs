//! The embeddings of the timestep and of the text.

use candle_core::{DType, Result, Tensor};
use candle_fsdp::nn::Linear;
use candle_nn::VarBuilder;

use super::WanConfig;
use super::layers::{Mlp, linear};

const MAX_PERIOD: f64 = 10_000.;

pub(super) struct ConditionEmbedder {
    frequencies: Tensor,
    time_embedder: [Linear; 2],
    time_proj: Linear,
    text_embedder: Mlp,
}

pub(super) struct Condition {
    /// `[batch, 1, dim]` in f32, for the head.
    pub time: Tensor,
    /// `[batch, 6, dim]` in f32, for the blocks.
    pub projected_time: Tensor,
    pub text: Tensor,
}

impl ConditionEmbedder {
    pub fn new(config: &WanConfig, vb: VarBuilder) -> Result<Self> {
        let (dim, freq_dim) = (config.dim(), config.0.freq_dim);
        // Rounded where diffusers rounds, since timesteps up to 1,000 multiply any difference.
        let frequency = |at: usize| {
            f64::from(-MAX_PERIOD.ln() as f32 * at as f32 / (freq_dim / 2) as f32).exp() as f32
        };
        let (time, text) = (vb.pp("time_embedder").to_dtype(DType::F32), vb.pp("text_embedder"));
        Ok(Self {
            frequencies: Tensor::from_iter((0..freq_dim / 2).map(frequency), vb.device())?,
            time_embedder: [
                linear(freq_dim, dim, time.pp("linear_1"))?,
                linear(dim, dim, time.pp("linear_2"))?,
            ],
            time_proj: linear(dim, 6 * dim, vb.pp("time_proj"))?,
            text_embedder: Mlp(
                linear(config.text_dim(), dim, text.pp("linear_1"))?,
                linear(dim, dim, text.pp("linear_2"))?,
            ),
        })
    }

    pub fn embed_text(&self, text: &Tensor) -> Result<Tensor> {
        text.apply(&self.text_embedder)
    }

    /// `text` is embedded already, since the chunks of a video share it.
    pub fn forward(&self, timestep: &Tensor, text: &Tensor) -> Result<Condition> {
        let [first, second] = &self.time_embedder;
        let angles =
            timestep.to_dtype(DType::F32)?.unsqueeze(1)?.broadcast_mul(&self.frequencies)?;
        let waves = Tensor::cat(&[angles.cos()?, angles.sin()?], 1)?.pad_with_zeros(
            1,
            0,
            first.weight().dim(1)? % 2,
        )?;
        let time = waves.apply(first)?.silu()?.apply(second)?;
        Ok(Condition {
            projected_time: time.silu()?.apply(&self.time_proj)?.reshape((time.dim(0)?, 6, ()))?,
            time: time.unsqueeze(1)?,
            text: text.clone(),
        })
    }
}
