//! Reading and changing a tensor's memory where it lies.

use std::cell::Cell;
use std::ops::Range;

use candle_core::op::BackpropOp;
use candle_core::{
    CpuStorage, CudaStorage, Device, InplaceOp1, Layout, Result, Shape, Storage, StorageRef, Tensor,
};
use candle_fsdp_kernels::{Input, Output};

use super::place::StorageMut;
use super::{Place, beside, float_of};
use crate::error::refuse;

pub(crate) fn leaf(storage: Storage, shape: impl Into<Shape>, variable: bool) -> Tensor {
    Tensor::from_storage(storage, shape, BackpropOp::none(), variable)
}

/// What stands in a tensor's place while that is elsewhere.
pub(crate) fn placeholder() -> Result<Tensor> {
    Tensor::zeros(0, candle_core::DType::U8, &Device::Cpu)
}

/// A read lock on a contiguous float tensor.
pub(crate) struct Reading<'a> {
    storage: StorageRef<'a>,
    place: Place,
    range: Range<usize>,
}

fn range_of(tensor: &Tensor) -> Result<Range<usize>> {
    match tensor.layout().contiguous_offsets() {
        Some((start, end)) => Ok(start..end),
        None => refuse!("expected a contiguous tensor, found strides {:?}", tensor.stride()),
    }
}

pub(crate) fn read(tensor: &Tensor) -> Result<Reading<'_>> {
    let place = Place::holding(tensor)?;
    let (storage, _) = tensor.storage_and_layout();
    // The storage's dtype, not the tensor's: those of a weight that is not gathered differ.
    float_of(storage.dtype())?;
    Ok(Reading { storage, place, range: range_of(tensor)? })
}

impl Reading<'_> {
    pub fn input(&self) -> Input<'_> {
        self.place
            .input(&self.storage)
            .expect("`read` checked the storage, under this lock")
            .slice(self.range.clone())
    }
}

/// Runs `change` on the storage that `tensor` shares with all its views.
fn with_storage<R>(tensor: &Tensor, change: impl FnOnce(StorageMut) -> Result<R>) -> Result<R> {
    struct Change<F, R>(Cell<Option<F>>, Cell<Option<R>>);

    impl<F: FnOnce(StorageMut) -> Result<R>, R> Change<F, R> {
        fn run(&self, storage: StorageMut) -> Result<()> {
            self.1.set(self.0.take().map(|change| change(storage)).transpose()?);
            Ok(())
        }
    }

    impl<F: FnOnce(StorageMut) -> Result<R>, R> InplaceOp1 for Change<F, R> {
        fn name(&self) -> &'static str {
            "candle-fsdp-in-place"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
            self.run(StorageMut::Cpu(storage))
        }

        fn cuda_fwd(&self, storage: &mut CudaStorage, _: &Layout) -> Result<()> {
            self.run(StorageMut::Cuda(storage))
        }
    }

    let op = Change(Cell::new(Some(change)), Cell::new(None));
    tensor.inplace_op1(&op)?;
    op.1.take().ok_or(candle_core::Error::UnwrapNone)
}

/// Gives `tensor` and all its views another storage, and returns the old one.
pub(crate) fn swap_storage(tensor: &Tensor, new: Storage) -> Result<Storage> {
    with_storage(tensor, |old| match (old, new) {
        (StorageMut::Cpu(old), Storage::Cpu(new)) => Ok(Storage::Cpu(std::mem::replace(old, new))),
        (StorageMut::Cuda(old), Storage::Cuda(new)) => {
            Ok(Storage::Cuda(std::mem::replace(old, new)))
        }
        _ => refuse!("a tensor cannot take the memory of another device"),
    })
}

/// Lets a kernel change a contiguous float tensor in place.
pub(crate) fn update(tensor: &Tensor, change: impl FnOnce(Output) -> Result<()>) -> Result<()> {
    let (place, range) = (Place::holding(tensor)?, range_of(tensor)?);
    beside(tensor, || {
        with_storage(tensor, |storage| match place.output(storage, false) {
            Some(output) => change(output.narrow(range)),
            None => refuse!("expected floats, found {}", tensor.dtype().as_str()),
        })
    })
}

/// The elements of a tensor of any dtype, in order. On a GPU this waits for them.
pub(crate) fn to_bytes(tensor: &Tensor) -> Result<Vec<u8>> {
    let tensor = tensor.detach().to_device(&Device::Cpu)?;
    // candle writes them one at a time.
    if let Ok(floats) = read(&tensor)
        && let Input::Cpu(values) = floats.input()
    {
        return Ok(values.bytes().to_vec());
    }
    let mut bytes = Vec::with_capacity(tensor.elem_count() * tensor.dtype().size_in_bytes());
    tensor.write_bytes(&mut bytes)?;
    Ok(bytes)
}
