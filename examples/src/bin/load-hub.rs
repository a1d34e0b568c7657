//! Loads a checkpoint over several ranks, prints what each holds and read, and runs the model.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use candle_core::{DType, Device, IndexOp, Module, Tensor};
use candle_fsdp::{
    MixedPrecision, ModelFiles, ReusingAllocator, ShardConfig, Sharded, ShardedVarBuilder,
    eval_mode, no_grad,
};
use candle_fsdp_finetune::{
    Architecture, ModelArgs, RankArgs, peak_memory, show_warnings, tokenizer,
};
use candle_fsdp_models::decoder::Decoder;
use candle_fsdp_models::wan::{Wan, WanConfig};
use clap::Parser;
use indicatif::HumanBytes;

#[global_allocator]
static ALLOCATOR: ReusingAllocator = ReusingAllocator::new();

/// Loads a checkpoint over several ranks, prints what each holds and read, and runs the model.
///
/// Rank 0 runs it, and the other ranks only serve their shards.
#[derive(Parser)]
#[command(name = "load-hub", version)]
struct Args {
    /// A language model: the text to continue [default: "The capital of France is"]
    #[arg(long)]
    prompt: Option<String>,
    /// A language model: how many tokens to add [default: 8]
    #[arg(long)]
    tokens: Option<usize>,
    /// Wan: a .safetensors with a batch of `latents`, `timestep`, `prompt_embeds` and, if the model takes them, `image_embeds` [default: a random clip]
    #[arg(long, value_name = "FILE")]
    input: Option<PathBuf>,
    /// Wan: save the result in this .safetensors, as `prediction`
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    ranks: RankArgs,
}

fn main() -> ExitCode {
    let args = Args::parse();
    show_warnings();
    args.ranks.run(|world| -> Result<()> {
        let (files, architecture) = args.model.open(world)?;
        let mesh = args.ranks.mesh(world)?;
        let config = ShardConfig::new()
            .mixed_precision(MixedPrecision::new(args.model.compute_dtype(&mesh)));
        let builder = ShardedVarBuilder::from_files(&files, &mesh, config)
            .shared_disk(args.model.shared_disk);
        let _evaluating = (no_grad(), eval_mode());
        match architecture {
            Architecture::Llama(config) => {
                ensure!(
                    args.input.is_none() && args.output.is_none(),
                    "--input and --output are for a Wan, and this is a language model"
                );
                continue_prompt(
                    &describe(builder.build(|vb| Decoder::new(&config, vb))?)?,
                    &files,
                    &args,
                )
            }
            Architecture::Wan(config) => {
                ensure!(
                    args.prompt.is_none() && args.tokens.is_none(),
                    "--prompt and --tokens are for a language model, and this is a Wan"
                );
                predict(&describe(builder.build(|vb| Wan::new(&config, vb))?)?, &config, &args)
            }
        }
    })
}

fn describe<M>(model: Sharded<M>) -> Result<Sharded<M>> {
    let (stats, ranks) = (model.stats(), model.mesh().all());
    let own = [stats.shard_bytes as u64, stats.bytes_read, peak_memory().unwrap_or(0)]
        .map(|bytes| bytes as i64);
    let rows = ranks.all_gather(&Tensor::new(&[own], &Device::Cpu)?)?.to_vec2::<i64>()?;
    if ranks.rank() == 0 {
        println!("{} parameters", stats.parameters);
        for (rank, row) in rows.iter().enumerate() {
            let [holds, read, peak] = [0, 1, 2].map(|at| HumanBytes(row[at] as u64));
            println!("rank {rank} holds {holds}, read {read}, and peaked at {peak}");
        }
    }
    Ok(model)
}

fn continue_prompt(model: &Sharded<Decoder>, files: &ModelFiles, args: &Args) -> Result<()> {
    let (json, tokens) = (files.read("tokenizer.json")?, args.tokens.unwrap_or(8));
    let config = files.read_if_present("tokenizer_config.json")?;
    if model.mesh().all().rank() > 0 {
        return Ok((0..tokens).try_for_each(|_| model.skip().map(drop))?);
    }
    let (tokenizer, prompt) =
        (tokenizer(json, config)?, args.prompt.as_deref().unwrap_or("The capital of France is"));
    let mut ids =
        tokenizer.encode(prompt, true).map_err(|cause| anyhow!(cause))?.get_ids().to_vec();
    ensure!(!ids.is_empty(), "the prompt is empty");
    for _ in 0..tokens {
        let logits = model.forward(&Tensor::new(&ids[..], &Device::Cpu)?.unsqueeze(0)?)?;
        ids.push(logits.i((0, ids.len() - 1))?.argmax(0)?.to_scalar()?);
    }
    println!("{}", tokenizer.decode(&ids, true).map_err(|cause| anyhow!(cause))?);
    Ok(())
}

fn predict(model: &Sharded<Wan>, config: &WanConfig, args: &Args) -> Result<()> {
    if model.mesh().all().rank() > 0 {
        return Ok(model.skip().map(drop)?);
    }
    let device = model.mesh().all().device();
    let ([latents, timestep, text], image) = match &args.input {
        Some(path) => {
            let mut tensors = candle_core::safetensors::load(path, &device)
                .with_context(|| format!("cannot read {}", path.display()))?;
            let mut take = |name| {
                tensors.remove(name).with_context(|| format!("{} has no `{name}`", path.display()))
            };
            (
                [take("latents")?, take("timestep")?, take("prompt_embeds")?],
                take("image_embeds").ok(),
            )
        }
        None => {
            let [frames, height, width] = config.patch_size();
            let latents = Tensor::randn(
                0f32,
                1.,
                (1, config.in_channels(), frames, 4 * height, 4 * width),
                &device,
            )?;
            let tokens = |width: usize| Tensor::randn(0f32, 1., (1, 16, width), &device);
            let inputs = [latents, Tensor::new(&[500f32], &device)?, tokens(config.text_dim())?];
            (inputs, config.image_dim().map(tokens).transpose()?)
        }
    };
    let prediction = model
        .run(|wan| wan.forward_with_image(&latents, &timestep, &text, image.as_ref()))?
        .to_dtype(DType::F32)?;
    let root_mean_square = prediction.sqr()?.mean_all()?.sqrt()?.to_scalar::<f32>()?;
    println!(
        "predicted {:?}, with a root mean square of {root_mean_square:.4}",
        prediction.shape()
    );
    args.output.iter().try_for_each(|path| {
        prediction
            .save_safetensors("prediction", path)
            .with_context(|| format!("cannot write {}", path.display()))
    })
}
