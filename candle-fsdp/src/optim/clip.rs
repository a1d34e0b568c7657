//! The norm of the whole model's gradient.

use candle_core::backprop::GradStore;
use candle_core::{Device, Tensor, Var};
use candle_fsdp_kernels::reduce::sum_of_squares;

use crate::{Error, Mesh, Result, host};

/// The L2 norm of the gradients of the shards `vars`, over the whole model. Each element counts
/// once, however many replicas there are, and every rank gets the same number.
pub fn grad_norm(gradients: &GradStore, vars: &[Var], mesh: &Mesh) -> Result<f64> {
    let mut squares = 0.;
    for gradient in vars.iter().filter_map(|var| gradients.get(var)) {
        squares += sum_of_squares(&host::read(&gradient.contiguous()?)?.floats());
    }
    // Replicas hold the same gradients to the last bit, so one copy of the model is the whole sum.
    let squares = mesh.shard_group().all_reduce(&Tensor::new(squares, &Device::Cpu)?)?;
    Ok(squares.to_scalar::<f64>()?.sqrt())
}

/// Scales the gradients of `vars` down to a [`grad_norm`] of at most `max_norm`, for any optimizer.
/// Returns the norm from before. One that is not finite is an error, on every rank.
pub fn clip_grad_norm(
    gradients: &mut GradStore,
    vars: &[Var],
    mesh: &Mesh,
    max_norm: f64,
) -> Result<f64> {
    let norm = grad_norm(gradients, vars, mesh)?;
    let factor = clip_factor(norm, max_norm)?;
    for var in vars.iter().filter(|_| factor < 1.) {
        if let Some(gradient) = gradients.remove(var) {
            gradients.insert(var, (gradient.detach() * factor)?);
        }
    }
    Ok(norm)
}

/// As PyTorch's.
pub(super) fn clip_factor(norm: f64, max_norm: f64) -> Result<f64> {
    if max_norm.is_nan() || max_norm <= 0. {
        return Err(Error::Invalid(format!(
            "the largest gradient norm must be positive, not {max_norm}"
        )));
    }
    if !norm.is_finite() {
        return Err(Error::Invalid(format!(
            "the gradient norm is {norm}, so the weights were left as they were"
        )));
    }
    Ok((max_norm / (norm + 1e-6)).min(1.))
}
