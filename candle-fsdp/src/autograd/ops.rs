//! The candle ops that tokens are made of.

use candle_core::{CpuStorage, CudaStorage, CustomOp1, Layout, Result, Shape, Storage, Tensor};
use parking_lot::Mutex;

use crate::error::refuse;
use crate::memory::{Buffer, Place, leaf};

/// An op whose result is given, and whose backward is a closure of its argument and gradient.
struct Given<F> {
    result: Mutex<Option<(Storage, Shape)>>,
    backward: F,
}

impl<F: Fn(&Tensor, &Tensor) -> Result<Option<Tensor>>> CustomOp1 for Given<F> {
    fn name(&self) -> &'static str {
        "candle-fsdp"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        match self.result.lock().take() {
            Some((Storage::Cpu(storage), shape)) => Ok((storage, shape)),
            _ => refuse!("a tensor on a GPU cannot be the result of a call on the CPU"),
        }
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        match self.result.lock().take() {
            Some((Storage::Cuda(storage), shape)) => Ok((storage, shape)),
            _ => refuse!("a tensor on the CPU cannot be the result of a call on a GPU"),
        }
    }

    fn bwd(&self, argument: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        match (self.backward)(argument, gradient)? {
            // candle panics if it comes to a tensor that has an op but no gradient.
            None if !argument.is_variable() => argument.zeros_like().map(Some),
            gradient => Ok(gradient),
        }
    }
}

/// A tensor of `values` that candle takes to depend on `argument`, which is on the same device.
pub(super) fn hang(
    argument: &Tensor,
    values: Buffer,
    shape: Shape,
    backward: impl Fn(&Tensor, &Tensor) -> Result<Option<Tensor>> + Send + Sync + 'static,
) -> Result<Tensor> {
    let result = Mutex::new(Some((values.into_storage(), shape)));
    argument.apply_op1(Given { result, backward })
}

/// A token has no elements, so candle launches no kernel for it or for its gradient.
fn nothing_beside(tensor: &Tensor) -> Result<Buffer> {
    Buffer::zeros(&Place::of(tensor.device())?, 0)
}

/// A token that depends on nothing.
pub(crate) fn fresh_token(place: &Place) -> Result<Tensor> {
    Ok(leaf(Buffer::zeros(place, 0)?.into_storage(), 0, true))
}

/// A scalar zero that depends on `token`. Backward cannot start from an empty tensor on a GPU.
pub(crate) fn zero_after(token: &Tensor) -> Result<Tensor> {
    hang(token, Buffer::zeros(&Place::of(token.device())?, 1)?, ().into(), |_, _| Ok(None))
}

/// A token whose `backward` runs before that of each of `tokens`, of which there is at least one.
pub(crate) fn token_after(
    tokens: &[Tensor],
    backward: impl Fn() -> Result<()> + Send + Sync + 'static,
) -> Result<Tensor> {
    let joined = Tensor::cat(tokens, 0)?;
    hang(&joined, nothing_beside(&joined)?, 0.into(), move |_, _| backward().map(|()| None))
}

/// A token that depends on `tensor`, and gives it the gradient that `gradient` returns.
pub(crate) fn grad_hook(
    tensor: &Tensor,
    gradient: impl Fn() -> Result<Option<Buffer>> + Send + Sync + 'static,
) -> Result<Tensor> {
    hang(tensor, nothing_beside(tensor)?, 0.into(), move |tensor, _| {
        Ok(gradient()?.map(|buffer| buffer.into_tensor(tensor.shape())))
    })
}
