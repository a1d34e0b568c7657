//! Which weights are shared out over the expert axis.

use crate::pattern::covers;

/// Says which weights are split over the expert axis of a [`Mesh::with_experts`](crate::Mesh::with_experts),
/// and along which dimension. A constructor that asks for one gets only this rank's part, which is then
/// sharded over the expert-FSDP axis. The weights must be those of a [`Unit::of_experts`](crate::Unit::of_experts).
///
/// A pattern covers the whole of a name, `*` in it is any run of characters, and the first that matches
/// wins. One that matches nothing or never wins is an error, and so is a dimension that does not divide.
///
/// ```
/// use candle_fsdp::ParallelPlan;
///
/// let plan = ParallelPlan::new().shard("layers.*.experts.up", 0).shard("head.experts.down", 1);
/// let wrapped = plan.with_prefix("policy");
/// assert_eq!(wrapped.modules(), ["policy.layers.*.experts", "policy.head.experts"]);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ParallelPlan(pub(in crate::shard) Vec<(String, usize)>);

impl ParallelPlan {
    /// A plan that splits nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Splits these weights along dimension `dim`.
    pub fn shard(mut self, pattern: impl Into<String>, dim: usize) -> Self {
        self.0.push((pattern.into(), dim));
        self
    }

    /// The plan of the same model when it is built under `vb.pp(prefix)`.
    pub fn with_prefix(self, prefix: &str) -> Self {
        let dot = if prefix.is_empty() || prefix.ends_with('.') { "" } else { "." };
        Self(
            self.0
                .into_iter()
                .map(|(pattern, dim)| (format!("{prefix}{dot}{pattern}"), dim))
                .collect(),
        )
    }

    pub(in crate::shard) fn rule_for(&self, name: &str) -> Option<&(String, usize)> {
        self.0.iter().find(|(pattern, _)| covers(pattern, name))
    }

    /// Patterns for the modules whose weights it splits: each of its own, less the last part of the name.
    /// Their weights are never sharded over the dense mesh, whatever unit they fall to.
    pub fn modules(&self) -> Vec<&str> {
        let mut modules = Vec::new();
        for (pattern, _) in &self.0 {
            let module = pattern.rsplit_once('.').map_or("", |(module, _)| module);
            if !modules.contains(&module) {
                modules.push(module);
            }
        }
        modules
    }
}
