//! The program `wan-sample`.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fsdp::{BaseDtype, CpuOffload, MixedPrecision, Policy, ShardConfig, World, say};
use candle_fsdp_models::wan::WanConfig;
use candle_fsdp_models::wan::sampling::Method;
use candle_fsdp_models::wan::vae::VaeConfig;
use clap::Parser;

use super::loras::LoraFlags;
use super::output::Output;
use super::request::{self, Request};
use super::transformers::Transformer;
use crate::args::{Base, ClipSize, ModelArgs, PartArgs, RankArgs, clip_size};
use crate::memory::ADVICE;
use crate::pipeline::Pipeline;
use crate::report::{Counter, show_warnings};
use crate::video::Video;

const EXAMPLES: &str = "Examples:
  wan-sample --model Wan-AI/Wan2.1-T2V-1.3B-Diffusers --lora my-lora --prompt 'a cat runs' --output cat.mp4
  wan-sample --model Wan-AI/Wan2.2-TI2V-5B-Diffusers --image cat.jpg --prompt 'it runs' --nproc 2 --device cuda --output cat.mp4";

/// Draws a video with a Wan, from a prompt or from a prompt and an image.
#[derive(Parser, Debug)]
#[command(name = "wan-sample", version, args_override_self = true, allow_negative_numbers = true)]
#[command(after_help = EXAMPLES)]
struct Flags {
    /// What the clip shows
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// What guidance leads away from
    #[arg(long, value_name = "TEXT", default_value = "", allow_hyphen_values = true)]
    negative_prompt: String,
    /// For image-to-video, the first frame
    #[arg(long, value_name = "FILE")]
    image: Option<PathBuf>,
    /// An .mp4, a .gif, a .png, or a .safetensors with the latents and the frames [default: a new sample.mp4]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The frames, height and width in pixels [default: 81x480x832, or 121x704x1280 for TI2V, in the aspect of --image]
    #[arg(long, value_name = "FxHxW", value_parser = clip_size)]
    clip_size: Option<ClipSize>,
    /// The frames that the file plays in a second [default: 16, or 24 for TI2V]
    #[arg(long, value_name = "RATE")]
    fps: Option<f64>,
    /// The steps from noise to the clip
    #[arg(long, value_name = "N", default_value_t = 50)]
    steps: usize,
    /// How strongly the prompt is followed; 1 means no guidance, and takes half the time
    #[arg(long, value_name = "G", default_value_t = 5.)]
    guidance: f64,
    /// A14B: the guidance of the low-noise model [default: --guidance]
    #[arg(long, value_name = "G")]
    low_noise_guidance: Option<f64>,
    /// How a step is made [default: the pipeline's own]
    #[arg(long, value_enum)]
    scheduler: Option<SchedulerKind>,
    /// Above 1, more of the steps are noisy ones [default: the pipeline's own]
    #[arg(long, value_name = "K")]
    shift: Option<f64>,
    /// Decides the noise
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Start from the `noise` of this .safetensors, which is [channels, frames, height, width] of latents
    #[arg(long, value_name = "FILE")]
    noise: Option<PathBuf>,

    #[command(flatten)]
    model: ModelArgs,
    /// A14B: the second of its models, if --model is only one
    #[arg(long, value_name = "ID_OR_PATH")]
    other_expert: Option<PathBuf>,
    #[command(flatten)]
    parts: PartArgs,
    #[command(flatten)]
    loras: LoraFlags,
    #[command(flatten)]
    ranks: RankArgs,
    #[command(flatten)]
    memory: MemoryFlags,
}

#[derive(clap::Args, Debug)]
#[command(next_help_heading = "Memory")]
struct MemoryFlags {
    /// Each S ranks share the tokens of the clip [default: all, or half for each of guidance's two predictions]
    #[arg(long, value_name = "S")]
    sequence_parallel: Option<NonZeroUsize>,
    /// Keep the weights in the host's memory, and bring each block to the GPU as it runs
    #[arg(long)]
    cpu_offload: bool,
    /// Hold and gather the blocks' matrices in this form [default: as stored; f32 as bf16 when computing in bf16]
    #[arg(long, value_enum)]
    base_dtype: Option<Base>,
    /// Run everything but self-attention on this many tokens at a time
    #[arg(long, value_name = "TOKENS", default_value = "4096")]
    token_tiles: NonZeroUsize,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug)]
enum SchedulerKind {
    Unipc,
    Euler,
}

/// The whole `main` of `wan-sample`.
pub fn run_wan_sample() -> ExitCode {
    let flags = Flags::parse();
    show_warnings();
    ADVICE.get_or_init(|| "To need less, try a smaller --clip-size, --base-dtype int8, --cpu-offload, or more ranks".into());
    flags.ranks.run(|world| sample(&flags, world))
}

