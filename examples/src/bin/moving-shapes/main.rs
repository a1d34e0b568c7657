//! A small Wan learns clips of moving shapes from scratch, and then draws some from their captions.

mod animation;
mod plot;
mod shapes;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result};
use candle_core::{Device, Tensor};
use candle_fsdp::data::{DataLoader, Dataset, LastBatch, Sampler};
use candle_fsdp::optim::Schedule;
use candle_fsdp::train::Booster;
use candle_fsdp::{
    Job, Mesh, ReusingAllocator, ShardConfig, Sharded, ShardedVarBuilder, World, no_grad,
};
use candle_fsdp_models::wan::flow::{self, TIMESTEPS};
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

/// Trains a small Wan on generated clips, and writes samples.gif and loss.svg.
#[derive(Parser)]
struct Args {
    /// The folder for the two pictures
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
    let config: WanConfig = serde_json::from_value(json!({
        "in_channels": 6, "out_channels": 3, "patch_size": [1, 4, 4], "text_dim": shapes::WORDS,
        "num_layers": 3, "num_attention_heads": 4, "attention_head_dim": 32, "ffn_dim": 384, "freq_dim": 64,
    }))?;
    let model = ShardedVarBuilder::from_seed(0, &Mesh::sharded(world)?, ShardConfig::new())
        .build(|vb| Wan::new(&config, vb))?;

    let timesteps = Timesteps::logit_normal(0., 1.)?.shift(3.)?;
    let (unseen, seen): (Vec<_>, Vec<_>) = Caption::all().partition(Caption::is_held_out);
    let loader = |captions: &[Caption]| {
        let data = Shapes { captions: captions.to_vec(), timesteps: timesteps.clone() };
        let sampler = Sampler::new(data.samples(), BATCH_SIZE, LastBatch::Fill)?.shuffle(0);
        let whole_batch = NonZeroUsize::new(BATCH_SIZE).context("the batch is empty")?;
        anyhow::Ok(DataLoader::new(data, sampler, world)?.micro_batch_size(whole_batch))
    };
    let mut validation = loader(&unseen.repeat(4))?;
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

    let shown = Vec::from_iter(seen.into_iter().step_by(7).take(4).chain(unseen));
    let samples = sample(trainer.model(), &shown)?;
    if world.rank() == 0 {
        let wanted = shown.iter().map(Caption::clip).collect::<Result<Vec<_>, _>>()?;
        let gif = animation::gif(&Tensor::stack(&[Tensor::stack(&wanted, 0)?, samples], 0)?)?;
        let svg = plot::svg(&losses, &validation_losses);
        for (name, bytes) in [("samples.gif", gif), ("loss.svg", svg.into_bytes())] {
            std::fs::write(args.output.join(name), bytes).with_context(cannot_write)?;
        }
        println!("wrote samples.gif and loss.svg in {}", args.output.display());
    }
    Ok(())
}

/// Follows the predicted flow from pure noise to clips, by Euler's method. Every rank draws the same ones.
fn sample(model: &Sharded<Wan>, captions: &[Caption]) -> Result<Tensor> {
    let _no_grad = no_grad();
    let text =
        Tensor::stack(&captions.iter().map(Caption::text).collect::<Result<Vec<_>, _>>()?, 0)?;
    let coordinates = shapes::coordinates()?.broadcast_left(captions.len())?;
    let mut clips = flow::noise(&mut ChaCha8Rng::seed_from_u64(1), coordinates.shape())?;
    let schedule = Timesteps::uniform().shift(3.)?;
    let level = |step: usize| schedule.quantile(1. - step as f64 / SAMPLING_STEPS as f64);
    for step in 0..SAMPLING_STEPS {
        let timestep =
            Tensor::full((level(step) * TIMESTEPS) as f32, captions.len(), &Device::Cpu)?;
        let input = Tensor::cat(&[&clips, &coordinates], 1)?;
        let flow = model.run(|wan| wan.forward(&input, &timestep, &text))?;
        clips = (clips + flow * (level(step + 1) - level(step)))?;
    }
    Ok(clips)
}
