//! The candle ops that cores are made of.

use candle_core::{CpuStorage, CustomOp1, DType, Device, Layout, Result, Shape, Tensor};
use parking_lot::Mutex;

use crate::host::{self, Buffer};

/// An op whose result is given, and whose backward is a closure of its argument and gradient.
struct Given<F> {
    result: Mutex<Option<(CpuStorage, Shape)>>,
    backward: F,
}

impl<F: Fn(&Tensor, &Tensor) -> Result<Option<Tensor>>> CustomOp1 for Given<F> {
    fn name(&self) -> &'static str {
        "candle-fsdp"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        self.result.lock().take().ok_or(candle_core::Error::UnwrapNone)
    }

    fn bwd(&self, argument: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        match (self.backward)(argument, gradient)? {
            // candle panics if it comes to a tensor that has an op but no gradient.
            None if !argument.is_variable() => argument.zeros_like().map(Some),
            gradient => Ok(gradient),
        }
    }
}

/// A tensor of `storage` that candle takes to depend on `argument`.
pub(super) fn hang(
    argument: &Tensor,
    storage: CpuStorage,
    shape: Shape,
    backward: impl Fn(&Tensor, &Tensor) -> Result<Option<Tensor>> + Send + Sync + 'static,
) -> Result<Tensor> {
    argument.apply_op1(Given { result: Mutex::new(Some((storage, shape))), backward })
}

fn zero() -> CpuStorage {
    CpuStorage::F32(vec![0.])
}

/// A core that depends on nothing.
pub(crate) fn fresh_core() -> Tensor {
    host::leaf(zero(), 1, true)
}

/// A core whose `backward` runs before that of each of `cores`.
pub(crate) fn core_after(
    cores: &[Tensor],
    backward: impl Fn() -> Result<()> + Send + Sync + 'static,
) -> Result<Tensor> {
    let joined = if cores.is_empty() {
        Tensor::zeros(1, DType::F32, &Device::Cpu)?
    } else {
        Tensor::cat(cores, 0)?
    };
    hang(&joined, zero(), 1.into(), move |_, _| backward().map(|()| None))
}

/// A core that depends on `tensor`, and gives it the gradient that `gradient` returns.
pub(crate) fn tap(
    tensor: &Tensor,
    gradient: impl Fn() -> Option<Buffer> + Send + Sync + 'static,
) -> Result<Tensor> {
    hang(tensor, zero(), 1.into(), move |tensor, _| {
        Ok(gradient().map(|buffer| buffer.into_tensor(tensor.shape())))
    })
}

/// Takes over the memory of a gradient that candle has finished with. candle makes each by an
/// addition, so nothing else shares it.
pub(crate) fn take_gradient(gradient: &Tensor) -> Result<Buffer> {
    let whole =
        gradient.layout().contiguous_offsets().filter(|(start, _)| *start == 0).map(|(_, end)| end);
    let taken = host::with_storage(gradient, |storage| match storage {
        CpuStorage::F32(values) if whole == Some(values.len()) => {
            Some(Buffer::F32(std::mem::take(values)))
        }
        CpuStorage::BF16(values) if whole == Some(values.len()) => {
            Some(Buffer::Bf16(std::mem::take(values)))
        }
        _ => None,
    })?;
    taken.map_or_else(|| Buffer::copy_of(&gradient.detach()), Ok)
}
