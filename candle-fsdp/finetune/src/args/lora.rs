//! The flags of low-rank adaptation.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use candle_core::DType;
use candle_fsdp::checkpoint::Adapters;
use candle_fsdp::{BaseDtype, Lora, ModelFiles, Source};
use clap::ArgGroup;

use super::values::{below_one, list_item};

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
    /// The linear layers to adapt, as in q_proj,v_proj or '*.mlp.*' or all-linear [default: all in the blocks]
    #[arg(
        long,
        value_name = "PATTERNS",
        value_delimiter = ',',
        value_parser = list_item,
        requires = "lora",
        conflicts_with = "lora_init"
    )]
    lora_target: Vec<String>,
    /// Drop this share of each adapter's input while training [default: 0]
    #[arg(long, value_name = "P", requires = "lora", value_parser = below_one)]
    #[serde(skip_serializing_if = "Option::is_none")]
    lora_dropout: Option<f64>,
    /// Train these modules in full, and save them with the adapters, as in embed_tokens,lm_head
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = list_item, requires = "lora")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    lora_modules_to_save: Vec<String>,
    /// The ids of the tokens whose rows train. They follow from the data and the flags of tokens.
    #[arg(skip)]
    #[serde(skip)]
    pub tokens: Vec<u32>,
    /// Go on training this LoRA of PEFT, diffusers, kohya, ComfyUI or DiffSynth; it gives the rank, alpha and layers
    #[arg(long, value_name = "ID_OR_PATH")]
    #[serde(skip)]
    lora_init: Option<PathBuf>,
    /// Save the whole model with the adapters merged into it; with --lora-init it needs no --data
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

impl From<Base> for BaseDtype {
    fn from(base: Base) -> Self {
        match base {
            Base::Bf16 => Self::Bf16,
            Base::Fp8 => Self::Fp8,
            Base::Int8 => Self::Int8,
        }
    }
}

impl LoraArgs {
    /// The LoRA that the flags describe, with the layers of any [`Self::initial`] adapters, which trains the rows of `tokens`.
    pub fn lora(&self, initial: Option<&Adapters>, tokens: &[u32]) -> Option<Lora> {
        let of_flags = || {
            let lora = self.lora_alpha.into_iter().fold(Lora::new(self.lora_rank?), Lora::alpha);
            Some(self.lora_target.iter().fold(lora, Lora::target))
        };
        let lora = initial.map(Adapters::lora).or_else(of_flags)?;
        let lora = self.lora_modules_to_save.iter().fold(lora, Lora::modules_to_save);
        Some(
            lora.dropout(self.lora_dropout.unwrap_or(0.) as f32)
                .train_tokens(tokens.iter().copied()),
        )
    }

    /// The model's files, with the tokenizer, the template and the new tokens of `--lora-init`.
    pub fn apply(&self, base: ModelFiles) -> Result<ModelFiles> {
        match self.initial(&base)? {
            Some(adapters) => Ok(adapters.apply_to(base)?),
            None => Ok(base),
        }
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
        self.base_dtype.map(BaseDtype::from).or(is_free.then_some(BaseDtype::Computed))
    }

    pub fn is_on(&self) -> bool {
        self.lora_rank.is_some() || self.lora_init.is_some()
    }

    /// A LoRA will train the rows of these tokens too. Without one, every row trains anyway.
    pub fn add_tokens(&mut self, ids: &[u32]) {
        if self.is_on() {
            self.tokens.extend(ids);
            self.tokens.sort_unstable();
            self.tokens.dedup();
        }
    }

    pub fn is_new(&self) -> bool {
        self.is_on() && self.lora_init.is_none()
    }

    pub fn saves_adapter(&self) -> bool {
        self.is_on() && !self.lora_merge
    }
}
