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

/// How frozen weights are held; see [`crate::ShardConfig::base_dtype`]. The values do not depend on the mesh.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BaseDtype {
    /// As stored, but f32 weights that are computed with in bf16 are held in bf16. The result does not change.
    Computed,
    /// Rounded to bf16.
    Bf16,
    /// e4m3, with a scale for each 64 values. A file's own fp8 codes and scales are kept.
    Fp8,
    /// Integers, with a scale for each 64 values.
    Int8,
}
