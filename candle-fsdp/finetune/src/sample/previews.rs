//! Clips that are drawn while a Wan trains, from the same noise each time.

use std::path::PathBuf;

use anyhow::{Context, Result};
use candle_core::Tensor;
use candle_fsdp::{CpuOffload, Group, ModelFiles, Policy, RandomState, Sharded, warn};
use candle_fsdp_models::wan::sampling::Sampling;
use candle_fsdp_models::wan::vae::Decoder;
use candle_fsdp_models::wan::{Wan, WanConfig};

use super::output::Output;
use super::prompt_file;
use super::request::{self, Encoded};
use super::transformers::Transformer;
use crate::args::Args;
use crate::pipeline::Pipeline;
use crate::report::Report;
use crate::video::{self, Filter, Frame, VideoWriter};

/// The previews' subfolder.
pub const PREVIEWS: &str = "samples";
/// TensorBoard holds its pictures in memory, so their longer side is at most this.
const THUMBNAIL: usize = 320;

/// Shows what a model can do, without changing it.
pub trait Preview<M> {
    /// Draws with the `model` as it is after `step`.
    fn draw(&self, model: &Sharded<M>, step: u64, args: &Args, report: &mut Report) -> Result<()>;
}

pub struct Previews {
    pipeline: Pipeline,
    clips: Vec<Encoded>,
    config: WanConfig,
    /// The expert that is not trained. It is loaded for each preview, and freed again.
    other: Option<Transformer>,
    folder: PathBuf,
}

impl Previews {
    /// Encodes the prompts of `--sample-prompts`, if it is given. Call it before the model loads, so that the
    /// encoders and the model are never in memory together.
    pub fn open(
        args: &Args,
        files: &ModelFiles,
        config: &WanConfig,
        group: &Group,
    ) -> Result<Option<Self>> {
        let Some(path) = &args.previews.sample_prompts else { return Ok(None) };
        let folders =
            [&args.output.folder, &args.checkpoints.checkpoint_dir, &args.progress.tensorboard];
        let folder = folders.into_iter().flatten().next();
        let folder = folder
            .context("--sample-prompts needs --output, for a folder to write in")?
            .join(PREVIEWS);
        let in_file = || format!("cannot use --sample-prompts {}", path.display());
        let requests =
            group.share(|| prompt_file::read(path, args.data.seed).with_context(in_file))?;
        group.share(video::check_ffmpeg)?;

        let pipeline = Pipeline::new(&args.model, &args.parts, config, group)?;
        let (scheduler, vae) =
            (request::scheduler(&pipeline, config, None)?, pipeline.vae_config()?);
        let (mut clips, mut timesteps) = (Vec::new(), Vec::new());
        for (request, number) in requests.into_iter().zip(1..) {
            let clip = request.check(scheduler, config, &vae, group);
            let clip = clip.with_context(|| format!("{}: prompt {number}", in_file()))?;
            timesteps.extend(clip.timesteps()?);
            clips.push(clip);
        }
        let own = Transformer { files: files.clone(), config: config.clone() };
        let other = own.other_expert(
            &args.model,
            args.previews.other_expert.as_deref(),
            &timesteps,
            group,
        )?;
        let clips = request::encode(clips, &pipeline, group)?;
        Ok(Some(Self { pipeline, clips, config: config.clone(), other, folder }))
    }

    fn denoise(&self, model: &Sharded<Wan>, args: &Args) -> Result<Vec<Tensor>> {
        let start = |clip: &Encoded| clip.start(&self.config, None);
        let mut samplings = self.clips.iter().map(start).collect::<Result<Vec<_>>>()?;
        let mut run = |model: &Sharded<Wan>, config: &WanConfig| {
            for (sampling, clip) in samplings.iter_mut().zip(&self.clips) {
                while sampling.is_next(config) {
                    sampling.step(model, clip.guidance(config))?;
                }
            }
            anyhow::Ok(())
        };
        // The model that trains has its steps either before those of the other expert, or after them.
        run(model, &self.config)?;
        if let Some(other) = &self.other {
            let mut config = args.shard_config(&args.sharding);
            // The GPU is full with the model that trains.
            if !model.mesh().all().device().is_cpu() {
                config = config.policy(Policy::new().cpu_offload(CpuOffload::new()));
            }
            run(&other.load(&args.model, model.mesh(), config, None)?, &other.config)?;
            run(model, &self.config)?;
        }
        Ok(samplings.iter().map(Sampling::latents).collect::<Result<_, _>>()?)
    }

    fn write(
        &self,
        nth: usize,
        step: u64,
        latents: &Tensor,
        decoder: &Decoder,
        report: &mut Report,
    ) -> Result<()> {
        let ([frames, height, width], rate) =
            (self.clips[nth].request().size, self.config.frame_rate());
        let extension = if frames == 1 { "png" } else { "mp4" };
        let path = self.folder.join(format!("step-{step:06}-prompt-{}.{extension}", nth + 1));
        let longest = height.max(width);
        let size = [width, height].map(|side| (side * longest.min(THUMBNAIL) / longest).max(1));
        let mut small = Vec::new();
        let shrink = |frame: &Frame| {
            small.extend(report.takes_pictures().then(|| frame.resized(size, Filter::Bilinear)))
        };
        Output::create(&path, rate)?.write(latents, decoder, shrink)?;
        if !small.is_empty() {
            let scratch = tempfile::tempdir()?;
            let path = scratch.path().join(if frames == 1 { "small.png" } else { "small.gif" });
            let mut writer = VideoWriter::create(&path, rate)?;
            small.iter().try_for_each(|frame| writer.push(frame))?;
            writer.finish()?;
            report.picture(
                &format!("samples/prompt-{}", nth + 1),
                step,
                size,
                &std::fs::read(path)?,
            );
        }
        Ok(())
    }
}

impl Preview<Wan> for Previews {
    /// A clip that cannot be written is not worth ending the run for, and gets a warning.
    fn draw(
        &self,
        model: &Sharded<Wan>,
        step: u64,
        args: &Args,
        report: &mut Report,
    ) -> Result<()> {
        report.say(&format!(
            "drawing {} preview(s) in {}",
            self.clips.len(),
            self.folder.display()
        ));
        let random = RandomState::current();
        let latents = self.denoise(model, args);
        random.install();
        let (latents, decoder) = (latents?, self.pipeline.vae_decoder()?);
        let write_all = || {
            for (nth, latents) in latents.iter().enumerate() {
                if let Err(cause) = self.write(nth, step, latents, &decoder, report) {
                    warn!("preview {} of step {step} is lost: {cause:#}", nth + 1);
                }
            }
            anyhow::Ok(())
        };
        Ok(model.mesh().all().share(write_all)?)
    }
}
