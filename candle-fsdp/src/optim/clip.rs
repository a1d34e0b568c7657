//! The norm of the whole model's gradient.

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor, Var};
use candle_fsdp_kernels as kernels;

use crate::error::{Error, Result};
use crate::memory::{Buffer, Float, Place, beside, has_kernels, read};
use crate::mesh::Mesh;
use crate::shard::Layout;

/// The L2 norm of the gradients of the shards `vars`, over the whole model. Each element counts
/// once, however many replicas there are, and every rank gets the same number.
pub fn grad_norm(gradients: &GradStore, vars: &[Var], mesh: &Mesh) -> Result<f64> {
    // Replicas hold the same gradients to the last bit, so one copy of the model is the whole sum.
    let counts = |var: &&Var| {
        Layout::of(var)
            .map_or(mesh.replicate_group().rank() == 0, |layout| layout.is_first_replica())
    };
    // Offloaded gradients are on the CPU, and the others may be on a GPU.
    let (on_gpu, on_host): (Vec<&Var>, _) = vars
        .iter()
        .filter(counts)
        .partition(|var| Place::holding(var).is_ok_and(|place| place.gpu().is_some()));
    let mut squares = 0.;
    for vars in [on_host, on_gpu].iter().filter(|vars| !vars.is_empty()) {
        let gradients: Vec<&Tensor> = vars.iter().filter_map(|var| gradients.get(var)).collect();
        // All the sums are read at once, since each read would wait for the GPU.
        let sums = beside(vars[0], || sums_of_squares(&gradients))?.to_vec1::<f32>()?;
        squares += sums.into_iter().map(f64::from).sum::<f64>();
    }
    let squares = mesh.all().all_reduce(&Tensor::new(squares, &Device::Cpu)?)?;
    Ok(squares.to_scalar::<f64>()?.sqrt())
}

fn sums_of_squares(tensors: &[&Tensor]) -> candle_core::Result<Tensor> {
    let device = tensors.first().map_or(&Device::Cpu, |tensor| tensor.device());
    if !has_kernels(device) && !tensors.is_empty() {
        let sums = tensors.iter().map(|tensor| {
            tensor.detach().to_dtype(DType::F64)?.sqr()?.sum_all()?.to_dtype(DType::F32)
        });
        return Tensor::stack(&sums.collect::<candle_core::Result<Vec<_>>>()?, 0);
    }
    let sums = Buffer::filled(&Place::of(device)?, Float::F32, tensors.len(), |mut sums| {
        tensors.iter().enumerate().try_for_each(|(at, tensor)| {
            kernels::sum_of_squares(read(&tensor.contiguous()?)?.input(), sums.slice(at..at + 1))
        })
    })?;
    Ok(sums.into_tensor(tensors.len()))
}

/// Scales the gradients of `vars` down to a [`grad_norm`] of at most `max_norm`, for any optimizer.
/// Returns the norm before clipping. A norm that is not finite is an error, on every rank.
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

/// The factor that clips a gradient of `norm` to `max_norm`, by PyTorch's formula.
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
