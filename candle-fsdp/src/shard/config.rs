//! The choices that are made before a model is built.

use candle_core::DType;

use crate::pattern::Patterns;

/// The dtypes of computation and of gradient traffic. Master weights, accumulated gradients and
/// optimizer state are f32 whatever these are, and inputs are never cast.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MixedPrecision {
    pub(super) compute: DType,
    pub(super) reduce: DType,
}

impl MixedPrecision {
    /// Weights are gathered as `compute`: f32, bf16 or f16. Gradients travel as f32.
    pub fn new(compute: DType) -> Self {
        Self { compute, reduce: DType::F32 }
    }

    /// Weights are gathered as bf16. Gradients travel as f32.
    pub fn bf16() -> Self {
        Self::new(DType::BF16)
    }

    /// Gradients travel as `dtype`. They are still summed in f32.
    pub fn reduce_dtype(self, dtype: DType) -> Self {
        Self { reduce: dtype, ..self }
    }
}

impl Default for MixedPrecision {
    fn default() -> Self {
        Self::new(DType::F32)
    }
}

/// How a model is sharded.
///
/// A pattern covers the whole of a tensor's name, and `*` in it stands for any run of characters,
/// dots included. A pattern that matches nothing is an error.
#[derive(Clone, Debug, Default)]
pub struct ShardConfig {
    pub(super) name: Option<String>,
    pub(super) precision: MixedPrecision,
    pub(super) activation_checkpointing: bool,
    pub(super) no_prefetch: bool,
    pub(super) frozen: Patterns,
    pub(super) kept_f32: Patterns,
    pub(super) buffers: Patterns,
    pub(super) possibly_unused: Patterns,
}

impl ShardConfig {
    /// Everything in f32 and trainable, and nothing recomputed.
    pub fn new() -> Self {
        Self::default()
    }

    /// Names the network in errors and checkpoints; `model` by default.
    pub fn named(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Sets the dtypes of computation and of gradient traffic.
    pub fn mixed_precision(self, precision: MixedPrecision) -> Self {
        Self { precision, ..self }
    }

    /// Keeps only the inputs of each block, and runs it again in the backward pass. The blocks are
    /// the sharded units whose type has `Block` in its name; [`super::Sharder::checkpoint`] picks others.
    pub fn activation_checkpointing(self, enabled: bool) -> Self {
        Self { activation_checkpointing: enabled, ..self }
    }

    /// Whether the units that came next on the last step are gathered while one runs, as by default.
    pub fn prefetch(self, enabled: bool) -> Self {
        Self { no_prefetch: !enabled, ..self }
    }

    /// These weights are sharded, but get no gradient and are not among the model's variables.
    pub fn freeze(mut self, pattern: impl Into<String>) -> Self {
        self.frozen.push(pattern);
        self
    }

    /// These weights are gathered as f32 under mixed precision. A constructor can ask for the same
    /// with `vb.to_dtype(DType::F32)`.
    pub fn keep_f32(mut self, pattern: impl Into<String>) -> Self {
        self.kept_f32.push(pattern);
        self
    }

    /// These tensors are not weights: every rank loads them whole and at once, so a constructor may
    /// compute with them. Integer tensors and those called `running_*` always are buffers.
    pub fn buffer(mut self, pattern: impl Into<String>) -> Self {
        self.buffers.push(pattern);
        self
    }

    /// These weights may get no gradient in the first backward pass, and units of these names may
    /// ignore an input. Otherwise either is an error, as it is how a cut gradient shows.
    pub fn possibly_unused(mut self, pattern: impl Into<String>) -> Self {
        self.possibly_unused.push(pattern);
        self
    }
}
