//! Fine-tunes two models that the library does not ship: a BERT that classifies, and a T5.

mod bert;
mod data;
mod t5;

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail};
use candle_core::{DType, Device};
use candle_fsdp::data::{DataLoader, LastBatch, Sampler};
use candle_fsdp::nn::{ParamsAdamW, loss};
use candle_fsdp::train::{Booster, Loss};
use candle_fsdp::{
    Export, Lora, MixedPrecision, ModelFiles, Renaming, ShardConfig, Sharded, ShardedVarBuilder,
    Source, World, eval_mode,
};
use candle_fsdp_finetune::{RankArgs, tokenizer};
use clap::Parser;
use serde_json::{Value, json};

use self::data::{Line, Padded, Pairs};

/// The most tokens of a T5's text or target, which is what it was trained on.
const T5_TOKENS: usize = 512;

/// Fine-tunes a BERT to classify texts, or a T5 to answer them.
#[derive(Parser)]
struct Args {
    /// A BERT or a T5: a folder, or an id on the Hub
    #[arg(long)]
    model: String,
    /// Lines of JSON, each with a "text" and a "target" or "label"
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// Lines like those of --data, to evaluate at the end
    #[arg(long, value_name = "FILE")]
    validation_data: Option<PathBuf>,
    /// The folder for the model or the adapter
    #[arg(long, value_name = "DIR")]
    output: PathBuf,
    #[arg(long, value_name = "K", default_value_t = 100)]
    steps: u64,
    /// Samples in a step, over all ranks
    #[arg(long, value_name = "N", default_value = "16")]
    batch_size: NonZeroUsize,
    #[arg(long, default_value_t = 5e-5)]
    lr: f64,
    /// Trains a LoRA of this rank, and a BERT's head
    #[arg(long, value_name = "R")]
    lora_rank: Option<usize>,
    /// Computes in bf16
    #[arg(long)]
    bf16: bool,
    /// Turns dropout and shuffling off, to compare with another framework
    #[arg(long)]
    no_randomness: bool,
    #[command(flatten)]
    ranks: RankArgs,
}

fn main() -> ExitCode {
    let args = Args::parse();
    args.ranks.run(|world| {
        let files = ModelFiles::open(Source::new(&args.model), world)?;
        let _no_dropout = args.no_randomness.then(eval_mode);
        match files.config::<Value>()?["model_type"].as_str().unwrap_or_default() {
            "bert" => classify(&args, files, world),
            "t5" => answer(&args, files, world),
            other => bail!("--model must be a BERT or a T5, but its model_type is {other:?}"),
        }
    })
}

fn classify(args: &Args, files: ModelFiles, world: &World) -> Result<()> {
    let config = files.config::<bert::Config>()?;
    let classes =
        Vec::from_iter(BTreeSet::from_iter(Line::read_all(&args.data)?.iter().map(Line::target)));
    let encode = encoder(&files, config.max_position_embeddings)?;
    let pair = |line: &Line| {
        let class = classes.binary_search(&line.target()).ok();
        let class = class.with_context(|| format!("--data has no class {:?}", line.target()))?;
        Ok([encode(&line.text)?, vec![class as u32]])
    };
    // The files of a bare `BertModel` have no `bert.` before their names.
    let bare =
        [("embeddings", "bert.embeddings"), ("encoder", "bert.encoder"), ("pooler", "bert.pooler")];
    let is_bare =
        files.shapes()?.unwrap_or_default().keys().any(|name| name.starts_with("encoder."));
    let files = if is_bare { files.renamed(Renaming::new(bare)) } else { files };
    let files = files.edit_config(|config| {
        config["architectures"] = json!(["BertForSequenceClassification"]);
        config["problem_type"] = json!("single_label_classification");
        let numbered = || classes.iter().cloned().zip(0..);
        config["id2label"] = numbered().map(|(name, at)| (at.to_string(), name)).collect();
        config["label2id"] = numbered().collect();
    })?;
    let lora = args.lora().map(|lora| lora.modules_to_save("classifier"));
    let model =
        ShardedVarBuilder::from_files(&files, &args.ranks.mesh(world)?, args.shard_config(lora))
            .ignore_mismatched_sizes("classifier.*")
            .leftover("cls.*")
            .leftover("*.position_ids")
            .build(|vb| bert::Bert::new(&config, classes.len(), vb))?;
    train(args, model, &pair, &files, |model, [texts, classes]| {
        let (logits, classes) = (model.run(|bert| bert.forward(&texts))?, classes.ids.squeeze(1)?);
        let guesses = logits.argmax(1)?.to_device(&Device::Cpu)?.to_dtype(DType::I64)?;
        let sum = (loss::cross_entropy(&logits, &classes)? * texts.lengths.len() as f64)?;
        Ok(Loss::from(sum).metric("accuracy", &guesses.eq(&classes)?, texts.lengths.len()))
    })
}

