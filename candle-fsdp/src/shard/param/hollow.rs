//! Hollow weights: tensors of the full shape whose storage holds data only while they are gathered.

use candle_core::{DType, Tensor};

/// Whether `error` comes from using a weight that was not gathered.
pub(crate) fn is_about_a_hollow_weight(error: &candle_core::Error) -> bool {
    let message = error.to_string();
    // Some of CUDA's ops do not name the dtype. The spelling is candle's.
    ["dtype mismatch in copy", "does not uspport this dtype"]
        .iter()
        .any(|text| message.contains(text))
        || message
            .split(|c: char| !c.is_alphanumeric())
            .any(|word| word.eq_ignore_ascii_case(DType::F4.as_str()))
}

/// An address that a tensor shares with its views, and with no other tensor that is alive.
pub(crate) fn storage_address(tensor: &Tensor) -> usize {
    std::ptr::from_ref(&*tensor.storage_and_layout().0).addr()
}
