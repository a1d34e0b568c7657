//! Continues a prompt with candle-transformers' own Llama, to try a model that `finetune` saved.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fsdp_finetune::tokenizer;
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Cache, Llama, LlamaConfig};
use clap::Parser;
use serde_json::Value;

/// Continues a prompt with candle-transformers' own Llama, always taking the likeliest token.
#[derive(Parser)]
#[command(name = "generate", version)]
struct Args {
    /// A folder that finetune saved
    model: PathBuf,
    /// The text to continue
    prompt: String,
    /// How many tokens to add
    #[arg(long, default_value_t = 40)]
    tokens: usize,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let read = |name: &str| {
        std::fs::read(args.model.join(name))
            .with_context(|| format!("cannot read {name} in {}", args.model.display()))
    };
    let mut config: Value = serde_json::from_slice(&read("config.json")?)?;
    // candle-transformers reads only the older spelling, and would fall back on a default in silence.
    if let Some(rope) = config.get("rope_parameters").filter(|rope| rope.is_object()).cloned() {
        config["rope_theta"] = rope["rope_theta"].clone();
        config["rope_scaling"] = if rope["rope_type"] == "default" { Value::Null } else { rope };
    }
    let [attention_bias, mlp_bias, head_dim] =
        ["attention_bias", "mlp_bias", "head_dim"].map(|key| config[key].clone());
    let config = serde_json::from_value::<LlamaConfig>(config)?.into_config(false);
    ensure!(
        attention_bias != true && mlp_bias != true && head_dim.as_u64().is_none_or(|size| size as usize * config.num_attention_heads == config.hidden_size),
        "candle-transformers' Llama has no `attention_bias`, `mlp_bias` or `head_dim` of its own; load-hub runs such a model"
    );
    let mut files = BTreeSet::from(["model.safetensors".to_owned()]);
    if !args.model.join("model.safetensors").exists()
        && let Ok(index) = read("model.safetensors.index.json")
    {
        let homes: HashMap<String, String> =
            serde_json::from_value(serde_json::from_slice::<Value>(&index)?["weight_map"].take())?;
        files = homes.into_values().collect();
    }
    let mut weights = HashMap::new();
    for file in files {
        weights.extend(candle_core::safetensors::load_buffer(&read(&file)?, &Device::Cpu)?);
    }
    let llama = Llama::load(VarBuilder::from_tensors(weights, DType::F32, &Device::Cpu), &config)?;
    let mut cache = Cache::new(true, DType::F32, &config, &Device::Cpu)?;

    let tokenizer = tokenizer(read("tokenizer.json")?, read("tokenizer_config.json").ok())?;
    let mut ids =
        tokenizer.encode(args.prompt, true).map_err(|cause| anyhow!(cause))?.get_ids().to_vec();
    ensure!(!ids.is_empty(), "the prompt is empty");
    let mut seen = 0;
    for _ in 0..args.tokens {
        let logits = llama.forward(
            &Tensor::new(&ids[seen..], &Device::Cpu)?.unsqueeze(0)?,
            seen,
            &mut cache,
        )?;
        seen = ids.len();
        ids.push(logits.squeeze(0)?.argmax(0)?.to_scalar()?);
    }
    println!("{}", tokenizer.decode(&ids, true).map_err(|cause| anyhow!(cause))?);
    Ok(())
}
