//! The choices that are made before a model is built.

use candle_core::DType;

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
        self.frozen.0.push(pattern.into());
        self
    }

    /// These weights are gathered as f32 under mixed precision. A constructor can ask for the same
    /// with `vb.to_dtype(DType::F32)`.
    pub fn keep_f32(mut self, pattern: impl Into<String>) -> Self {
        self.kept_f32.0.push(pattern.into());
        self
    }

    /// These tensors are not weights: every rank loads them whole and at once, so a constructor may
    /// compute with them. Integer tensors and those called `running_*` always are buffers.
    pub fn buffer(mut self, pattern: impl Into<String>) -> Self {
        self.buffers.0.push(pattern.into());
        self
    }

    /// These weights may get no gradient in the first backward pass, and units of these names may
    /// ignore an input. Otherwise either is an error, as it is how a cut gradient shows.
    pub fn possibly_unused(mut self, pattern: impl Into<String>) -> Self {
        self.possibly_unused.0.push(pattern.into());
        self
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Patterns(Vec<String>);

impl Patterns {
    pub fn matches(&self, name: &str) -> bool {
        self.0.iter().any(|pattern| covers(pattern, name))
    }

    /// A pattern that matches none of `names`.
    pub fn idle(&self, names: &[&str]) -> Option<&String> {
        self.0.iter().find(|pattern| !names.iter().any(|name| covers(pattern, name)))
    }
}

fn covers(pattern: &str, name: &str) -> bool {
    let mut parts = pattern.split('*');
    let Some(rest) = parts.next().and_then(|first| name.strip_prefix(first)) else { return false };
    let Some(last) = parts.next_back() else { return rest.is_empty() };
    let rest = parts.try_fold(rest, |rest, part| rest.split_once(part).map(|(_, after)| after));
    rest.is_some_and(|rest| rest.ends_with(last))
}

#[cfg(test)]
mod tests {
    use super::covers;

    #[test]
    fn a_pattern_covers_the_whole_name() {
        for (pattern, name) in
            [("*", ""), ("a.b", "a.b"), ("a.*", "a.0.w"), ("*.w*t", "a.weight"), ("a*a*a", "aaa")]
        {
            assert!(covers(pattern, name), "{pattern} should match {name}");
        }
        for (pattern, name) in
            [("a", "a.b"), ("b", "a.b"), ("a*a", "a"), ("*.bias", "a.bias.x"), ("a.?", "a.b")]
        {
            assert!(!covers(pattern, name), "{pattern} should not match {name}");
        }
    }
}