fn sample(flags: &Flags, world: &World) -> Result<()> {
    // Whatever can be refused is refused before any weights are read.
    let (files, config) = flags.model.open_any_expert(world)?;
    let pipeline = Pipeline::new(&flags.model, &flags.parts, &config, world)?;
    let (path, mut output) = (flags.output_path(), None);
    let rate = flags.fps.unwrap_or(config.frame_rate());
    world.share(|| flags.create_output(&path, rate).map(|created| output = Some(created)))?;

    let (vae, noise) = (pipeline.vae_config()?, flags.read_noise(world)?);
    let method = flags.scheduler.map(|kind| match kind {
        SchedulerKind::Unipc => Method::UniPc,
        SchedulerKind::Euler => Method::Euler,
    });
    let scheduler = request::scheduler(&pipeline, &config, method)?;
    let clip = flags
        .request(&config, &vae, noise.as_ref(), world)?
        .check(scheduler, &config, &vae, world)?;
    if let Some(noise) = noise.as_ref().filter(|noise| noise.dims() != clip.shape) {
        anyhow::bail!("the noise is {:?}, but this clip needs {:?}", noise.dims(), clip.shape);
    }
    let halves = if clip.is_guided() && world.size().is_multiple_of(2) { 2 } else { 1 };
    let sequence = flags.memory.sequence_parallel.map_or(world.size() / halves, NonZeroUsize::get);
    let mesh = flags.ranks.mesh(world)?.with_sequence(sequence)?;

    let own = Transformer { files, config: config.clone() };
    let other =
        own.other_expert(&flags.model, flags.other_expert.as_deref(), &clip.timesteps()?, world)?;
    let mut transformers = Vec::new();
    for transformer in [own].into_iter().chain(other) {
        transformers.push((flags.loras.open(&transformer, world)?, transformer));
    }
    transformers.sort_by_key(|(_, transformer)| !transformer.is_first());

    let tell = |what: &str| (world.rank() == 0).then(|| say(what));
    tell("encoding the prompt");
    let clip = request::encode(vec![clip], &pipeline, world)?.remove(0);
    let (mut sampling, mut steps) =
        (clip.start(&config, noise)?, Counter::new("step", flags.steps, world));
    for (adapters, transformer) in transformers {
        if !sampling.is_next(&transformer.config) {
            continue;
        }
        steps.say(&format!("loading {}", transformer.files.source()));
        let sharding = flags.memory.config(flags.model.compute_dtype(&mesh));
        let model = transformer.load(&flags.model, &mesh, sharding, adapters)?;
        while sampling.is_next(&transformer.config) {
            sampling.step(&model, clip.guidance(&transformer.config))?;
            steps.advance();
        }
    }
    drop(steps);

    let (latents, decoder) = (sampling.latents()?, pipeline.vae_decoder()?);
    tell("decoding");
    let mut frames = Counter::new("frame", clip.request().size[0], world);
    let write = |output: Output| output.write(&latents, &decoder, |_| frames.advance());
    world.share(|| output.map(write).transpose())?;
    drop(frames);
    tell(&format!("wrote {}", path.display()));
    Ok(())
}

impl Flags {
    fn output_path(&self) -> PathBuf {
        let numbered = (2..).map(|number| PathBuf::from(format!("sample-{number}.mp4")));
        let mut names = ["sample.mp4".into()].into_iter().chain(numbered);
        self.output
            .clone()
            .or_else(|| names.find(|name: &PathBuf| !name.exists()))
            .unwrap_or_default()
    }

    fn create_output(&self, path: &Path, rate: f64) -> Result<Output> {
        let real = |path: &Path| path.canonicalize().ok();
        ensure!(
            real(path).is_none() || self.image.as_deref().and_then(real) != real(path),
            "--output would overwrite --image"
        );
        Output::create(path, rate)
    }

    fn read_noise(&self, world: &World) -> Result<Option<Tensor>> {
        let Some(path) = &self.noise else { return Ok(None) };
        let mut noise = None;
        let mut read = || {
            let mut tensors = candle_core::safetensors::load(path, &Device::Cpu)?;
            let own =
                tensors.remove("noise").filter(|noise| noise.rank() == 4 && noise.elem_count() > 0);
            let own = own.context("it has no `noise` of [channels, frames, height, width]")?;
            noise = Some(own.to_dtype(DType::F32)?);
            anyhow::Ok(())
        };
        world.share(|| read().with_context(|| format!("cannot use --noise {}", path.display())))?;
        Ok(Some(world.broadcast(noise.as_ref(), 0)?))
    }

    fn request(
        &self,
        config: &WanConfig,
        vae: &VaeConfig,
        noise: Option<&Tensor>,
        world: &World,
    ) -> Result<Request> {
        ensure!(
            self.low_noise_guidance.is_none() || config.expert().is_some(),
            "--low-noise-guidance is for Wan 2.2 A14B, and this model has no experts"
        );
        let (time, space) = (vae.temporal_factor(), vae.spatial_factor());
        let usual = if config.has_timestep_per_token() { [121, 704, 1280] } else { [81, 480, 832] };
        let size = match (self.clip_size, noise.map(Tensor::dims), &self.image) {
            (Some(size), ..) => size.map(usize::from),
            (_, Some(&[_, frames, height, width]), _) => {
                [(frames - 1) * time + 1, height * space, width * space]
            }
            (_, _, Some(image)) => {
                let [width, height] =
                    world.share(|| Video::first_frame(image).map(|image| image.size()))?;
                let scale = ((usual[1] * usual[2]) as f64 / (width * height) as f64).sqrt();
                let side = |len: usize, patch: usize| {
                    ((len as f64 * scale / (space * patch) as f64).round() as usize).max(1)
                        * space
                        * patch
                };
                [
                    usual[0],
                    side(height, config.patch_size()[1]),
                    side(width, config.patch_size()[2]),
                ]
            }
            _ => usual,
        };
        Ok(Request {
            prompt: self.prompt.clone(),
            negative_prompt: self.negative_prompt.clone(),
            image: self.image.clone(),
            size,
            steps: self.steps,
            guidance: [self.guidance, self.low_noise_guidance.unwrap_or(self.guidance)],
            shift: self.shift,
            seed: self.seed,
        })
    }
}

impl MemoryFlags {
    fn config(&self, compute: DType) -> ShardConfig {
        let policy = if self.cpu_offload {
            Policy::new().cpu_offload(CpuOffload::new())
        } else {
            Policy::new()
        };
        ShardConfig::new()
            .mixed_precision(MixedPrecision::new(compute))
            .base_dtype(self.base_dtype.map_or(BaseDtype::Computed, BaseDtype::from))
            .token_tiles(self.token_tiles.get())
            .policy(policy)
    }
}
