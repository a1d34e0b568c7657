//! Opening a rank's GPU, with errors that say what to do.

use candle_core::cuda::cudarc::driver::{CudaContext, sys};
use candle_core::{CudaDevice, DType, Device, Tensor};

use crate::error::{Error, Result};

pub(super) fn open(local_rank: usize) -> Result<CudaDevice> {
    let unusable = |cause: &dyn std::fmt::Display| {
        Error::Launch(format!(
            "no GPU can be used: {cause}; see that nvidia-smi lists one, and that CUDA_VISIBLE_DEVICES does \
             not hide it"
        ))
    };
    check_driver()?;
    let count = CudaContext::device_count().map_err(|cause| unusable(&cause))?;
    // A launcher may show each rank only its own GPU. If two ranks end up on one, NCCL says so.
    let ordinal =
        local_rank.checked_rem(count as usize).ok_or_else(|| unusable(&"the driver shows none"))?;
    // The device gets a stream of its own, since candle's default stream is a different one on each thread.
    let device = CudaDevice::new_with_stream(ordinal).map_err(|cause| {
        Error::Launch(format!(
            "GPU {ordinal} cannot be opened: {cause}; see with nvidia-smi whether another program holds it or \
             its memory"
        ))
    })?;
    // SAFETY: nothing has been allocated yet, and `collectives::gpu` orders the two streams with events of
    // its own. cudarc's would add two to every allocation, and miss the side stream's uses all the same.
    unsafe { device.disable_event_tracking() };
    // candle loads its kernels at their first use, which would otherwise come after the weights are read.
    let on_gpu = Device::Cuda(device.clone());
    Tensor::zeros(1, DType::F32, &on_gpu).and_then(|zero| zero.neg()).map_err(|cause| {
        Error::Launch(format!(
            "GPU {ordinal} cannot run candle's kernels; build with CUDA_COMPUTE_CAP set to this GPU's compute \
             capability (80 for an A100, 90 for an H100), and with a CUDA toolkit that is no newer than the \
             driver: {cause}"
        ))
    })?;
    Ok(device)
}

/// The driver compiles candle's kernels, and refuses those of a newer toolkit.
fn check_driver() -> Result<()> {
    let mut version = 0;
    // SAFETY: `version` is there to be written. The call needs no GPU.
    let known = unsafe { sys::cuDriverGetVersion(&mut version) }.result().is_ok();
    let [driver, toolkit] =
        [version as u32, sys::CUDA_VERSION].map(|version| (version / 1000, version % 1000 / 10));
    if known && driver < toolkit {
        return Err(Error::Launch(format!(
            "the driver supports CUDA {}.{}, but this program was built with CUDA {}.{}; update the driver, \
             or build with an older toolkit",
            driver.0, driver.1, toolkit.0, toolkit.1
        )));
    }
    Ok(())
}
