//! The embeddings of the timestep, the text and the image.

use candle_core::{DType, Module, Result, Tensor};
use candle_fsdp::nn::{self, LayerNorm, Linear};
use candle_fsdp::{Sharder, Unit};
use candle_nn::VarBuilder;

use super::WanConfig;
use super::layers::{Mlp, linear};

const MAX_PERIOD: f64 = 10_000.;
/// PyTorch's default epsilon, since the config's `eps` does not reach the image's norms.
const IMAGE_EPS: f64 = 1e-5;

pub(super) struct ConditionEmbedder {
    frequencies: Tensor,
    time_embedder: [Linear; 2],
    time_proj: Unit<Linear>,
    text_embedder: Unit<Mlp>,
    image_embedder: Option<ImageEmbedder>,
}

struct ImageEmbedder {
    norm1: LayerNorm,
    ff: [Linear; 2],
    norm2: LayerNorm,
}

/// What cross-attention attends to: the embedded text, any bias on its scores, and any embedded image.
pub(super) type Context = (Tensor, Option<Tensor>, Option<Tensor>);

/// The embedded timesteps and context. A sample has one timestep, or one for each of several runs of its tokens.
pub(super) struct Condition {
    /// The embedded timesteps, `[timesteps, 1, dim]` in f32, for the head.
    pub time: Tensor,
    /// The projection of `time`, `[timesteps, 6, dim]` in f32, for the blocks.
    pub projected_time: Tensor,
    pub context: Context,
}

impl ConditionEmbedder {
    pub fn new(config: &WanConfig, vb: VarBuilder) -> Result<Self> {
        let (dim, freq_dim) = (config.dim(), config.0.freq_dim);
        // Rounded where diffusers rounds, since timesteps up to 1,000 multiply any difference.
        let frequency = |at: usize| {
            f64::from(-MAX_PERIOD.ln() as f32 * at as f32 / (freq_dim / 2) as f32).exp() as f32
        };
        let time = vb.pp("time_embedder").to_dtype(DType::F32);
        Ok(Self {
            frequencies: Tensor::from_iter((0..freq_dim / 2).map(frequency), vb.device())?,
            time_embedder: [
                linear(freq_dim, dim, time.pp("linear_1"))?,
                linear(dim, dim, time.pp("linear_2"))?,
            ],
            time_proj: Unit::new(vb.pp("time_proj"), |vb| linear(dim, 6 * dim, vb))?,
            text_embedder: Unit::new(vb.pp("text_embedder"), |vb| {
                let first = linear(config.text_dim(), dim, vb.pp("linear_1"))?;
                Ok(Mlp(first, linear(dim, dim, vb.pp("linear_2"))?))
            })?,
            image_embedder: config
                .image_dim()
                .map(|width| ImageEmbedder::new(width, dim, vb.pp("image_embedder")))
                .transpose()?,
        })
    }

    /// These two hold half as many weights as a block. The root would keep them gathered through a whole step.
    pub fn fully_shard(&self, sharder: &mut Sharder) -> Result<()> {
        sharder.shard(&self.time_proj)?;
        sharder.shard(&self.text_embedder)
    }

    /// The last token of `text` counts `repeats` times in a softmax, which adds the logarithm of that to its score.
    pub fn embed_context(
        &self,
        text: &Tensor,
        repeats: usize,
        image: Option<Tensor>,
    ) -> Result<Context> {
        let bias = || {
            Tensor::new(&[(repeats as f32).ln()], text.device())?.pad_with_zeros(
                0,
                text.dim(1)? - 1,
                0,
            )
        };
        let bias = (repeats > 1).then(bias).transpose()?;
        let image =
            image.zip(self.image_embedder.as_ref()).map(|(image, embedder)| image.apply(embedder));
        Ok((text.apply(&self.text_embedder)?, bias, image.transpose()?))
    }

    /// `context` is embedded already, since the chunks of a video share it.
    pub fn forward(&self, timestep: &Tensor, context: &Context) -> Result<Condition> {
        let [first, second] = &self.time_embedder;
        let angles =
            timestep.to_dtype(DType::F32)?.reshape(((), 1))?.broadcast_mul(&self.frequencies)?;
        let waves = Tensor::cat(&[angles.cos()?, angles.sin()?], 1)?.pad_with_zeros(
            1,
            0,
            first.weight().dim(1)? % 2,
        )?;
        let time = waves.apply(first)?.silu()?.apply(second)?;
        Ok(Condition {
            projected_time: time.silu()?.apply(&self.time_proj)?.reshape((time.dim(0)?, 6, ()))?,
            time: time.unsqueeze(1)?,
            context: context.clone(),
        })
    }
}

impl ImageEmbedder {
    fn new(width: usize, dim: usize, vb: VarBuilder) -> Result<Self> {
        let norm = |size, name| nn::layer_norm(size, IMAGE_EPS, vb.pp(name).to_dtype(DType::F32));
        Ok(Self {
            norm1: norm(width, "norm1")?,
            ff: [
                linear(width, width, vb.pp("ff.net.0.proj"))?,
                linear(width, dim, vb.pp("ff.net.2"))?,
            ],
            norm2: norm(dim, "norm2")?,
        })
    }
}

impl Module for ImageEmbedder {
    fn forward(&self, image: &Tensor) -> Result<Tensor> {
        let hidden = image.apply(&self.norm1)?.apply(&self.ff[0])?;
        // This GELU is the exact one. The model's others use the tanh approximation.
        let hidden = hidden.to_dtype(DType::F32)?.gelu_erf()?.to_dtype(hidden.dtype())?;
        hidden.apply(&self.ff[1])?.apply(&self.norm2)
    }
}
