//! A tensor's memory as bytes.

use bytemuck::cast_slice;
use candle_core::{CpuStorage, Device, Storage, Tensor};

use crate::error::Result;
use crate::memory::to_bytes;

/// Calls `look` with the bytes of the elements, in order. A contiguous tensor on the CPU is not copied.
pub(crate) fn with_bytes<T>(tensor: &Tensor, look: impl FnOnce(&[u8]) -> T) -> Result<T> {
    let tensor = tensor.detach().to_device(&Device::Cpu)?.contiguous()?;
    let (storage, layout) = tensor.storage_and_layout();
    let all: &[u8] = match &*storage {
        Storage::Cpu(CpuStorage::F32(values)) => cast_slice(values),
        Storage::Cpu(CpuStorage::BF16(values)) => cast_slice(values),
        Storage::Cpu(CpuStorage::F16(values)) => cast_slice(values),
        Storage::Cpu(CpuStorage::U8(values)) => values,
        _ => return Ok(look(&to_bytes(&tensor)?)),
    };
    let size = tensor.dtype().size_in_bytes();
    Ok(look(&all[layout.start_offset() * size..][..tensor.elem_count() * size]))
}
