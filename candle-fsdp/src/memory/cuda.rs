//! candle's CUDA storage, for our kernels.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use candle_core::cuda::{CudaStorageSlice as Slice, DeviceId};
use candle_core::{CudaDevice, CudaStorage, Device, Result};
use candle_fsdp_kernels::gpu::cuda::Cuda;
use candle_fsdp_kernels::gpu::{Gpu, Span, SpanMut};
use parking_lot::Mutex;

use super::Float;

/// A device's own stream, so that our kernels and candle's stay in order.
pub(crate) struct Stream {
    device: CudaDevice,
    gpu: Cuda,
}

impl Stream {
    pub fn of(device: &CudaDevice) -> Result<Arc<Self>> {
        static STREAMS: LazyLock<Mutex<HashMap<DeviceId, Arc<Stream>>>> =
            LazyLock::new(Mutex::default);
        let mut streams = STREAMS.lock();
        if let Some(stream) = streams.get(&device.id()) {
            return Ok(stream.clone());
        }
        let stream =
            Arc::new(Self { device: device.clone(), gpu: Cuda::new(device.cuda_stream())? });
        streams.insert(device.id(), stream.clone());
        Ok(stream)
    }

    pub fn device(&self) -> Device {
        Device::Cuda(self.device.clone())
    }

    pub fn gpu(&self) -> &dyn Gpu {
        &self.gpu
    }

    /// Allocates `len` floats of arbitrary values or, without a `float`, a hollow storage.
    pub fn allocate(&self, float: Option<Float>, len: usize) -> Result<CudaStorage> {
        let slice = match float {
            Some(Float::F32) => Slice::F32(self.gpu.unfilled(len)?),
            Some(Float::Bf16) => Slice::BF16(self.gpu.unfilled(len)?),
            Some(Float::F16) => Slice::F16(self.gpu.unfilled(len)?),
            None => Slice::F4(self.gpu.unfilled(len)?),
        };
        Ok(CudaStorage { slice, device: self.device.clone() })
    }

    pub fn span<'a>(&'a self, storage: &'a CudaStorage) -> Option<Span<'a>> {
        match &storage.slice {
            Slice::F32(slice) => Some(self.gpu.span(slice, Float::F32)),
            Slice::BF16(slice) => Some(self.gpu.span(slice, Float::Bf16)),
            Slice::F16(slice) => Some(self.gpu.span(slice, Float::F16)),
            _ => None,
        }
    }

    pub fn span_mut<'a>(&'a self, storage: &'a mut CudaStorage, add: bool) -> Option<SpanMut<'a>> {
        match &mut storage.slice {
            Slice::F32(slice) => Some(self.gpu.span_mut(slice, Float::F32, add)),
            Slice::BF16(slice) => Some(self.gpu.span_mut(slice, Float::Bf16, add)),
            Slice::F16(slice) => Some(self.gpu.span_mut(slice, Float::F16, add)),
            _ => None,
        }
    }
}
