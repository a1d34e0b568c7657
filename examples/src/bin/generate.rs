//! Continues a text or answers a question, to compare a language model before and after `finetune`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use candle_core::DType;
use candle_fsdp::checkpoint::Adapters;
use candle_fsdp::{MixedPrecision, ShardConfig, ShardedVarBuilder, Source, World};
use candle_fsdp_finetune::{Architecture, ModelArgs, Prompts, RankArgs, show_warnings};
use candle_fsdp_models::decoder::{self, Cache, Decoder, DecoderConfig};
use clap::Parser;

candle_fsdp_finetune::global_allocator!();

/// Continues a text or answers a question, always taking the likeliest token, until the model ends.
#[derive(Parser)]
#[command(name = "generate", version)]
#[command(mut_arg("model", |model| model.long(None).index(1).help_heading(None).help("A Hub id, or a model's folder")))]
#[command(mut_arg("expert", |expert| expert.hide(true)))]
struct Args {
    /// The text to continue or, with --chat, the user's message
    #[arg(index = 2)]
    prompt: String,
    /// Add at most this many tokens
    #[arg(long, default_value_t = 40)]
    tokens: usize,
    /// Put this LoRA on the model, with any tokenizer and chat template that lie beside it
    #[arg(long, value_name = "ID_OR_PATH")]
    adapter: Option<PathBuf>,
    /// Pass the prompt through the chat template, and print only the answer
    #[arg(long)]
    chat: bool,
    /// Start the conversation with this system message
    #[arg(long, value_name = "TEXT", requires = "chat")]
    system: Option<String>,
    /// Render the conversation with this Jinja file [default: the adapter's template, or the model's]
    #[arg(long, value_name = "FILE", requires = "chat")]
    chat_template: Option<PathBuf>,
    #[command(flatten)]
    source: ModelArgs,
    #[command(flatten)]
    ranks: RankArgs,
}

fn main() -> ExitCode {
    let args = Args::parse();
    show_warnings();
    args.ranks.run(|world| generate(&args, world))
}

/// Every rank computes the same tokens, and rank 0 prints them.
fn generate(args: &Args, world: &World) -> Result<()> {
    let (mut files, Architecture::Llama(_)) = args.source.open(world)? else {
        bail!("{} is not a language model", args.source.model.display());
    };
    let adapters =
        args.adapter.as_ref().map(|path| Adapters::open(Source::new(path), &files)).transpose()?;
    if let Some(adapters) = &adapters {
        files = adapters.apply_to(files)?;
    }
    if let Some(path) = &args.chat_template {
        let read =
            || std::fs::read(path).with_context(|| format!("cannot read {}", path.display()));
        files = files.replace_file("chat_template.jinja", &world.share(read)?);
    }
    let (config, prompts): (DecoderConfig, _) = (files.config()?, Prompts::open(&files)?);
    let system = args.system.as_deref().map(|text| ("system", text));
    let messages = Vec::from_iter(system.into_iter().chain([("user", &*args.prompt)]));
    let mut ids = if args.chat { prompts.chat(&messages) } else { prompts.text(&args.prompt) }?;

    let mesh = args.ranks.mesh(world)?;
    let precision = MixedPrecision::new(args.source.compute_dtype(&mesh));
    let sharding = ShardConfig::new().mixed_precision(precision);
    // A frozen weight is held in the dtype of the base's file, which would round an adapter's whole modules.
    let sharding = match &adapters {
        Some(adapters) => sharding.lora(adapters.lora()),
        None => sharding.freeze("*"),
    };
    let builder =
        ShardedVarBuilder::from_files(&files, &mesh, sharding).shared_disk(args.source.shared_disk);
    let builder = decoder::LEFTOVERS.iter().copied().fold(builder, ShardedVarBuilder::leftover);
    let model = builder.build(|vb| Decoder::new(&config, vb))?;
    adapters.into_iter().try_for_each(|adapters| adapters.load(&model))?;

    let (mut decoding, mut out) = (prompts.tokenizer().decode_stream(true), std::io::stdout());
    let mut print = |id: u32| -> Result<()> {
        // A byte that fits no character can change the text of those before it, and the stream then fails.
        let text = decoding.step(id).unwrap_or_else(|_| {
            decoding = prompts.tokenizer().decode_stream(true);
            Some(char::REPLACEMENT_CHARACTER.into())
        });
        out.write_all(text.filter(|_| world.rank() == 0).unwrap_or_default().as_bytes())?;
        Ok(out.flush()?)
    };
    if !args.chat {
        ids.iter().try_for_each(|id| print(*id))?;
    }
    let (mut cache, _evaluating) = (Cache::default(), candle_fsdp::no_grad());
    for _ in 0..args.tokens {
        let logits = model.run(|decoder| decoder.next_logits(&ids, &mut cache))?;
        let id = logits.to_dtype(DType::F32)?.argmax(0)?.to_scalar()?;
        if prompts.is_end(id) {
            break;
        }
        print(id)?;
        ids.push(id);
    }
    if world.rank() == 0 {
        writeln!(out)?;
    }
    Ok(())
}
