//! The flags that say what to train on.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use candle_fsdp::data::{DataLoader, Dataset, LastBatch, Sampler};
use candle_fsdp::{Mesh, Result};

#[derive(clap::Args, Debug, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
#[command(next_help_heading = "Data")]
pub struct DataArgs {
    /// Llama: a .txt, a .jsonl with a `text` field, or a .safetensors of `input_ids`. Wan: a folder with a .safetensors a clip
    #[arg(long = "data", value_name = "PATH")]
    #[serde(skip)]
    pub path: PathBuf,
    /// Tokens in a row of packed text [default: 512, or the model's limit if less]
    #[arg(long, value_parser = clap::value_parser!(u32).range(2..=1 << 20))]
    pub seq_len: Option<u32>,
    /// Optimizer steps [default: one pass over the data]
    #[arg(long, value_name = "K")]
    #[serde(skip)]
    pub steps: Option<u64>,
    /// Samples a step, over all ranks; the result does not depend on how many ranks there are
    #[arg(long, value_name = "G", default_value_t = 8, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    batch_size: u32,
    /// The most samples that a rank takes at once; the rest is accumulation
    #[arg(long, value_name = "B", default_value = "1")]
    #[serde(skip)]
    pub(super) micro_batch_size: NonZeroUsize,
    /// Take the samples in order, wrapping round
    #[arg(long)]
    no_shuffle: bool,
    /// Decides the order of samples, the noise and timesteps, and random initial weights
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
}

impl DataArgs {
    pub fn loader<D: Dataset>(&self, data: D, mesh: &Mesh) -> Result<DataLoader<D>> {
        let in_order = Sampler::new(data.samples(), self.batch_size as usize, LastBatch::Fill)?;
        let sampler = if self.no_shuffle { in_order } else { in_order.shuffle(self.seed) };
        Ok(DataLoader::new(data, sampler, mesh.all())?.micro_batch_size(self.micro_batch_size))
    }
}
