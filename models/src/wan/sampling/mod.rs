//! Drawing a clip's latents from noise, as diffusers' Wan pipelines do.
//!
//! A [`Sampling`] holds no model, so each step may take another. That is how A14B's experts share a clip, with
//! one of them in memory at a time.

mod scheduler;
mod solver;

use candle_core::{DType, Device, Result, Tensor};
use candle_fsdp::{Sharded, eval_mode, no_grad};

pub use self::scheduler::{Method, Scheduler};
use self::solver::Solver;
use super::flow::TIMESTEPS;
use super::{Wan, WanConfig};
use crate::limits::invalid;

/// What a clip is drawn from. Its tensors are on the CPU, and have no batch dimension.
#[derive(Clone)]
pub struct Prompt {
    /// The embedded text, `[tokens, text_dim]`. The model sees it padded with zeros to [`WanConfig::text_len`].
    pub text: Tensor,
    /// The embedded text that guidance leads away from. Without it there is no guidance.
    pub negative: Option<Tensor>,
    /// For image-to-video, how the clip starts.
    pub first_frame: Option<FirstFrame>,
}

/// The encoded first frame of a clip, in f32.
#[derive(Clone)]
pub struct FirstFrame {
    /// The [`WanConfig::conditioning_channels`] for every latent frame. For TI2V, which has none, it is the first
    /// latent frame itself, `[channels, 1, height, width]`.
    pub latents: Tensor,
    /// CLIP's `[tokens, image_dim]`, if the model takes them.
    pub embeds: Option<Tensor>,
}

/// One clip on its way from noise to latents. Every rank must make the same calls, and has the same values.
pub struct Sampling {
    solver: Solver,
    prompt: Prompt,
    /// TI2V's first latent frame, which takes the place of the noisy one.
    clean_frame: Option<Tensor>,
}

impl Sampling {
    /// `noise` is `[channels, frames, height, width]`, as [`flow::noise`](super::flow::noise) draws it.
    pub fn new(
        config: &WanConfig,
        scheduler: Scheduler,
        steps: usize,
        noise: &Tensor,
        prompt: Prompt,
    ) -> Result<Self> {
        let (_, frames, height, width) = noise.dims4()?;
        config.grid([frames, height, width])?;
        config.check_first_frame(prompt.first_frame.is_some())?;
        let clean_frame =
            prompt.first_frame.as_ref().filter(|_| config.conditioning_channels() == 0);
        let noise = noise.to_device(&Device::Cpu)?.to_dtype(DType::F32)?;
        Ok(Self {
            solver: Solver::new(scheduler.method, scheduler.levels(steps)?, noise),
            clean_frame: clean_frame.map(|frame| frame.latents.clone()),
            prompt,
        })
    }

    /// Whether a step is left, and is one that a model of this `config` serves.
    pub fn is_next(&self, config: &WanConfig) -> bool {
        self.solver.timestep().is_some_and(|timestep| config.serves(timestep))
    }

    /// Makes the next step. With a `guidance` above 1, the model also predicts for the negative text. Where the
    /// mesh has several ranks to deal data to, they make the two predictions at once.
    pub fn step(&mut self, model: &Sharded<Wan>, guidance: f64) -> Result<()> {
        let Some(timestep) = self.solver.timestep() else {
            return invalid("the sampling has made all its steps".into());
        };
        let predict = |text: &Tensor| self.predict(model, timestep, text);
        let flow = match self.prompt.negative.as_ref().filter(|_| guidance > 1.) {
            None => predict(&self.prompt.text)?,
            Some(negative) => {
                let (texts, ranks) = ([&self.prompt.text, negative], model.mesh().data_group());
                let [wanted, unwanted] = if ranks.size() == 1 {
                    [predict(texts[0])?, predict(texts[1])?]
                } else {
                    let own = predict(texts[ranks.rank() % 2])?;
                    let from = |root| ranks.broadcast((ranks.rank() == root).then_some(&own), root);
                    [from(0)?.to_device(&Device::Cpu)?, from(1)?.to_device(&Device::Cpu)?]
                };
                (((wanted - &unwanted)? * guidance)? + unwanted)?
            }
        };
        self.solver.step(&flow)
    }

    /// The latents so far, `[channels, frames, height, width]`. After the last step they are the result.
    pub fn latents(&self) -> Result<Tensor> {
        let latents = self.solver.latents();
        match &self.clean_frame {
            Some(first) if latents.dim(1)? == 1 => Ok(first.clone()),
            Some(first) => Tensor::cat(&[first, &latents.narrow(1, 1, latents.dim(1)? - 1)?], 1),
            None => Ok(latents.clone()),
        }
    }

    fn predict(&self, model: &Sharded<Wan>, timestep: f32, text: &Tensor) -> Result<Tensor> {
        let _modes = (no_grad(), eval_mode());
        let (latents, first_frame) = (self.latents()?, self.prompt.first_frame.as_ref());
        let (input, timesteps) = match (first_frame, &self.clean_frame) {
            (_, Some(_)) => {
                let of_frame = |frame| if frame == 0 { 0. } else { timestep };
                let timesteps =
                    Tensor::from_iter((0..latents.dim(1)?).map(of_frame), &Device::Cpu)?;
                (latents, timesteps)
            }
            (Some(frame), None) => {
                (Tensor::cat(&[&latents, &frame.latents], 0)?, Tensor::new(timestep, &Device::Cpu)?)
            }
            (None, None) => (latents, Tensor::new(timestep, &Device::Cpu)?),
        };
        let moved =
            |tensor: &Tensor| model.mesh().all().upload(&tensor.unsqueeze(0)?.contiguous()?);
        let (input, timesteps, text) = (moved(&input)?, moved(&timesteps)?, moved(text)?);
        let image = first_frame.and_then(|frame| frame.embeds.as_ref()).map(moved).transpose()?;
        let flow =
            model.run(|wan| wan.forward_unpadded(&input, &timesteps, &text, image.as_ref()))?;
        flow.squeeze(0)?.to_device(&Device::Cpu)?.to_dtype(DType::F32)
    }
}

impl WanConfig {
    /// Whether this model is the one for a timestep. An expert's boundary belongs to the high-noise one.
    pub fn serves(&self, timestep: f32) -> bool {
        let (levels, timestep) = (self.sigmas(), f64::from(timestep));
        levels.start * TIMESTEPS <= timestep
            && (timestep < levels.end * TIMESTEPS || levels.end == 1.)
    }

    /// Fails unless the model can sample with a first frame, or without one, as `is_given` says.
    pub fn check_first_frame(&self, is_given: bool) -> Result<()> {
        let may_start_clean = self.has_timestep_per_token() && self.patch_size()[0] == 1;
        match (self.conditioning_channels() > 0, is_given) {
            (true, false) => invalid("this model is image-to-video, so it needs an image".into()),
            (false, true) if !may_start_clean => {
                invalid("this model is text-to-video, so it takes no image".into())
            }
            _ => Ok(()),
        }
    }
}
