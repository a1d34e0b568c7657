//! How a model's names compared with its checkpoint's.

/// See [`crate::Sharded::load_report`]. The lists are sorted, the same on every rank, and without the
/// builder's prefix.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadReport {
    /// The model's tensors that the checkpoint lacks. Adapters are not counted.
    pub missing: Vec<String>,
    /// The checkpoint's tensors that the model does not use.
    pub unexpected: Vec<String>,
    /// The weights that were not loaded, as [`crate::ShardedVarBuilder::ignore_mismatched_sizes`] allows,
    /// because the checkpoint has them in another shape.
    pub mismatched: Vec<String>,
}
