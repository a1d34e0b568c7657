//! What a layer keeps of its input for the backward pass.
//!
//! A norm or an activation keeps its own input anyway, and costs little beside the product that follows.
//! So its output comes with a function that recomputes it, and that product keeps the function, not the output. This saves two
//! fifths of a transformer block's activations.

use std::sync::Arc;

use candle_core::{Result, Tensor};

use super::Edge;

/// Computes a tensor's values again, to the bit. It may read the weights of the unit that it was made in, so it
/// is passed into the units inside that one, but never out of it.
pub(crate) type RecomputeFn = Arc<dyn Fn() -> Result<Tensor> + Send + Sync>;

#[derive(Clone)]
pub(crate) enum Saved {
    Values(Tensor),
    RecomputeFn(RecomputeFn),
}

impl Saved {
    pub fn of(tensor: &Tensor) -> Self {
        Edge::recompute_fn_of(tensor)
            .map_or_else(|| Self::Values(tensor.detach()), Self::RecomputeFn)
    }

    pub fn get(self) -> Result<Tensor> {
        match self {
            Self::Values(tensor) => Ok(tensor),
            Self::RecomputeFn(make) => make(),
        }
    }
}
