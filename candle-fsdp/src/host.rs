//! Between candle's CPU tensors and the kernels' slices, without copies.

use std::borrow::Cow;
use std::cell::Cell;
use std::ops::Range;

use candle_core::op::BackpropOp;
use candle_core::{
    CpuStorage, DType, InplaceOp1, Layout, Result, Shape, Storage, StorageRef, Tensor,
};
use candle_fsdp_kernels::memory::unfilled;
use candle_fsdp_kernels::{Target, Values, ValuesMut};
use half::{bf16, f16};

use crate::error::refuse;

/// The dtypes that kernels and gradient traffic work in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Float {
    F32,
    Bf16,
    F16,
}

impl Float {
    pub fn of(dtype: DType) -> Result<Self> {
        match dtype {
            DType::F32 => Ok(Self::F32),
            DType::BF16 => Ok(Self::Bf16),
            DType::F16 => Ok(Self::F16),
            other => refuse!("expected f32, bf16 or f16, found {}", other.as_str()),
        }
    }

    pub fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::Bf16 => DType::BF16,
            Self::F16 => DType::F16,
        }
    }

    pub fn size(self) -> usize {
        self.dtype().size_in_bytes()
    }

    /// `bytes` must be aligned for this type.
    pub fn values(self, bytes: &[u8]) -> Values<'_> {
        match self {
            Self::F32 => Values::F32(bytemuck::cast_slice(bytes)),
            Self::Bf16 => Values::Bf16(bytemuck::cast_slice(bytes)),
            Self::F16 => Values::F16(bytemuck::cast_slice(bytes)),
        }
    }

    /// `bytes` must be aligned for this type.
    pub fn target(self, bytes: &mut [u8], add: bool) -> Target<'_> {
        let values = match self {
            Self::F32 => ValuesMut::F32(bytemuck::cast_slice_mut(bytes)),
            Self::Bf16 => ValuesMut::Bf16(bytemuck::cast_slice_mut(bytes)),
            Self::F16 => ValuesMut::F16(bytemuck::cast_slice_mut(bytes)),
        };
        Target::new(values, add)
    }
}

/// Floats that nothing else refers to, so they can be written in place and become a tensor.
#[derive(Debug)]
pub(crate) enum Buffer {
    F32(Vec<f32>),
    Bf16(Vec<bf16>),
    F16(Vec<f16>),
}

impl Buffer {
    pub fn unfilled(float: Float, len: usize) -> Self {
        match float {
            Float::F32 => Self::F32(unfilled(len)),
            Float::Bf16 => Self::Bf16(unfilled(len)),
            Float::F16 => Self::F16(unfilled(len)),
        }
    }

    /// A buffer that `write` fills.
    pub fn filled(float: Float, len: usize, write: impl FnOnce(Target)) -> Self {
        let mut buffer = Self::unfilled(float, len);
        write(buffer.target(false));
        buffer
    }

    pub fn copy_of(tensor: &Tensor) -> Result<Self> {
        let (float, tensor) = (Float::of(tensor.dtype())?, tensor.contiguous()?);
        let source = read(&tensor)?;
        let copy = |out: Target| candle_fsdp_kernels::pointwise::copy(source.values(), out);
        Ok(Self::filled(float, tensor.elem_count(), copy))
    }

    pub fn float(&self) -> Float {
        match self {
            Self::F32(_) => Float::F32,
            Self::Bf16(_) => Float::Bf16,
            Self::F16(_) => Float::F16,
        }
    }

    pub fn values(&self) -> Values<'_> {
        match self {
            Self::F32(values) => Values::F32(values),
            Self::Bf16(values) => Values::Bf16(values),
            Self::F16(values) => Values::F16(values),
        }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::F32(values) => bytemuck::cast_slice_mut(values),
            Self::Bf16(values) => bytemuck::cast_slice_mut(values),
            Self::F16(values) => bytemuck::cast_slice_mut(values),
        }
    }

    pub fn target(&mut self, add: bool) -> Target<'_> {
        self.float().target(self.bytes_mut(), add)
    }

    pub fn into_storage(self) -> CpuStorage {
        match self {
            Self::F32(values) => CpuStorage::F32(values),
            Self::Bf16(values) => CpuStorage::BF16(values),
            Self::F16(values) => CpuStorage::F16(values),
        }
    }

    pub fn into_tensor(self, shape: impl Into<Shape>) -> Tensor {
        leaf(self.into_storage(), shape, false)
    }
}

