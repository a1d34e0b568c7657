//! A small Wan learns clips of moving shapes from scratch, and then draws some from their captions.

mod plot;
mod shapes;
mod videos;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result};
use candle_core::Tensor;
use candle_fsdp::data::{DataLoader, Dataset, LastBatch, Sampler};
use candle_fsdp::optim::Schedule;
use candle_fsdp::train::Booster;
use candle_fsdp::{Job, Mesh, ReusingAllocator, ShardConfig, Sharded, ShardedVarBuilder, World};
use candle_fsdp_models::wan::flow;
use candle_fsdp_models::wan::sampling::{FirstFrame, Method, Prompt, Sampling, Scheduler};
use candle_fsdp_models::wan::{Timesteps, Wan, WanConfig};
use candle_nn::ParamsAdamW;
use clap::Parser;
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use serde_json::json;

use self::shapes::{Caption, Shapes};

const BATCH_SIZE: usize = 8;
const VALIDATIONS: u64 = 20;
const SAMPLING_STEPS: usize = 10;

#[global_allocator]
static ALLOCATOR: ReusingAllocator = ReusingAllocator::new();

/// Writes mp4 files of moving shapes, trains a small Wan on them, and writes samples.gif and loss.svg.
#[derive(Parser)]
struct Args {
    /// The folder for the videos and the two pictures
    #[arg(long, value_name = "DIR", default_value = "moving-shapes")]
    output: PathBuf,
    /// Optimizer steps
    #[arg(long, value_name = "K", default_value_t = 1500, value_parser = clap::value_parser!(u64).range(1..))]
    steps: u64,
    /// Ranks on this host
    #[arg(long, value_name = "N", default_value_t = 2)]
    nproc: usize,
}

fn main() -> ExitCode {
    let args = Args::parse();
    Job::new(args.nproc).run(|world| demo(&args, world))
}

fn demo(args: &Args, world: &World) -> Result<()> {
    let cannot_write = || format!("cannot write to {}", args.output.display());
    world.share(|| std::fs::create_dir_all(&args.output).with_context(cannot_write))?;
    let video_of =
        |caption: &Caption| args.output.join("clips").join(caption.name()).with_extension("mp4");
    world.share(|| {
        Caption::all().try_for_each(|caption| videos::write(&caption.clip()?, &video_of(&caption)))
    })?;
    // Rank 0 alone has the files.
    let read = |caption: Caption| {
        let clip = (world.rank() == 0).then(|| videos::read(&video_of(&caption))).transpose()?;
        anyhow::Ok((caption, world.broadcast(clip.as_ref(), 0)?))
    };
    let clips = Caption::all().map(read).collect::<Result<Vec<_>>>()?;

    let config: WanConfig = serde_json::from_value(json!({
        "in_channels": 6, "out_channels": 3, "patch_size": [1, 4, 4], "text_dim": shapes::WORDS, "text_len": 3,
        "num_layers": 3, "num_attention_heads": 4, "attention_head_dim": 32, "ffn_dim": 384, "freq_dim": 64,
    }))?;
    let model = ShardedVarBuilder::from_seed(0, &Mesh::sharded(world)?, ShardConfig::new())
        .build(|vb| Wan::new(&config, vb))?;

    let timesteps = Timesteps::logit_normal(0., 1.)?.shift(3.)?;
    let (unseen, seen): (Vec<_>, Vec<_>) =
        clips.into_iter().partition(|(caption, _)| caption.is_held_out());
    let loader = |clips: &[(Caption, Tensor)]| {
        let data = Shapes { clips: clips.to_vec(), timesteps: timesteps.clone() };
        let sampler = Sampler::new(data.samples(), BATCH_SIZE, LastBatch::Fill)?.shuffle(0);
        let whole_batch = NonZeroUsize::new(BATCH_SIZE).context("the batch is empty")?;
        anyhow::Ok(DataLoader::new(data, sampler, world)?.micro_batch_size(whole_batch))
    };
    let mut validation = loader(&[&unseen[..]; 4].concat())?;
    let mut trainer = Booster::new(ParamsAdamW { lr: 2e-3, beta2: 0.99, ..Default::default() })
        .schedule(Schedule::cosine(args.steps).warm_up(args.steps / 20))
        .max_grad_norm(1.)
        .boost(model, loader(&seen)?, flow::loss_sum)?;

    let (start, mut losses, mut validation_losses) = (Instant::now(), Vec::new(), Vec::new());
    while trainer.steps() < args.steps {
        let step = trainer.step()?;
        losses.push((step.number, step.loss));
        if step.number % args.steps.div_ceil(VALIDATIONS).max(10) == 0 || step.number == args.steps
        {
            // The same positions give the same noise and timesteps.
            validation.sampler_mut().seek(0);
            let loss = trainer.evaluate(&mut validation)?;
            validation_losses.push((step.number, loss));
            if world.rank() == 0 {
                let (number, seconds) = (step.number, start.elapsed().as_secs());
                println!(
                    "step {number}: loss {:.4}, validation loss {loss:.4}, {seconds} s",
                    step.loss
                );
            }
        }
    }

    let (captions, wanted): (Vec<_>, Vec<_>) =
        seen.into_iter().step_by(7).take(4).chain(unseen).unzip();
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let samples =
        captions.iter().map(|caption| draw(trainer.model(), &config, caption, &mut random));
    let samples = samples.collect::<Result<Vec<_>>>()?;
    if world.rank() == 0 {
        videos::write(&videos::grid(&[wanted, samples])?, &args.output.join("samples.gif"))?;
        let svg = plot::svg(&losses, &validation_losses);
        std::fs::write(args.output.join("loss.svg"), svg).with_context(cannot_write)?;
        println!("wrote samples.gif and loss.svg in {}", args.output.display());
    }
    Ok(())
}

/// Samples as `wan-sample` does. The coordinates go in where image-to-video has its first frame.
fn draw(
    model: &Sharded<Wan>,
    config: &WanConfig,
    caption: &Caption,
    random: &mut ChaCha8Rng,
) -> Result<Tensor> {
    let coordinates = shapes::coordinates()?;
    let noise = flow::noise(random, coordinates.shape())?;
    let first_frame = Some(FirstFrame { latents: coordinates, embeds: None });
    let prompt = Prompt { text: caption.text()?, negative: None, first_frame };
    let scheduler = Scheduler { method: Method::UniPc, shift: 3. };
    let mut sampling = Sampling::new(config, scheduler, SAMPLING_STEPS, &noise, prompt)?;
    while sampling.is_next(config) {
        sampling.step(model, 1.)?;
    }
    Ok(sampling.latents()?)
}
