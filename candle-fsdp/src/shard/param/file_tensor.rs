//! The tensors that a model's files hold a weight as. A stack of experts is one weight, but a tensor an expert.

use std::ops::Range;

use candle_core::Shape;
use serde::{Deserialize, Serialize};

/// In the name of a stack, this stands for the index along the first dimension.
pub(crate) const INDEX: &str = "{}";

pub(crate) fn is_stack(name: &str) -> bool {
    name.contains(INDEX)
}

/// A tensor of a Hub checkpoint that is a weight, or one layer of a stack.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FileTensor {
    pub name: String,
    pub shape: Vec<usize>,
    /// Where the tensor lies in the flattened weight.
    pub elements: Range<usize>,
}

impl FileTensor {
    /// The tensors of the weight `name`, in order.
    pub fn list(name: &str, shape: &Shape) -> Vec<Self> {
        let (count, dims) = match shape.dims().split_first() {
            Some((count, dims)) if is_stack(name) => (*count, dims),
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
