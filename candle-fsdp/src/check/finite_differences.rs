//! Finding cut gradients, by comparing each weight's gradient with finite differences.

use std::collections::BTreeMap;

use candle_core::Tensor;

use super::unsharded::{UnshardedModel, gaussian, probe};
use super::{dot, mean_over, norm};
use crate::autograd::no_grad;
use crate::error::{Error, Result, some_of};
use crate::shard::CURE;

/// How many random directions are tried. The missing part of a gradient may happen to be orthogonal to one.
const DIRECTIONS: u64 = 2;
/// The sizes of the nudges, relative to the weight's size. Rounding, curvature, a kink or a jump makes their slopes
/// differ from each other. Only a wrong gradient is far from all of them at once.
const STEPS: [f64; 4] = [3e-3, -3e-3, 1e-3, -1e-3];
/// The size that a weight of zeros is taken to have, at most.
const SMALLEST_WEIGHT: f64 = 1e-2;
/// The share of a gradient that may be missing.
const SLACK: f64 = 0.02;
/// What rounding does to the outputs, relative to their size.
const ROUNDING: f64 = 5e-7;

pub(super) fn check(
    unsharded: &UnshardedModel,
    outputs: &[Tensor],
    gradients: &BTreeMap<String, Tensor>,
) -> Result<()> {
    let _evaluating = no_grad();
    let own_size = outputs.iter().map(norm).sum::<Result<f64>>()?;
    let [start, output_size] = mean_over(&unsharded.all, [probe(outputs)?.to_scalar()?, own_size])?;
    let mut cut = Vec::new();
    for (name, weight) in unsharded.trainable.iter().filter(|(_, weight)| weight.elem_count() > 0) {
        let gradient = &gradients[name];
        // A norm magnifies zeros by the root of its epsilon, and is linear only for as small a nudge.
        let least = SMALLEST_WEIGHT.min(output_size.max(1.) / norm(gradient)?);
        let size = least.max(norm(weight)? / (weight.elem_count() as f64).sqrt());
        let allowed = SLACK * norm(gradient)? * size + ROUNDING * output_size / STEPS[0];
        for seed in 0..DIRECTIONS {
            let direction =
                (gaussian(seed, name, weight.shape())? * size)?.to_device(weight.device())?;
            let claimed = dot(gradient, &direction)?;
            let error_at = |step: f64| {
                let mut nudged = unsharded.trainable.clone();
                nudged.insert(name.clone(), (weight + (&direction * step)?)?);
                let [end] =
                    mean_over(&unsharded.all, [probe(&unsharded.run(&nudged)?)?.to_scalar()?])?;
                Ok((end - start) / step - claimed)
            };
            if is_far_from_all(allowed, STEPS.into_iter().map(error_at))? {
                cut.push(format!("`{name}`"));
                break;
            }
        }
    }
    if !cut.is_empty() {
        return Err(Error::Invalid(format!(
            "the gradients of {} are not how the outputs change with those weights, sharded or not, so \
             part of them is cut between there and the outputs. {CURE}",
            some_of(&cut)
        )));
    }
    Ok(())
}

/// Whether every error exceeds `allowed` by more than twice their spread. Each error costs a run of the
/// model, so this stops as soon as the answer is no.
fn is_far_from_all(allowed: f64, errors: impl Iterator<Item = Result<f64>>) -> Result<bool> {
    let (mut low, mut high) = (f64::INFINITY, f64::NEG_INFINITY);
    for error in errors {
        let error = error?;
        (low, high) = (low.min(error), high.max(error));
        if low.abs().min(high.abs()) <= allowed + 2. * (high - low) {
            return Ok(false);
        }
    }
    Ok(true)
}