fn answer(args: &Args, files: ModelFiles, world: &World) -> Result<()> {
    let (config, encode) = (files.config::<t5::Config>()?, encoder(&files, T5_TOKENS)?);
    let model = ShardedVarBuilder::from_files(
        &files,
        &args.ranks.mesh(world)?,
        args.shard_config(args.lora()),
    )
    .leftover("*.embed_tokens.weight")
    .leftover("*.EncDecAttention.relative_attention_bias.weight")
    .build(|vb| t5::T5::new(&config, vb))?;
    let pair = |line: &Line| Ok([encode(&line.text)?, encode(&line.target())?]);
    train(args, model, &pair, &files, |model, [texts, targets]| {
        model.run(|t5| t5.loss_sum(&texts, &targets)).map(Loss::from)
    })
}

/// The model's tokenizer, which cuts a text to `most` tokens.
fn encoder(files: &ModelFiles, most: usize) -> Result<impl Fn(&str) -> Result<Vec<u32>> + use<>> {
    let mut tokenizer = tokenizer(files.read("tokenizer.json")?, None)?;
    let truncation = tokenizers::TruncationParams { max_length: most, ..Default::default() };
    tokenizer.with_truncation(Some(truncation)).map_err(|cause| anyhow!(cause))?;
    Ok(move |text: &str| {
        Ok(tokenizer.encode(text, true).map_err(|cause| anyhow!(cause))?.get_ids().to_vec())
    })
}

fn train<M: 'static>(
    args: &Args,
    model: Sharded<M>,
    pair: &dyn Fn(&Line) -> Result<[Vec<u32>; 2]>,
    files: &ModelFiles,
    loss_sum: fn(&Sharded<M>, [Padded; 2]) -> candle_core::Result<Loss>,
) -> Result<()> {
    let (ranks, export) = (model.mesh().all().clone(), Export::like(files, &args.output)?);
    // What cannot be saved is refused now, not after training.
    match args.lora_rank {
        Some(_) => export.reserve_adapter(&model)?,
        None => export.reserve(&model)?,
    }
    let loader = |path: &Path| {
        let pairs = Line::read_all(path)?.iter().map(pair).collect::<Result<Vec<_>>>()?;
        let sampler = Sampler::new(pairs.len(), args.batch_size.get(), LastBatch::Uneven)?;
        let sampler = if args.no_randomness { sampler } else { sampler.shuffle(0) };
        anyhow::Ok(
            DataLoader::new(Pairs(pairs), sampler, &ranks)?.micro_batch_size(args.batch_size),
        )
    };
    let validation = args.validation_data.as_deref().map(loader).transpose()?;
    let booster = Booster::new(ParamsAdamW { lr: args.lr, weight_decay: 0., ..Default::default() });
    let mut trainer = booster.max_grad_norm(1.).boost(model, loader(&args.data)?, loss_sum)?;
    let report = |what: String, loss: f64, metrics: std::collections::BTreeMap<String, f64>| {
        let metrics = metrics.iter().map(|(name, value)| format!("  {name} {value:.3}"));
        if ranks.rank() == 0 {
            println!("{what}  loss {loss:.6}{}", metrics.collect::<String>());
        }
    };
    while trainer.steps() < args.steps {
        let step = trainer.step()?;
        report(format!("step {}", step.number), step.loss, trainer.metrics()?);
    }
    if let Some(mut validation) = validation {
        report("validation".into(), trainer.evaluate(&mut validation)?, trainer.metrics()?);
    }
    trainer.check_weights()?;
    match args.lora_rank {
        Some(_) => Ok(export.save_adapter(trainer.model())?),
        None => Ok(export.save(trainer.model())?),
    }
}

impl Args {
    fn lora(&self) -> Option<Lora> {
        self.lora_rank.map(Lora::new)
    }

    fn shard_config(&self, lora: Option<Lora>) -> ShardConfig {
        let config = lora.into_iter().fold(ShardConfig::new(), ShardConfig::lora);
        if self.bf16 { config.mixed_precision(MixedPrecision::bf16()) } else { config }
    }
}
