//! The flags of low-rank adaptation.

use candle_fsdp::Lora;

#[derive(clap::Args, Debug, serde::Serialize)]
#[command(next_help_heading = "LoRA")]
#[serde(rename_all = "kebab-case")]
pub struct LoraArgs {
    /// Freeze the model, and train adapters of this rank; --output then saves them alone
    #[arg(long, value_name = "R")]
    lora_rank: Option<usize>,
    /// The update is scaled by ALPHA / R [default: R]
    #[arg(long, value_name = "ALPHA", requires = "lora_rank")]
    lora_alpha: Option<f64>,
    /// The linear layers to adapt, as in '*.q_proj,*.v_proj' [default: all in the blocks]
    #[arg(long, value_name = "PATTERNS", value_delimiter = ',', requires = "lora_rank")]
    lora_target: Vec<String>,
    /// Save the whole model with the adapters merged into it
    #[arg(long, requires_all = ["lora_rank", "folder"])]
    #[serde(skip)]
    lora_merge: bool,
}

impl LoraArgs {
    pub fn lora(&self) -> Option<Lora> {
        let lora = self.lora_alpha.into_iter().fold(Lora::new(self.lora_rank?), Lora::alpha);
        Some(self.lora_target.iter().fold(lora, Lora::target))
    }

    pub fn saves_adapter(&self) -> bool {
        self.lora_rank.is_some() && !self.lora_merge
    }
}
