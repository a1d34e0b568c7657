//! A device, with the means to run our kernels on it.

use std::sync::Arc;

use candle_core::{CpuStorage, CudaStorage, DType, Device, Result, Shape, Storage, Tensor, Var};
use candle_fsdp_kernels::cpu::{Target, Values, ValuesMut};
use candle_fsdp_kernels::gpu::Gpu;
use candle_fsdp_kernels::memory::ledger::{self, Scope};
use candle_fsdp_kernels::memory::uninit_output;
use candle_fsdp_kernels::{Input, Output};

use super::cuda::Stream;
use super::{Float, emulated, float_of, leaf};
use crate::error::refuse;

#[derive(Clone)]
pub(crate) enum Place {
    Cpu,
    /// The CPU's tensors, which a rehearsal treats as a GPU's.
    Emulated(Arc<dyn Gpu>),
    Cuda(Arc<Stream>),
}

pub(super) enum StorageMut<'a> {
    Cpu(&'a mut CpuStorage),
    Cuda(&'a mut CudaStorage),
}

impl Place {
    pub fn of(device: &Device) -> Result<Self> {
        match device {
            Device::Cpu => Ok(emulated::gpu().map_or(Self::Cpu, Self::Emulated)),
            Device::Cuda(device) => Stream::of(device).map(Self::Cuda),
            Device::Metal(_) => refuse!("candle-fsdp has no kernels for Metal"),
        }
    }

    pub fn holding(tensor: &Tensor) -> Result<Self> {
        if emulated::is_kept_on_host(tensor) { Ok(Self::Cpu) } else { Self::of(tensor.device()) }
    }

    pub fn zeros(&self, shape: impl Into<Shape>, dtype: DType) -> Result<Var> {
        let (shape, _place) = (shape.into(), Scope::on_host(self.gpu().is_none()));
        // In a rehearsal new memory is zeros, and candle would write to it.
        let var = match ledger::is_kept() {
            true => Var::from_tensor(&leaf(
                self.allocate(float_of(dtype)?, shape.elem_count())?,
                shape,
                true,
            ))?,
            false => Var::zeros(shape, dtype, &self.device())?,
        };
        if self.gpu().is_none() {
            emulated::keep_on_host(&var);
        }
        Ok(var)
    }

    pub fn device(&self) -> Device {
        match self {
            Self::Cpu | Self::Emulated(_) => Device::Cpu,
            Self::Cuda(stream) => stream.device(),
        }
    }

    /// The stream that computes.
    pub fn gpu(&self) -> Option<&dyn Gpu> {
        match self {
            Self::Cpu => None,
            Self::Emulated(gpu) => Some(&**gpu),
            Self::Cuda(stream) => Some(stream.gpu()),
        }
    }

    pub(super) fn allocate(&self, float: Float, len: usize) -> Result<Storage> {
        if let Self::Cuda(stream) = self {
            return Ok(Storage::Cuda(stream.allocate(Some(float), len)?));
        }
        // SAFETY: only a `Buffer` takes it, whose makers give all of it to a kernel that overwrites.
        #[allow(unsafe_code)]
        Ok(Storage::Cpu(unsafe {
            match float {
                Float::F32 => CpuStorage::F32(uninit_output(len)),
                Float::Bf16 => CpuStorage::BF16(uninit_output(len)),
                Float::F16 => CpuStorage::F16(uninit_output(len)),
            }
        }))
    }

    /// A storage with no data. candle computes nothing on its dtype, so a stray use is an error, where
    /// an empty f32 storage would be read out of bounds.
    pub fn hollow(&self) -> Result<Storage> {
        Ok(match self {
            Self::Cuda(stream) => Storage::Cuda(stream.allocate(None, 0)?),
            _ => Storage::Cpu(CpuStorage::F4(Vec::new())),
        })
    }

    /// `None` unless the storage is floats of this place.
    pub(super) fn input<'a>(&'a self, storage: &'a Storage) -> Option<Input<'a>> {
        let values = match (self, storage) {
            (Self::Cuda(stream), Storage::Cuda(storage)) => {
                return stream.span(storage).map(Input::Gpu);
            }
            (_, Storage::Cpu(CpuStorage::F32(values))) => Values::F32(values),
            (_, Storage::Cpu(CpuStorage::BF16(values))) => Values::Bf16(values),
            (_, Storage::Cpu(CpuStorage::F16(values))) => Values::F16(values),
            _ => return None,
        };
        self.gpu().map_or(Some(Input::Cpu(values)), |gpu| gpu.adopt(values).map(Input::Gpu))
    }

    /// `None` unless the storage is floats of this place.
    pub(super) fn output<'a>(&'a self, storage: StorageMut<'a>, add: bool) -> Option<Output<'a>> {
        let values = match (self, storage) {
            (Self::Cuda(stream), StorageMut::Cuda(storage)) => {
                return stream.span_mut(storage, add).map(Output::Gpu);
            }
            (_, StorageMut::Cpu(CpuStorage::F32(values))) => ValuesMut::F32(values),
            (_, StorageMut::Cpu(CpuStorage::BF16(values))) => ValuesMut::Bf16(values),
            (_, StorageMut::Cpu(CpuStorage::F16(values))) => ValuesMut::F16(values),
            _ => return None,
        };
        match self.gpu() {
            Some(gpu) => gpu.adopt_mut(values, add).map(Output::Gpu),
            None => Some(Output::Cpu(Target::new(values, add))),
        }
    }
}
