//! Which layers get low-rank adapters, and of what size.

use candle_core::Result;

use crate::error::refuse;
use crate::pattern::Patterns;

/// The largest rank. An adapter past it is larger than the layer that it adapts.
const RANK_LIMIT: usize = 1 << 14;

/// Low-rank adaptation, as in PEFT: a layer computes `x·Wᵀ + alpha / rank · x·Aᵀ·Bᵀ`, and only `A` and `B` train.
///
/// The layers must be [`crate::nn::Linear`]s. Their adapters are f32 weights called `<layer>.lora_A.weight`
/// and `<layer>.lora_B.weight`, sharded with the layer. `B` starts at zero.
#[derive(Clone, Debug)]
pub struct Lora {
    pub(crate) rank: usize,
    pub(crate) alpha: f64,
    /// The layers to adapt. `None` means every linear layer of a block.
    pub(crate) targets: Option<Patterns>,
    pub(crate) also_trained: Patterns,
}

impl Lora {
    /// Adapters of this rank, and an alpha to match, on every linear layer of the model's
    /// [blocks](crate::ShardConfig::activation_checkpointing).
    pub fn new(rank: usize) -> Self {
        Self { rank, alpha: rank as f64, targets: None, also_trained: Patterns::default() }
    }

    /// The update is scaled by `alpha / rank`.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Adapts the linear layers of these names, such as `*.q_proj`, in place of those of the blocks. It can
    /// be called again for more. A layer whose weight is an embedding's is never adapted.
    pub fn target(mut self, pattern: impl Into<String>) -> Self {
        self.targets.get_or_insert_default().push(pattern);
        self
    }

    /// These weights are trained in full, beside the adapters. The model can then only be exported merged:
    /// [`crate::Export::save_adapter`] refuses it, which shows only when that is called.
    pub fn also_train(mut self, pattern: impl Into<String>) -> Self {
        self.also_trained.push(pattern);
        self
    }

    pub(crate) fn scale(&self) -> f64 {
        self.alpha / self.rank as f64
    }

    pub(in crate::shard) fn check(&self) -> Result<()> {
        if !(1..=RANK_LIMIT).contains(&self.rank) || !self.alpha.is_normal() || self.alpha < 0. {
            refuse!(
                "LoRA needs a rank from 1 to {RANK_LIMIT} and a positive alpha, not {} and {}",
                self.rank,
                self.alpha
            );
        }
        Ok(())
    }
}
