//! The LoRAs that `wan-sample` is given, and which of A14B's experts each is for.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use candle_fsdp::checkpoint::Adapters;
use candle_fsdp::{Group, Source, say};
use candle_fsdp_models::wan::Expert;

use super::transformers::Transformer;

#[derive(clap::Args, Debug)]
#[command(next_help_heading = "LoRA")]
pub struct LoraFlags {
    /// A LoRA of finetune, PEFT, diffusers, kohya, ComfyUI or DiffSynth. Repeat it for more
    #[arg(long = "lora", value_name = "ID_OR_PATH")]
    pub paths: Vec<PathBuf>,
    /// Multiplies a LoRA's effect; give it once for all, or once for each --lora [default: 1]
    #[arg(long, value_name = "S", requires = "paths")]
    lora_strength: Vec<f64>,
    /// A14B: the model that a LoRA is for; once for all, or once for each [default: what its file or name says, or high]
    #[arg(long, value_enum, requires = "paths")]
    lora_expert: Vec<Target>,
    /// The alpha of LoRAs whose files state none [default: their rank]
    #[arg(long, value_name = "ALPHA", requires = "paths")]
    lora_alpha: Option<f64>,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug)]
enum Target {
    High,
    Low,
    Both,
}

/// The value of a flag for the LoRA `nth` of `count`, if the flag is given.
fn value_for<T: Copy>(flag: &str, values: &[T], nth: usize, count: usize) -> Result<Option<T>> {
    ensure!(
        values.len() <= 1 || values.len() == count,
        "{flag} is given {} times for {count} --lora: give it once for all, or once for each",
        values.len()
    );
    Ok(values.get(nth).or(values.first()).copied())
}

impl LoraFlags {
    /// The LoRAs that are for this transformer, as one.
    pub fn open(&self, transformer: &Transformer, group: &Group) -> Result<Option<Adapters>> {
        let (expert, count, mut own) = (transformer.config.expert(), self.paths.len(), Vec::new());
        ensure!(
            expert.is_some() || self.lora_expert.is_empty(),
            "--lora-expert is for Wan 2.2 A14B, and this model has no experts"
        );
        for (nth, path) in self.paths.iter().enumerate() {
            let strength =
                value_for("--lora-strength", &self.lora_strength, nth, count)?.unwrap_or(1.);
            ensure!(strength.is_finite(), "--lora-strength must be a number, not {strength}");
            let adapters = match self.lora_alpha {
                Some(alpha) => {
                    Adapters::open_with_alpha(Source::new(path), &transformer.files, alpha)
                }
                None => Adapters::open(Source::new(path), &transformer.files),
            }?;
            let meant_for = match value_for("--lora-expert", &self.lora_expert, nth, count)? {
                Some(Target::High) => Some(Expert::High),
                Some(Target::Low) => Some(Expert::Low),
                Some(Target::Both) => expert,
                // Diffusers too puts a LoRA in the first transformer unless it is told otherwise.
                None => Expert::of_lora(adapters.metadata(), path).or(Some(Expert::High)),
            };
            if let Some(expert) = expert.filter(|_| expert == meant_for && group.rank() == 0) {
                say(format_args!("{} goes into the {expert}-noise model", path.display()));
            }
            if expert.is_none() || expert == meant_for {
                own.push((adapters, strength));
            }
        }
        (!own.is_empty()).then(|| Adapters::sum(own)).transpose().context("cannot use --lora")
    }
}
