//! Weights that a config ties, as files really hold them.

use candle_core::{DType, Result};
use candle_nn::VarBuilder;

use super::build::ModelSpec;

/// The name to ask `vb` for, in both places, if a config ties the weights `first` and `second`. Files may
/// hold them under either name or both.
///
/// It is `None` if they hold both with different values. The two were then trained apart, and tying them
/// would give another model, so transformers does not either.
pub fn tied_name<'a>(vb: &VarBuilder, first: &'a str, second: &'a str) -> Result<Option<&'a str>> {
    if let Some(weight_source) = ModelSpec::with_current(|spec| spec.weight_source.clone()) {
        let path = |name: &str| vb.pp(name).prefix();
        let names = [path(first), path(second)];
        let is_tied = weight_source.tie(&names[0], &names[1])?;
        ModelSpec::with_current(|spec| spec.ties.extend(is_tied.then_some(names)));
        return Ok(is_tied.then_some(first));
    }
    let values = |name| vb.get_unchecked_dtype(name, DType::F32)?.flatten_all()?.to_vec1::<f32>();
    Ok(match [first, second].map(|name| vb.contains_tensor(name)) {
        [true, true] => (values(first)? == values(second)?).then_some(first),
        [false, true] => Some(second),
        [_, false] => Some(first),
    })
}
