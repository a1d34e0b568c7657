//! From what a user asks for to a clip that is ready to be drawn.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use candle_fsdp::{Group, warn};
use candle_fsdp_models::wan::sampling::{FirstFrame, Method, Prompt, Sampling, Scheduler};
use candle_fsdp_models::wan::vae::VaeConfig;
use candle_fsdp_models::wan::{Expert, WanConfig, flow};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use serde::{Deserialize, Serialize};

use crate::pipeline::Pipeline;
use crate::video::{Frame, Video};

/// An image whose aspect is off by more than this factor is stretched visibly.
const VISIBLE_STRETCH: f64 = 1.05;

/// One clip, as a user describes it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    pub prompt: String,
    pub negative_prompt: String,
    pub image: Option<PathBuf>,
    /// The frames, height and width, in pixels.
    pub size: [usize; 3],
    pub steps: usize,
    /// The guidance of A14B's high-noise model or of the only model, and that of the low-noise one.
    pub guidance: [f64; 2],
    pub shift: Option<f64>,
    pub seed: u64,
}

/// A request that fits the model.
pub struct Checked {
    request: Request,
    pub scheduler: Scheduler,
    /// The channels, frames, height and width of the latents.
    pub shape: [usize; 4],
    /// Only rank 0 has it.
    image: Option<Frame>,
}

/// A request whose text and image are encoded.
pub struct Encoded {
    checked: Checked,
    prompt: Prompt,
}

/// The pipeline's own scheduler, with `method` in the place of its method.
pub fn scheduler(
    pipeline: &Pipeline,
    config: &WanConfig,
    method: Option<Method>,
) -> Result<Scheduler> {
    let own = match (pipeline.scheduler_config()?.map(serde_json::from_value), method) {
        (None, _) | (Some(Err(_)), Some(_)) => Scheduler::original(config),
        (Some(own), _) => own.context("the pipeline's scheduler cannot be used")?,
    };
    Ok(Scheduler { method: method.unwrap_or(own.method), ..own })
}

impl Request {
    /// Refuses what the model cannot draw, and rounds the size down to one that it can.
    pub fn check(
        mut self,
        scheduler: Scheduler,
        config: &WanConfig,
        vae: &VaeConfig,
        group: &Group,
    ) -> Result<Checked> {
        config.check_first_frame(self.image.is_some())?;
        let scheduler = Scheduler { shift: self.shift.unwrap_or(scheduler.shift), ..scheduler };
        scheduler.timesteps(self.steps)?;
        let is_usable = |guidance: &f64| guidance.is_finite() && *guidance >= 1.;
        ensure!(
            self.guidance.iter().all(is_usable),
            "guidance must be 1, which means none, or more"
        );

        let ([frames, height, width], patch) = (self.size, config.patch_size());
        let (time, space) = (vae.temporal_factor(), vae.spatial_factor());
        let (high, wide) = (space * patch[1], space * patch[2]);
        ensure!(
            frames > 0 && height >= high && width >= wide,
            "a clip of {frames}x{height}x{width} is smaller than this model's least, 1x{high}x{wide}"
        );
        let size = [frames - (frames - 1) % time, height - height % high, width - width % wide];
        let shape = [
            config.out_channels(),
            size[0] / time + usize::from(time > 1),
            size[1] / space,
            size[2] / space,
        ];
        config.grid([shape[1], shape[2], shape[3]])?;
        if std::mem::replace(&mut self.size, size) != size && group.rank() == 0 {
            warn!(
                "this model takes {time}n + 1 frames, and sides that are multiples of {high} and {wide}, so \
                 {frames}x{height}x{width} becomes {}x{}x{}",
                size[0], size[1], size[2]
            );
        }
        let mut image = None;
        group.share(|| {
            self.read_image().map(|read| image = read).map_err(|cause| format!("{cause:#}"))
        })?;
        Ok(Checked { request: self, scheduler, shape, image })
    }

