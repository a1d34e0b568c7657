//! Extends the library from outside: an optimizer in optimizer.rs, and a fused op in model.rs.

mod model;
mod optimizer;

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use candle_core::{Device, Module, Tensor};
use candle_fsdp::checkpoint::Checkpoints;
use candle_fsdp::data::{DataLoader, Dataset, Draw, LastBatch, Sampler};
use candle_fsdp::optim::Schedule;
use candle_fsdp::train::Booster;
use candle_fsdp::{Job, Mesh, ShardConfig, ShardedVarBuilder, World};
use candle_nn::ParamsAdamW;
use clap::Parser;

use self::model::{Net, WIDTH};
use self::optimizer::MuonConfig;

const BATCH_SIZE: NonZeroUsize = NonZeroUsize::new(32).unwrap();

/// Teaches a small network the absolute value, with Muon.
#[derive(Parser)]
struct Args {
    /// Ranks on this host
    #[arg(long, value_name = "N", default_value_t = 2)]
    nproc: usize,
    /// The step to stop after
    #[arg(long, value_name = "K", default_value_t = 200)]
    steps: u64,
    /// Resumes from this folder if it has a checkpoint, and saves one there at the end
    #[arg(long, value_name = "DIR")]
    checkpoints: Option<PathBuf>,
    /// Writes the trained weights to this safetensors file
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
}

/// Scattered points with coordinates from -1 to 1.
struct Points;

impl Dataset for Points {
    type MicroBatch = Tensor;

    fn samples(&self) -> usize {
        128
    }

    fn load(&self, draws: &[Draw]) -> candle_core::Result<Tensor> {
        let places = draws.iter().flat_map(|draw| draw.sample * WIDTH..(draw.sample + 1) * WIDTH);
        let values = places.map(|at| (at.pow(3) % 1021) as f32 / 512. - 1.);
        Tensor::from_iter(values, &Device::Cpu)?.reshape(((), WIDTH))
    }
}

fn main() -> ExitCode {
    let args = Args::parse();
    Job::new(args.nproc).run(|world| train(&args, world))
}

fn train(args: &Args, world: &World) -> Result<()> {
    let config = ShardConfig::new().activation_checkpointing_every(2);
    let model = ShardedVarBuilder::from_seed(0, &Mesh::sharded(world)?, config).build(Net::new)?;
    let sampler = Sampler::new(Points.samples(), BATCH_SIZE.get(), LastBatch::Uneven)?;
    let loader = DataLoader::new(Points, sampler, world)?.micro_batch_size(BATCH_SIZE);

    let adamw = ParamsAdamW { lr: 0.01, ..Default::default() };
    let mut trainer =
        Booster::new(MuonConfig { lr: 0.02, weight_decay: 0.1, momentum: 0.95, adamw })
            .schedule(Schedule::constant().warm_up(2))
            .max_grad_norm(1.)
            .boost(model, loader, |net, x| (net.forward(&x)? - x.abs()?)?.sqr()?.sum_all())?;

    let open = |folder| Checkpoints::open(folder, world);
    let mut checkpoints = args.checkpoints.as_ref().map(open).transpose()?;
    if let Some(checkpoints) = &mut checkpoints {
        checkpoints.resume(&mut [("trainer", &mut trainer)])?;
    }
    let first = trainer.steps() + 1;
    for number in first..=args.steps {
        let step = trainer.step()?;
        if world.rank() == 0 && (number == first || number % 50 == 0 || number == args.steps) {
            println!("step {number}: loss {:.4}", step.loss);
        }
    }
    if let Some(checkpoints) = checkpoints.as_mut().filter(|_| first <= args.steps) {
        checkpoints.save(trainer.steps(), &[("trainer", &trainer)])?;
    }

    if let Some(output) = &args.output {
        let mut weights = HashMap::new();
        for record in trainer.model().records() {
            weights.insert(record.name.clone(), trainer.model().full_tensor(&record.name)?);
        }
        world.share(|| candle_core::safetensors::save(&weights, output))?;
    }
    Ok(())
}
