//! Our side of `benches/wan_pipeline.py`: `wan-pipeline JOB MODEL INPUT OUTPUT`.
//!
//! It runs the job on the tensor `warm_up` of the input file, and then on `timed`. The output file gets the
//! second run's `result` and `seconds`.

use std::collections::HashMap;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, bail};
use candle_core::{Device, Tensor, safetensors};
use candle_fsdp::{
    Hardware, Mesh, ReusingAllocator, ShardConfig, ShardedVarBuilder, Source, World,
};
use candle_fsdp_models::wan::sampling::{Method, Prompt, Sampling, Scheduler};
use candle_fsdp_models::wan::vae::{Decoder, Encoder};
use candle_fsdp_models::wan::{self, Wan};

#[global_allocator]
static ALLOCATOR: ReusingAllocator = ReusingAllocator::new();

type Job = Box<dyn Fn(&Tensor) -> Result<Tensor>>;

fn main() -> ExitCode {
    candle_fsdp::run(1, Hardware::Cpu, measure)
}

fn measure(world: &World) -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let [job, model, input, output] = &args[..] else {
        bail!("usage: wan-pipeline JOB MODEL INPUT OUTPUT")
    };
    let (job, inputs) =
        (load(job, Source::new(model), world)?, safetensors::load(input, &Device::Cpu)?);
    job(&inputs["warm_up"])?;
    let start = Instant::now();
    let result = job(&inputs["timed"])?;
    let seconds = Tensor::new(start.elapsed().as_secs_f64(), &Device::Cpu)?;
    Ok(safetensors::save(&HashMap::from([("result", result), ("seconds", seconds)]), output)?)
}

fn load(job: &str, model: Source, world: &World) -> Result<Job> {
    Ok(match job {
        "encode" => {
            let encoder = Encoder::load(model, world)?;
            Box::new(move |clip| {
                Ok(encoder.encode((0..clip.dim(1)?).map(|at| Ok(clip.get_on_dim(1, at)?)))?)
            })
        }
        "decode" => {
            let decoder = Decoder::load(model, world)?;
            Box::new(move |latents| {
                let mut frames = Vec::new();
                decoder.decode(latents, |frame| {
                    frames.push(frame);
                    Ok(())
                })?;
                Ok(Tensor::cat(&frames, 1)?)
            })
        }
        "sample" => {
            let (files, config) = wan::open(model, None, world)?;
            let mut texts =
                safetensors::load_buffer(&files.read("texts.safetensors")?, &Device::Cpu)?;
            let prompt = Prompt {
                text: texts["text"].clone(),
                negative: texts.remove("negative"),
                first_frame: None,
            };
            let sharding = ShardConfig::new().freeze("*").token_tiles(4096);
            let model = ShardedVarBuilder::from_files(&files, &Mesh::sharded(world)?, sharding)
                .build(|vb| Wan::new(&config, vb))?;
            Box::new(move |noise| {
                let scheduler = Scheduler { method: Method::Euler, shift: 1. };
                let mut sampling = Sampling::new(&config, scheduler, 1, noise, prompt.clone())?;
                sampling.step(&model, 5.)?;
                Ok(sampling.latents()?)
            })
        }
        _ => bail!("there is no job `{job}`"),
    })
}
