//! Checking a sharded model against its unsharded self, and against the framework that it came from.

mod finite_differences;
mod recorded;
mod unsharded;

use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;

pub use self::recorded::check_against_recorded;
use self::unsharded::{UnshardedModel, probe};
use crate::comm::Group;
use crate::error::{Error, Result};
use crate::memory::Float;
use crate::random::ForwardState;
use crate::shard::{Sharded, Tensors};

/// A gradient that is zero in theory, such as a key bias's, is all rounding. So no gradient is taken to be
/// smaller than this share of the largest.
const SMALLEST_GRADIENT: f64 = 1e-2;

/// How close [`check_against_unsharded`] found the sharded and the unsharded model. The errors are relative, in L2.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Agreement {
    /// The error of the worst output, over the batches of all ranks.
    pub output_error: f64,
    /// The error of the worst gradient.
    pub gradient_error: f64,
    /// The weight of that gradient; `None` if nothing is trained.
    pub worst_weight: Option<String>,
}

/// Runs `forward` on `model`, and on a plain f32 copy that `construct` builds from its weights, and
/// fails unless
///
/// - the outputs, and the gradient of every trainable weight, agree within `tolerance`; and
/// - each gradient agrees with how the outputs really change when that weight is nudged. This finds a
///   gradient that is cut in both models, if the cut takes more than a few percent of it.
///
/// Every rank must call it, each with a batch of its own, and all get the same result. It holds the whole
/// model and runs it up to eight times for each weight, so give it a small config. No weight changes, but
/// gradients that had accumulated are lost, and `model` keeps what one pass leaves in its caches and running
/// statistics. Ignored weights are not checked. A tolerance of 1e-4 suits f32.
pub fn check_against_unsharded<M, O: Tensors>(
    model: &mut Sharded<M>,
    construct: impl Fn(VarBuilder) -> candle_core::Result<M>,
    forward: impl Fn(&mut M) -> candle_core::Result<O>,
    tolerance: f64,
) -> Result<Agreement> {
    let all = model.mesh().all().clone();
    let unsharded = UnshardedModel::of(model, |vb| Ok(floats(forward(&mut construct(vb)?)?)))?;
    let (want, wanted_gradients) = unsharded.backward()?;

    model.take_gradients()?;
    let got =
        floats(ForwardState::current().during(|| model.call_mut((), |model, ()| forward(model)))?);
    if !wanted_gradients.is_empty() {
        model.accumulate(&probe(&got)?)?;
    }
    let mut output_error = 0f64;
    for (got, want) in got.iter().zip(&want) {
        let own = [distance(got, want)?, norm(want)?].map(|norm| norm * norm);
        let [error, size] = mean_over(&all, own)?;
        output_error = output_error.max(ratio(error, size).sqrt());
    }
    if output_error > tolerance {
        return Err(Error::Invalid(format!(
            "the outputs of the sharded model differ from the unsharded one's by {output_error:.1e}"
        )));
    }

    let gradients = model.take_gradients()?;
    let sizes = wanted_gradients.values().map(norm).collect::<Result<Vec<_>>>()?;
    let floor = SMALLEST_GRADIENT * sizes.into_iter().fold(0., f64::max);
    let mut agreement = Agreement { output_error, gradient_error: 0., worst_weight: None };
    for param in model.params().iter().filter(|param| param.is_trainable()) {
        let want = &wanted_gradients[&param.name];
        let got = match gradients.get(&param.shard) {
            Some(shard) => param.layout.gather(shard, Float::F32)?,
            None => want.zeros_like()?,
        };
        let error = ratio(distance(&got, want)?, norm(want)?.max(floor));
        if agreement.worst_weight.is_none() || error > agreement.gradient_error {
            (agreement.gradient_error, agreement.worst_weight) = (error, Some(param.name.clone()));
        }
    }
    if let Some(name) =
        agreement.worst_weight.as_ref().filter(|_| agreement.gradient_error > tolerance)
    {
        return Err(Error::Invalid(format!(
            "the gradients of the sharded model differ from the unsharded one's, most of all that of `{name}`, by {:.1e}",
            agreement.gradient_error
        )));
    }
    finite_differences::check(&unsharded, &want, &wanted_gradients).map(|()| agreement)
}

fn floats(mut outputs: impl Tensors) -> Vec<Tensor> {
    let mut floats = Vec::new();
    outputs.visit(&mut |output| floats.extend(output.dtype().is_float().then(|| output.clone())));
    floats
}

fn in_f64(tensor: &Tensor) -> candle_core::Result<Tensor> {
    tensor.detach().to_device(&Device::Cpu)?.to_dtype(DType::F64)
}

fn dot(a: &Tensor, b: &Tensor) -> Result<f64> {
    Ok((in_f64(a)? * in_f64(b)?)?.sum_all()?.to_scalar()?)
}

fn norm(tensor: &Tensor) -> Result<f64> {
    Ok(dot(tensor, tensor)?.sqrt())
}

fn distance(a: &Tensor, b: &Tensor) -> Result<f64> {
    norm(&(in_f64(a)? - in_f64(b)?)?)
}

fn mean_over<const N: usize>(ranks: &Group, own: [f64; N]) -> Result<[f64; N]> {
    let sums = ranks.all_reduce(&Tensor::new(&own, &Device::Cpu)?)?.to_vec1::<f64>()?;
    Ok(std::array::from_fn(|at| sums[at] / ranks.size() as f64))
}

/// The relative error. NaN counts as infinite, so that it fails every tolerance.
fn ratio(error: f64, size: f64) -> f64 {
    match error / size {
        _ if error == 0. => 0.,
        ratio if ratio.is_nan() => f64::INFINITY,
        ratio => ratio,
    }
}