    fn read_image(&self) -> Result<Option<Frame>> {
        let Some(path) = &self.image else { return Ok(None) };
        let image = Video::first_frame(path)?;
        let ([own_width, own_height], [_, height, width]) = (image.size(), self.size);
        let stretch = (width * own_height) as f64 / (height * own_width) as f64;
        if stretch.max(stretch.recip()) > VISIBLE_STRETCH {
            warn!(
                "{} is {own_width} wide and {own_height} high, and is stretched to {width} and {height}",
                path.display()
            );
        }
        Ok(Some(image))
    }
}

impl Checked {
    pub fn is_guided(&self) -> bool {
        self.request.guidance.iter().any(|guidance| *guidance > 1.)
    }

    pub fn timesteps(&self) -> Result<Vec<f32>> {
        Ok(self.scheduler.timesteps(self.request.steps)?)
    }
}

/// Runs the encoders once for all the clips, and frees them.
pub fn encode(clips: Vec<Checked>, pipeline: &Pipeline, group: &Group) -> Result<Vec<Encoded>> {
    let text_encoder = pipeline.text_encoder()?;
    let first_frames = first_frames(&clips, pipeline, group)?;
    let of_clip = |Checked { request, .. }: &Checked| {
        [request.prompt.clone(), request.negative_prompt.clone()]
    };
    let texts = text_encoder.encode(&Vec::from_iter(clips.iter().flat_map(of_clip)))?;
    let encoded = clips.into_iter().zip(texts.chunks(2)).zip(first_frames).map(
        |((checked, texts), first_frame)| {
            let prompt =
                Prompt { text: texts[0].clone(), negative: Some(texts[1].clone()), first_frame };
            Encoded { checked, prompt }
        },
    );
    Ok(encoded.collect())
}

fn first_frames(
    clips: &[Checked],
    pipeline: &Pipeline,
    group: &Group,
) -> Result<Vec<Option<FirstFrame>>> {
    if clips.iter().all(|clip| clip.request.image.is_none()) {
        return Ok(vec![None; clips.len()]);
    }
    let (encoder, vae) = (pipeline.first_frames()?, pipeline.vae_encoder()?);
    let from_rank_0 =
        |tensor: Option<&Tensor>| anyhow::Ok(group.broadcast(tensor, 0)?.to_device(&Device::Cpu)?);
    let of_clip = |clip: &Checked| {
        let mut own = None;
        let encode = || {
            own = clip
                .image
                .as_ref()
                .map(|image| encoder.encode(&vae, image, clip.request.size))
                .transpose()?;
            anyhow::Ok(own.as_ref().map(|frame| frame.embeds.is_some()))
        };
        let Some(has_embeds) = group.share(encode)? else { return Ok(None) };
        let latents = from_rank_0(own.as_ref().map(|frame| &frame.latents))?;
        let embeds =
            has_embeds.then(|| from_rank_0(own.as_ref().and_then(|frame| frame.embeds.as_ref())));
        Ok(Some(FirstFrame { latents, embeds: embeds.transpose()? }))
    };
    clips.iter().map(of_clip).collect()
}

impl Encoded {
    pub fn request(&self) -> &Request {
        &self.checked.request
    }

    /// The clip before its first step. Its noise is drawn from the seed unless it is given.
    pub fn start(&self, config: &WanConfig, noise: Option<Tensor>) -> Result<Sampling> {
        let Checked { request, scheduler, shape, .. } = &self.checked;
        let drawn = || flow::noise(&mut ChaCha8Rng::seed_from_u64(request.seed), &shape[..]);
        let noise = noise.map_or_else(drawn, Ok)?;
        Ok(Sampling::new(config, *scheduler, request.steps, &noise, self.prompt.clone())?)
    }

    /// The guidance for the steps of a model of this `config`.
    pub fn guidance(&self, config: &WanConfig) -> f64 {
        self.request().guidance[usize::from(config.expert() == Some(Expert::Low))]
    }
}
