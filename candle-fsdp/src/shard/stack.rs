//! Weights that are one tensor in the model and several in its files.

use std::ops::Range;

use candle_core::Shape;
use serde::{Deserialize, Serialize};

/// In the name of a stack, it stands for the index along the first dimension.
const INDEX: &str = "{}";

/// A tensor of a Hub checkpoint that is a weight, or one layer of a stack.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FileTensor {
    pub name: String,
    pub shape: Vec<usize>,
    /// In the flattened weight.
    pub elements: Range<usize>,
}

impl FileTensor {
    /// Those of a weight, in order.
    pub fn list(name: &str, shape: &Shape) -> Vec<Self> {
        let (count, dims) = match shape.dims().split_first() {
            Some((count, dims)) if name.contains(INDEX) => (*count, dims),
            _ => (1, shape.dims()),
        };
        let len: usize = dims.iter().product();
        let layer = |at: usize| Self {
            name: name.replace(INDEX, &at.to_string()),
            shape: dims.into(),
            elements: at * len..(at + 1) * len,
        };
        (0..count).map(layer).collect()
    }
}
