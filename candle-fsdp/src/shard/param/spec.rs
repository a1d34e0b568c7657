//! A weight as a constructor asks for it, before it is sharded.

use std::sync::Arc;

use candle_core::{Result, Shape, Tensor};
use candle_fsdp_kernels::Code;
use candle_nn::Init;

use crate::memory::{Buffer, Float, Place, leaf, swap_storage};

/// Which rows of a frozen table a weight stands in for.
pub(crate) struct RowsOf {
    /// The table's index among the model's weights.
    pub table: usize,
    pub ids: Arc<[usize]>,
}

/// A weight that a constructor has asked for. It has no shard until its unit's policy is known.
pub(crate) struct ParamSpec {
    pub name: String,
    /// The hollow tensor that the constructor was given.
    pub unsharded: Tensor,
    pub trainable: bool,
    /// Whether it is a frozen weight that candle tracks all the same, to show if its norm cuts the graph.
    pub is_watched: bool,
    pub compute_dtype: Float,
    /// The dtype of the file that it comes from.
    pub stored: Float,
    /// The dtype of its shard.
    pub master: Float,
    /// Its form in eight bits, if it is frozen and held so.
    pub code: Option<Code>,
    pub init: Init,
    /// Whether it is added to the model, as an adapter is.
    pub is_new: bool,
    pub rows_of: Option<RowsOf>,
    pub is_embedding: bool,
    pub is_adapted: bool,
    /// Whether a linear layer with an adapter uses it as `[inputs, outputs]`.
    pub is_transposed: bool,
    /// The shape of the full weight. `unsharded` is smaller if the weight is split over the expert axis.
    pub shape: Shape,
    /// The dimension that is split over the expert axis.
    pub expert_dim: Option<usize>,
}

impl ParamSpec {
    pub fn new(
        name: &str,
        shape: &Shape,
        compute_dtype: Float,
        init: Init,
        trainable: bool,
        place: &Place,
    ) -> Result<Self> {
        // A tensor takes its dtype from its first storage, and keeps it.
        let unsharded =
            leaf(Buffer::unfilled(place, compute_dtype, 0)?.into_storage(), shape, trainable);
        swap_storage(&unsharded, place.hollow()?)?;
        let (stored, master) = (Float::F32, Float::F32);
        Ok(Self {
            name: name.into(),
            unsharded,
            compute_dtype,
            stored,
            master,
            code: None,
            init,
            is_new: false,
            rows_of: None,
            is_embedding: false,
            is_adapted: false,
            is_transposed: false,
            trainable,
            is_watched: false,
            shape: shape.clone(),
            expert_dim: None,
        })
    }
}
