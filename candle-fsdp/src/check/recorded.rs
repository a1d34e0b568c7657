//! Checking a model against a result that its original framework recorded.

use std::collections::HashMap;
use std::path::Path;

use candle_core::{Device, Tensor};

use super::{distance, mean_over, norm, ratio};
use crate::autograd::no_grad;
use crate::error::{Error, Result};
use crate::random::eval_mode;
use crate::shard::Sharded;

/// Runs `forward` on the tensors of a safetensors `file`, and fails unless its result is within `tolerance` of the
/// tensor called `expected` there. Returns the relative error, in L2.
///
/// Record the file from the model's original framework, in evaluation mode: [`check_against_unsharded`](
/// super::check_against_unsharded) compares a model with itself, and so passes one that was written wrongly.
///
/// Every rank must call it and be able to read the file. The tensors are on the CPU, and `forward` runs without
/// dropout or gradients. A tolerance of 1e-4 suits f32, and 3e-2 bf16.
pub fn check_against_recorded<M>(
    model: &mut Sharded<M>,
    file: impl AsRef<Path>,
    forward: impl FnOnce(&mut M, &HashMap<String, Tensor>) -> candle_core::Result<Tensor>,
    tolerance: f64,
) -> Result<f64> {
    let (all, file, _guards) =
        (model.mesh().all().clone(), file.as_ref(), (no_grad(), eval_mode()));
    let compare = || {
        let invalid = |cause: String| Error::Invalid(format!("{}: {cause}", file.display()));
        let mut inputs = candle_core::safetensors::load(file, &Device::Cpu)
            .map_err(|cause| invalid(cause.to_string()))?;
        let want = inputs
            .remove("expected")
            .ok_or_else(|| invalid("no tensor is called `expected`".into()))?;
        let got = model.call_mut((), |model, ()| forward(model, &inputs))?;
        if got.shape() != want.shape() {
            return Err(invalid(format!(
                "it expects {:?}, but the model gave {:?}",
                want.shape(),
                got.shape()
            )));
        }
        Ok([distance(&got, &want)?, norm(&got)?, norm(&want)?])
    };
    let [distance, got, want] = mean_over(&all, compare().inspect_err(|error| all.abort(error))?)?;
    match ratio(distance, want) {
        error if error <= tolerance => Ok(error),
        error => Err(Error::Invalid(format!(
            "the model's result differs from that of {} by {error:.1e}; its norm is {got:.6}, not {want:.6}",
            file.display()
        ))),
    }
}
