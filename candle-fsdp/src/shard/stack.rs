//! Weights that are one tensor in the model and several in its files.

use candle_core::{Result, Shape, Tensor};
use candle_nn::{Init, VarBuilder};

use super::build::ModelSpec;
use super::param::{FileTensor, INDEX};
use crate::error::refuse;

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
