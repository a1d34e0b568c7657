//! Between candle's tensors and the kernels' slices, on the CPU or a GPU, without copies.

mod accumulator;
mod buffer;
#[cfg_attr(not(feature = "cuda"), path = "no_cuda.rs")]
mod cuda;
mod digest;
mod emulated;
mod host_copy;
mod place;
mod tensor;

pub(crate) use accumulator::{Accumulator, Term};
pub(crate) use buffer::Buffer;
use candle_core::{DType, Device, Result};
pub(crate) use candle_fsdp_kernels::Float;
pub(crate) use digest::{finish_digests, start_digest, start_digest_of_runs};
pub(crate) use emulated::{beside, emulate};
pub(crate) use host_copy::HostCopy;
pub(crate) use place::Place;
use std::sync::LazyLock;
pub(crate) use tensor::{Reading, leaf, placeholder, read, swap_storage, to_bytes, update};

use crate::error::refuse;

/// Whether layers and the optimizer use our kernels on `device`. `CANDLE_FSDP_KERNELS=candle` makes them
/// use candle's ops everywhere, to tell whether a fault is in a kernel.
pub(crate) fn has_kernels(device: &Device) -> bool {
    static SWITCHED_OFF: LazyLock<bool> = LazyLock::new(|| {
        std::env::var_os("CANDLE_FSDP_KERNELS").is_some_and(|name| name == "candle")
    });
    !*SWITCHED_OFF && (device.is_cpu() || device.is_cuda() && cfg!(feature = "cuda"))
}

pub(crate) fn float_of(dtype: DType) -> Result<Float> {
    match dtype {
        DType::F32 => Ok(Float::F32),
        DType::BF16 => Ok(Float::Bf16),
        DType::F16 => Ok(Float::F16),
        other => refuse!("expected f32, bf16 or f16, found {}", other.as_str()),
    }
}

pub(crate) fn dtype_of(float: Float) -> DType {
    match float {
        Float::F32 => DType::F32,
        Float::Bf16 => DType::BF16,
        Float::F16 => DType::F16,
    }
}
