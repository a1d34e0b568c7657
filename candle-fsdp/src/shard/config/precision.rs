//! Mixed precision.

use candle_core::DType;

/// The dtypes of computation and of gradient traffic. Master weights, accumulated gradients and
/// optimizer state are f32 whatever these are, and inputs are cast only if a [`crate::Policy`] asks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MixedPrecision {
    pub(crate) compute: DType,
    pub(crate) reduce: DType,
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

    /// Gradients travel as `dtype`. CPU ranks still sum them in f32; GPUs sum in `dtype`.
    pub fn reduce_dtype(self, dtype: DType) -> Self {
        Self { reduce: dtype, ..self }
    }
}

impl Default for MixedPrecision {
    fn default() -> Self {
        Self::new(DType::F32)
    }
}
