//! Flow matching: what a Wan is shown of a clip, and how its answer is scored.

use candle_core::{DType, Device, Result, Shape, Tensor};
use candle_fsdp::Sharded;
use rand::Rng;

use super::Wan;

/// The model's timestep at a noise level of 1.
pub const TIMESTEPS: f64 = 1000.;

/// One use of a clip. Its tensors are f32, on the CPU, and have no batch dimension.
pub struct Example {
    /// The clean latents, `[channels, frames, height, width]`.
    pub latents: Tensor,
    /// Noise of the same shape, as [`noise`] draws it.
    pub noise: Tensor,
    /// The noise level, from 0 (clean) to 1 (pure noise).
    pub sigma: f32,
    /// Whether the first frame gets no noise and the timestep 0, and is not scored.
    pub clean_first_frame: bool,
    /// The weight of each `[height, width]` in the loss, in every frame. The mean is still over all elements.
    pub mask: Option<Tensor>,
    /// The embedded caption, `[tokens, text_dim]`.
    pub text: Tensor,
    /// For image-to-video, the channels that go in after the noisy ones.
    pub image_latents: Option<Tensor>,
    /// CLIP's `[tokens, image_dim]` of the first frame, if the model takes them.
    pub image_embeds: Option<Tensor>,
}

/// Clips of one size, as the model sees them.
pub struct Noised {
    latents: Tensor,
    timesteps: Tensor,
    text: Tensor,
    image_embeds: Option<Tensor>,
    /// The noise minus the clean latents, which the model should predict.
    flow: Tensor,
    /// The weights in the loss, if some frames or pixels do not count in full.
    weights: Option<Tensor>,
}

impl Noised {
    /// Mixes each example with its noise, and stacks them. They must be of one size.
    pub fn new(examples: &[Example]) -> Result<Self> {
        let stacked = |part: fn(&Example) -> &Tensor| {
            Tensor::stack(&Vec::from_iter(examples.iter().map(part)), 0)
        };
        let stacked_if_any = |part: fn(&Example) -> Option<&Tensor>| {
            let parts: Option<Vec<_>> = examples.iter().map(part).collect();
            parts.map(|parts| Tensor::stack(&parts, 0)).transpose()
        };
        let (clean, noise) = (stacked(|clip| &clip.latents)?, stacked(|clip| &clip.noise)?);
        let (clips, frames) = (examples.len(), clean.dim(2)?);

        // One timestep a clip is cheaper for the model, so frames have their own only where they differ.
        let by_frame = examples.iter().any(|clip| clip.clean_first_frame);
        let columns = if by_frame { frames } else { 1 };
        let table = |if_noised: &dyn Fn(&Example) -> f32| {
            let values = examples.iter().flat_map(|clip| {
                let is_clean = move |frame| frame == 0 && clip.clean_first_frame;
                (0..columns).map(move |frame| if is_clean(frame) { 0. } else { if_noised(clip) })
            });
            Tensor::from_iter(values, &Device::Cpu)?.reshape((clips, 1, columns, 1, 1))
        };
        let sigma = table(&|clip| clip.sigma)?;
        let weight =
            |clip: &Example| frames as f32 / (frames - usize::from(clip.clean_first_frame)) as f32;

        let mut weights = by_frame.then(|| table(&weight)).transpose()?;
        if let Some(any) = examples.iter().find_map(|clip| clip.mask.as_ref()) {
            let masks =
                examples.iter().map(|clip| clip.mask.clone().map_or_else(|| any.ones_like(), Ok));
            let masks = Tensor::stack(&masks.collect::<Result<Vec<_>>>()?, 0)?
                .unsqueeze(1)?
                .unsqueeze(1)?;
            weights =
                Some(weights.map_or(Ok(masks.clone()), |frames| frames.broadcast_mul(&masks))?);
        }

        let noisy = (clean.broadcast_mul(&(1. - &sigma)?)? + noise.broadcast_mul(&sigma)?)?;
        let timesteps = (sigma * TIMESTEPS)?;
        Ok(Self {
            latents: match stacked_if_any(|clip| clip.image_latents.as_ref())? {
                Some(image) => Tensor::cat(&[noisy, image], 1)?,
                None => noisy,
            },
            timesteps: if by_frame { timesteps.flatten_from(1) } else { timesteps.flatten_all() }?,
            text: stacked(|clip| &clip.text)?,
            image_embeds: stacked_if_any(|clip| clip.image_embeds.as_ref())?,
            flow: (noise - clean)?,
            weights,
        })
    }
}

/// The sum over the clips of each one's mean squared error.
pub fn loss_sum(model: &Sharded<Wan>, clips: Noised) -> Result<Tensor> {
    let moved = |tensor: Tensor| model.mesh().all().upload(&tensor);
    let (latents, timesteps) = (moved(clips.latents)?, moved(clips.timesteps)?);
    let (text, image) = (moved(clips.text)?, clips.image_embeds.map(moved).transpose()?);
    let (flow, weights) = (moved(clips.flow)?, clips.weights.map(moved).transpose()?);
    let prediction =
        model.run(|wan| wan.forward_with_image(&latents, &timesteps, &text, image.as_ref()))?;
    let mut errors = (prediction.to_dtype(DType::F32)? - flow)?.sqr()?;
    if let Some(weights) = weights {
        errors = errors.broadcast_mul(&weights)?;
    }
    // candle adds one element at a time, which in f32 loses digits over a whole clip.
    errors.to_dtype(DType::F64)?.flatten_from(1)?.mean(1)?.sum_all()
}

/// Draws from a standard normal.
pub fn noise(random: &mut impl Rng, shape: impl Into<Shape>) -> Result<Tensor> {
    let shape = shape.into();
    let values = random.sample_iter::<f32, _>(rand_distr::StandardNormal).take(shape.elem_count());
    Tensor::from_vec(values.collect(), shape, &Device::Cpu)
}
