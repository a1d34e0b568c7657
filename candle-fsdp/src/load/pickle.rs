//! PyTorch's `.bin` files, through candle's reader, which runs none of the code in a pickle.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use candle_core::pickle::{PthTensors, TensorInfo, read_pth_tensor_info};

use crate::error::{Error, Result};
use crate::memory::to_bytes;

pub(super) fn list(path: &Path) -> Result<Vec<TensorInfo>> {
    let file_len = path.metadata().map_err(Error::io(path))?.len();
    let tensors = reading(path, || read_pth_tensor_info(path, false, None))?;
    // The reader allocates what a tensor claims before it reads any of it.
    let fits = |tensor: &&TensorInfo| {
        let size = tensor.dtype.size_in_bytes() as u64;
        let bytes =
            tensor.layout.dims().iter().try_fold(size, |len, dim| len.checked_mul(*dim as u64));
        bytes.is_some_and(|bytes| bytes <= file_len)
    };
    match tensors.iter().find(|tensor| !fits(tensor)) {
        Some(tensor) => Err(invalid(path, format!("`{}` is larger than the file", tensor.name))),
        None if tensors.is_empty() => Err(invalid(path, "it has no tensors at its top level")),
        None => Ok(tensors),
    }
}

/// Opening parses the whole pickle, so callers keep the result for each file.
pub(super) fn open(path: &Path) -> Result<PthTensors> {
    reading(path, || PthTensors::new(path, None))
}

pub(super) fn read(path: &Path, tensors: &PthTensors, name: &str) -> Result<Vec<u8>> {
    reading(path, || {
        to_bytes(
            &tensors
                .get(name)?
                .ok_or(candle_core::Error::CannotFindTensor { path: name.into() })?,
        )
    })
}

/// Runs `read` and turns a panic into an error, since candle's reader panics on some malformed pickles.
fn reading<T>(path: &Path, read: impl FnOnce() -> candle_core::Result<T>) -> Result<T> {
    let result = catch_unwind(AssertUnwindSafe(read));
    result
        .map_err(|_| invalid(path, "its pickle is malformed"))?
        .map_err(|cause| invalid(path, cause))
}

fn invalid(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::Load(format!(
        "{} is not a whole state dict as PyTorch 1.6 and later save it: {cause}",
        path.display()
    ))
}
