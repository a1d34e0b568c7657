//! Which layers get low-rank adapters, and of what size.

use candle_core::Result;

use crate::error::refuse;
use crate::pattern::{Patterns, lies_in};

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
    pub(crate) dropout: f32,
    pub(crate) also_trained: Patterns,
    pub(crate) modules_to_save: Patterns,
    /// The ids whose rows train in the token embedding and the head, in ascending order.
    pub(crate) tokens: Vec<usize>,
    /// The layers whose rows train in an adapter that was read, each with its ids in the order of its rows.
    pub(crate) tokens_by_layer: Vec<(String, Vec<usize>)>,
}

impl Lora {
    /// Adapters of this rank, and an alpha to match, on every linear layer of the model's
    /// [blocks](crate::ShardConfig::blocks).
    pub fn new(rank: usize) -> Self {
        Self {
            rank,
            alpha: rank as f64,
            targets: None,
            dropout: 0.,
            also_trained: Patterns::default(),
            modules_to_save: Patterns::default(),
            tokens: Vec::new(),
            tokens_by_layer: Vec::new(),
        }
    }

    /// The update is scaled by `alpha / rank`.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// Adapts the linear layers of these names, such as `*.q_proj`, in place of those of the blocks. It can
    /// be called again for more. A layer whose weight is an embedding's is never adapted.
    ///
    /// PEFT's spellings work too. A pattern that covers no whole name, such as `q_proj`, names the layers that
    /// end so. `all-linear` is every linear layer but the head: `lm_head`, `classifier` or `score`.
    pub fn target(mut self, pattern: impl Into<String>) -> Self {
        self.targets.get_or_insert_default().push(pattern);
        self
    }

    /// While [training](crate::nn::is_training), drops this share of the elements of each adapter's input.
    pub fn dropout(self, dropout: f32) -> Self {
        Self { dropout, ..self }
    }

    /// The modules whose names end so, such as `classifier`, train in full and get no adapters. They are saved
    /// with the adapters, as PEFT's `modules_to_save`. It can be called again for more.
    pub fn modules_to_save(mut self, name: impl Into<String>) -> Self {
        self.modules_to_save.push(name);
        self
    }

    /// Trains the rows of these tokens, as PEFT's `trainable_token_indices` does. Only those rows get
    /// gradients and optimizer state, in a weight called `<layer>.token_adapter.trainable_tokens_delta`.
    ///
    /// The layers are the first [`crate::nn::Embedding`] that the model builds, and its head: a
    /// [`crate::nn::Linear`] that is tied to it, or else the last one of its shape outside the blocks. A layer
    /// that trains in full, or has an adapter, is left as it is. Code that reads a layer's weight directly
    /// does not see the trained rows.
    pub fn train_tokens(mut self, ids: impl IntoIterator<Item = u32>) -> Self {
        self.tokens.extend(ids.into_iter().map(|id| id as usize));
        self.tokens.sort_unstable();
        self.tokens.dedup();
        self
    }

    /// These weights train in full, beside any adapters of their layers. PEFT can hold them only in a module
    /// that has no adapter, so call [`crate::Export::reserve_adapter`] before training to find out.
    pub fn also_train(mut self, pattern: impl Into<String>) -> Self {
        self.also_trained.push(pattern);
        self
    }

    pub(crate) fn is_in_a_saved_module(&self, tensor: &str) -> bool {
        self.modules_to_save.iter().any(|module| lies_in(module, tensor))
    }

    pub(crate) fn trains_tokens(&self) -> bool {
        !self.tokens.is_empty() || !self.tokens_by_layer.is_empty()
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
        if !(0. ..1.).contains(&self.dropout) {
            refuse!("LoRA's dropout must be at least 0 and less than 1, not {}", self.dropout);
        }
        Ok(())
    }
}
