//! The flags that say what to train on.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::ensure;
use candle_fsdp::data::{DataLoader, Dataset, LastBatch, Sampler};
use candle_fsdp::{Mesh, Result};
use candle_fsdp_models::wan::WanConfig;

use super::clips::ClipArgs;
use super::validation::ValidationArgs;
use super::values::not_negative;

/// The most tokens in a micro-batch of several samples.
const MAX_TOKENS_AT_ONCE: usize = 1 << 22;

#[derive(clap::Args, Debug, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
#[command(next_help_heading = "Data")]
pub struct DataArgs {
    /// A language model: .txt, .jsonl, .json or .parquet files of texts or conversations, a folder or a glob of them, or a .safetensors of `input_ids`. Wan: a folder of videos, images and captions, a dataset file of musubi-tuner or diffusion-pipe, or a folder of encoded clips. Repeat it for more
    #[arg(long = "data", value_name = "PATH", num_args = 1.., required_unless_present_any = ["plan", "lora_merge", "validation_data"])]
    #[serde(skip)]
    pub paths: Vec<PathBuf>,
    /// Leave out rows or clips that cannot be used, with a warning, and do not refuse them
    #[arg(long)]
    #[serde(skip)]
    pub skip_unusable: bool,
    /// Tokens in a row of packed text [default: 512, or the model's limit if less]
    #[arg(long, value_parser = clap::value_parser!(u32).range(2..=1 << 20))]
    pub seq_len: Option<u32>,
    /// Optimizer steps [default: one pass over the data]
    #[arg(long, value_name = "K")]
    #[serde(skip)]
    steps: Option<u64>,
    /// Passes over the data, in place of --steps; it need not be a whole number
    #[arg(long, value_name = "E", conflicts_with = "steps", value_parser = not_negative)]
    #[serde(skip)]
    epochs: Option<f64>,
    /// Samples a step, over all ranks; the result does not depend on how many ranks there are
    #[arg(long, value_name = "G", default_value_t = 8, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    pub batch_size: u32,
    /// The most samples that a rank takes at once; the rest is accumulation
    #[arg(long, value_name = "B", default_value = "1")]
    #[serde(skip)]
    pub micro_batch_size: NonZeroUsize,
    /// Join whole samples without padding, up to T tokens at once, in place of --micro-batch-size; the result is the same
    #[arg(long, value_name = "T", conflicts_with = "micro_batch_size", value_parser = tokens_at_once)]
    #[serde(skip)]
    pub micro_batch_tokens: Option<NonZeroUsize>,
    /// Set when `--memory-limit` has chosen `--micro-batch-size`, which it does for the training samples alone.
    #[arg(skip)]
    #[serde(skip)]
    pub validation_micro_batch_size: Option<NonZeroUsize>,
    /// Take the samples in order, wrapping round
    #[arg(long)]
    no_shuffle: bool,
    /// Shuffle clips without regard to their sizes; by default a batch is of like sizes, so that no rank waits
    #[arg(long)]
    #[serde(skip)]
    no_buckets: bool,
    /// Decides the order of samples, the noise and timesteps, and random initial weights
    #[arg(long, default_value_t = 0)]
    pub seed: u64,

    #[command(flatten)]
    #[serde(flatten)]
    pub clips: ClipArgs,
    #[command(flatten)]
    #[serde(skip)]
    pub validation: ValidationArgs,
}

fn tokens_at_once(text: &str) -> std::result::Result<NonZeroUsize, String> {
    let tokens = text.parse().ok().filter(|own: &NonZeroUsize| own.get() <= MAX_TOKENS_AT_ONCE);
    tokens.ok_or(format!("expected a number from 1 to {MAX_TOKENS_AT_ONCE}"))
}

impl DataArgs {
    /// The steps of the whole run, on data of this many `samples`.
    pub fn steps(&self, samples: usize) -> u64 {
        // The product is rounded first, or 1.1 epochs of 100 samples would be a little over 110.
        let draws = (self.epochs.unwrap_or(1.) * samples as f64 - 1e-6).ceil() as u64;
        self.steps.unwrap_or(draws.div_ceil(self.batch_size.into()))
    }

    pub fn refuse_flags_of_clips(&self) -> anyhow::Result<()> {
        ensure!(
            !(self.clips.are_set()
                || self.no_buckets
                || self.validation.validation_timesteps.is_some()),
            "the flags for videos and images, those for timesteps, --clean-first-frame and --no-buckets are for a Wan, and this is a language model"
        );
        Ok(())
    }

    /// Refuses what would keep a run from training this model on clips.
    pub fn check_suit_clips(&self, config: &WanConfig) -> anyhow::Result<()> {
        ensure!(self.seq_len.is_none(), "--seq-len packs text, and this model trains on clips");
        ensure!(
            config.branches() == 0,
            "`enable_mcp` is set, but clips hold no later chunks for its branches: set it to false, or train with `Wan::forward_with_branches`"
        );
        self.clips.timesteps(config).and(self.clips.clean_first_frames(config)).map(drop)
    }

    /// Whether buckets change the order of the samples.
    pub fn buckets(&self, data: &impl Dataset) -> bool {
        let differ = || (1..data.samples()).any(|sample| data.bucket(sample) != data.bucket(0));
        !self.no_shuffle && !self.no_buckets && self.batch_size > 1 && differ()
    }

    /// `tokens` is the size of the largest sample.
    pub fn loader<D: Dataset>(
        &self,
        data: D,
        tokens: usize,
        mesh: &Mesh,
    ) -> anyhow::Result<DataLoader<D>> {
        let share = (self.batch_size as usize).div_ceil(mesh.data_group().size());
        let samples = share.min(self.micro_batch_size.get());
        ensure!(
            samples == 1 || samples.saturating_mul(tokens) <= MAX_TOKENS_AT_ONCE,
            "a micro-batch would have {samples} samples of up to {tokens} tokens, past the limit of \
             {MAX_TOKENS_AT_ONCE} tokens; lower --micro-batch-size"
        );
        let mut sampler = Sampler::new(data.samples(), self.batch_size as usize, LastBatch::Fill)?;
        if !self.no_shuffle {
            sampler = sampler.shuffle(self.seed);
        }
        if self.buckets(&data) {
            sampler = sampler.bucket(|sample| data.bucket(sample));
        }
        Ok(self.split(DataLoader::new(data, sampler, &mesh.data_group())?, self.micro_batch_size))
    }

    fn split<D: Dataset>(&self, loader: DataLoader<D>, samples: NonZeroUsize) -> DataLoader<D> {
        match self.micro_batch_tokens {
            Some(tokens) => loader.micro_batch_tokens(tokens),
            None => loader.micro_batch_size(samples),
        }
    }

    /// The validation loader makes one batch of all the data, which keeps every rank busy whatever `--batch-size` is.
    pub fn validation_loader<D: Dataset>(&self, data: D, mesh: &Mesh) -> Result<DataLoader<D>> {
        let sampler = Sampler::new(data.samples(), data.samples(), LastBatch::Uneven)?;
        let loader = DataLoader::new(data, sampler, &mesh.data_group())?;
        let samples = self.validation_micro_batch_size.unwrap_or(self.micro_batch_size);
        // What a thread read ahead would stay in memory throughout training.
        Ok(self.split(loader, samples).prefetch(0))
    }
}
