//! PyTorch's `.bin` files, through candle's reader, which runs none of the code in a pickle.

use std::fs::File;
use std::io::BufReader;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use candle_core::pickle::{PthTensors, TensorInfo, read_pth_tensor_info};
use zip::{CompressionMethod, ZipArchive};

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

/// Where a tensor's bytes start in the file, if they lie there in order and uncompressed, as PyTorch usually
/// writes them. Such a tensor can be read a piece at a time.
pub(super) fn offset(path: &Path, tensors: &PthTensors, name: &str) -> Option<u64> {
    let info = tensors.tensor_infos().get(name).filter(|info| info.layout.is_contiguous())?;
    let mut archive = ZipArchive::new(BufReader::new(File::open(path).ok()?)).ok()?;
    let member = archive.by_name(&info.path).ok()?;
    // candle counts this offset in bytes.
    let start = info.layout.start_offset() as u64;
    let end = start
        .checked_add((info.layout.shape().elem_count() * info.dtype.size_in_bytes()) as u64)?;
    let is_plain = member.compression() == CompressionMethod::Stored && end <= member.size();
    member.data_start().filter(|_| is_plain)?.checked_add(start)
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
