//! How one weight is cut into shards.

/// How one weight is spread over the ranks of a shard group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Placement {
    /// The flattened weight is cut into equal parts, and a shard is flat. This is the fastest.
    #[default]
    Elements,
    /// As `Elements`, but each shard is padded to whole blocks of this many elements. What is computed block
    /// by block then does not depend on the mesh.
    Blocks(usize),
    /// It is cut along this dimension, and a shard keeps the others. The size need not divide. Past
    /// the first dimension, each gather and each gradient costs a copy more.
    Dimension(usize),
    /// Every rank holds all of it, and its gradient is averaged over all.
    Replicated,
}