pub(crate) fn leaf(storage: CpuStorage, shape: impl Into<Shape>, variable: bool) -> Tensor {
    Tensor::from_storage(Storage::Cpu(storage), shape, BackpropOp::none(), variable)
}

/// A read lock on a contiguous float tensor.
pub(crate) struct Reading<'a> {
    storage: StorageRef<'a>,
    range: Range<usize>,
}

pub(crate) fn read(tensor: &Tensor) -> Result<Reading<'_>> {
    let (storage, layout) = tensor.storage_and_layout();
    let Some((start, end)) = layout.contiguous_offsets() else {
        refuse!("expected a contiguous tensor, found strides {:?}", layout.stride());
    };
    let Storage::Cpu(on_host) = &*storage else {
        refuse!("expected a tensor on the CPU, found one on {:?}", tensor.device().location());
    };
    // The storage's dtype, not the tensor's: those of a weight that is not gathered differ.
    Float::of(candle_core::backend::BackendStorage::dtype(on_host))?;
    Ok(Reading { storage, range: start..end })
}

impl Reading<'_> {
    pub fn values(&self) -> Values<'_> {
        let whole = match &*self.storage {
            Storage::Cpu(CpuStorage::F32(values)) => Values::F32(values),
            Storage::Cpu(CpuStorage::BF16(values)) => Values::Bf16(values),
            Storage::Cpu(CpuStorage::F16(values)) => Values::F16(values),
            _ => unreachable!("`read` checked the storage, and the lock has been held since"),
        };
        whole.slice(self.range.clone())
    }

    /// The values as f32, borrowed if that is what they are.
    pub fn floats(&self) -> Cow<'_, [f32]> {
        match self.values() {
            Values::F32(values) => Cow::Borrowed(values),
            narrow => {
                let mut wide = unfilled(narrow.len());
                Target::set(&mut wide).copy_from(narrow);
                Cow::Owned(wide)
            }
        }
    }
}

/// Runs `change` on the storage that `tensor` shares with all its views.
pub(crate) fn with_storage<R>(
    tensor: &Tensor,
    change: impl FnOnce(&mut CpuStorage) -> R,
) -> Result<R> {
    struct Change<F, R>(Cell<Option<F>>, Cell<Option<R>>);

    impl<F: FnOnce(&mut CpuStorage) -> R, R> InplaceOp1 for Change<F, R> {
        fn name(&self) -> &'static str {
            "candle-fsdp-in-place"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
            self.1.set(self.0.take().map(|change| change(storage)));
            Ok(())
        }
    }

    let op = Change(Cell::new(Some(change)), Cell::new(None));
    tensor.inplace_op1(&op)?;
    op.1.take().ok_or(candle_core::Error::UnwrapNone)
}

/// Runs `change` on the elements of a contiguous f32 tensor.
pub(crate) fn with_floats_mut<R>(
    tensor: &Tensor,
    change: impl FnOnce(&mut [f32]) -> R,
) -> Result<R> {
    let offsets = tensor.layout().contiguous_offsets();
    with_storage(tensor, |storage| match (storage, offsets) {
        (CpuStorage::F32(values), Some((start, end))) => Ok(change(&mut values[start..end])),
        _ => refuse!("expected a contiguous f32 tensor, found {tensor:?}"),
    })?
}

/// The elements of a CPU tensor of any dtype, in order.
pub(crate) fn to_bytes(tensor: &Tensor) -> Result<Vec<u8>> {
    if !tensor.device().is_cpu() {
        refuse!("expected a tensor on the CPU, found one on {:?}", tensor.device().location());
    }
    let mut bytes = Vec::with_capacity(tensor.elem_count() * tensor.dtype().size_in_bytes());
    tensor.detach().write_bytes(&mut bytes)?;
    Ok(bytes)
}
