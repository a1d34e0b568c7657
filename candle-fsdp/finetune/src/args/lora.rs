//! The flags of low-rank adaptation.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use candle_core::DType;
use candle_fsdp::checkpoint::Adapters;
use candle_fsdp::{BaseDtype, Lora, ModelFiles, Source};
use clap::ArgGroup;

#[derive(clap::Args, Debug, serde::Serialize)]
#[command(next_help_heading = "LoRA")]
#[command(group = ArgGroup::new("lora").multiple(true).args(["lora_rank", "lora_init"]))]
#[serde(rename_all = "kebab-case")]
pub struct LoraArgs {
    /// Freeze the model, and train adapters of this rank; --output then saves them alone
    #[arg(long, value_name = "R")]
    lora_rank: Option<usize>,
    /// The update is scaled by ALPHA / R [default: what --lora-init states, or R]
    #[arg(long, value_name = "ALPHA", requires = "lora")]
    lora_alpha: Option<f64>,
    /// The linear layers to adapt, as in '*.q_proj,*.v_proj' [default: all in the blocks]
    #[arg(
        long,
        value_name = "PATTERNS",
        value_delimiter = ',',
        requires = "lora",
        conflicts_with = "lora_init"
    )]
    lora_target: Vec<String>,
    /// Go on training this LoRA of PEFT, diffusers, kohya, ComfyUI or DiffSynth; it gives the rank, alpha and layers
    #[arg(long, value_name = "ID_OR_PATH")]
    #[serde(skip)]
    lora_init: Option<PathBuf>,
    /// Save the whole model with the adapters merged into it
    #[arg(long, requires_all = ["lora", "folder"])]
    #[serde(skip)]
    lora_merge: bool,
    /// Hold and gather the blocks' frozen matrices in this form [default: as stored; f32 as bf16 when computing in bf16]
    #[arg(long, value_enum, requires = "lora")]
    #[serde(skip)]
    base_dtype: Option<Base>,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Base {
    Bf16,
    /// e4m3, with a scale for each 64 values
    Fp8,
    /// Integers, with a scale for each 64 values
    Int8,
}

impl LoraArgs {
    /// The LoRA that the flags describe. If [`Self::initial`] gives adapters, they take its place.
    pub fn lora(&self) -> Option<Lora> {
        let lora = self.lora_alpha.into_iter().fold(Lora::new(self.lora_rank?), Lora::alpha);
        Some(self.lora_target.iter().fold(lora, Lora::target))
    }

    pub fn initial(&self, base: &ModelFiles) -> Result<Option<Adapters>> {
        let Some(path) = &self.lora_init else { return Ok(None) };
        let adapters = match self.lora_alpha {
            Some(alpha) => Adapters::open_with_alpha(Source::new(path), base, alpha),
            None => Adapters::open(Source::new(path), base),
        }?;
        let (rank, alpha) = (adapters.rank(), adapters.alpha());
        ensure!(
            self.lora_rank.is_none_or(|given| given == rank)
                && self.lora_alpha.is_none_or(|given| given as f32 == alpha as f32),
            "{} has rank {rank} and alpha {alpha}, which --lora-rank and --lora-alpha cannot change",
            path.display()
        );
        Ok(Some(adapters))
    }

    /// `--base-dtype`, unless it leaves the result as it would be without.
    pub fn lossy_base(&self, compute: DType) -> Option<Base> {
        self.base_dtype.filter(|base| *base != Base::Bf16 || compute != DType::BF16)
    }

    pub fn base_dtype(&self, compute: DType) -> Option<BaseDtype> {
        // A merged model is made from the base as it is held, so that must keep all that its files have.
        let is_free = self.saves_adapter() && compute == DType::BF16;
        match self.base_dtype {
            Some(Base::Bf16) => Some(BaseDtype::Bf16),
            Some(Base::Fp8) => Some(BaseDtype::Fp8),
            Some(Base::Int8) => Some(BaseDtype::Int8),
            None => is_free.then_some(BaseDtype::Computed),
        }
    }

    pub fn is_on(&self) -> bool {
        self.lora_rank.is_some() || self.lora_init.is_some()
    }

    pub fn saves_adapter(&self) -> bool {
        self.is_on() && !self.lora_merge
    }
}
