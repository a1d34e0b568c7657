//! Weights that are one tensor in the model and several in its files.

use std::ops::Range;

use candle_core::{Result, Shape, Tensor};
use candle_nn::{Init, VarBuilder};
use serde::{Deserialize, Serialize};

use super::ModelSpec;
use crate::error::refuse;

/// In the name of a stack, it stands for the index along the first dimension.
const INDEX: &str = "{}";

/// Asks for `count` tensors of one `shape` as a single weight `[count, ...]`, such as a layer's experts.
/// Files hold them one by one, under `name` with its `{}` replaced by 0, 1 and so on; everywhere else the
/// weight goes by `name` as it is. A sharded model draws each of them by `init`.
///
/// Under a [`crate::ParallelPlan`] the result is this rank's part.
pub fn stack(
    count: usize,
    shape: impl Into<Shape>,
    name: &str,
    init: Init,
    vb: &VarBuilder,
) -> Result<Tensor> {
    if name.matches(INDEX).count() != 1 {
        refuse!("the name of a stack needs one `{INDEX}` for the index, but is `{name}`");
    }
    let whole = Shape::from([&[count], shape.into().dims()].concat());
    let is_sharded = ModelSpec::with_current(|_| ()).is_some();
    if is_sharded || !vb.contains_tensor(&name.replace(INDEX, "0")) {
        return vb.get_with_hints(whole, name, init);
    }
    let layers =
        FileTensor::list(name, &whole).into_iter().map(|layer| vb.get(layer.shape, &layer.name));
    let stacked = Tensor::stack(&layers.collect::<Result<Vec<_>>>()?, 0)?;
    if stacked.track_op() {
        refuse!(
            "a stack of variables would not follow their updates; give `{name}` as one variable of that name"
        );
    }
    Ok(stacked)
}

pub(super) fn is_stack(name: &str) -> bool {
    name.contains(INDEX)
}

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
