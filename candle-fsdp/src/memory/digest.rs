//! A hash of a tensor's values. It is taken where the tensor lies, so only eight bytes leave a GPU.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};
use candle_fsdp_kernels as kernels;

use super::{Buffer, Place, float_of, read, to_bytes};

/// Starts the digest of a tensor, whose values count as f32. The result is the bits of the digest, as two f32 on the tensor's device.
pub(crate) fn start_digest(tensor: &Tensor) -> Result<Tensor> {
    start_digest_of_runs(tensor, [(0, 0..tensor.elem_count())].into_iter())
}

/// A shard's term in the digest of its whole. Each run is an offset in `tensor` and its indices in the whole.
pub(crate) fn start_digest_of_runs(
    tensor: &Tensor,
    runs: impl Iterator<Item = (usize, Range<usize>)>,
) -> Result<Tensor> {
    let dtype = float_of(tensor.dtype()).map_or(DType::F32, |_| tensor.dtype());
    let tensor = tensor.detach().to_dtype(dtype)?.contiguous()?;
    let (values, mut sum) = (read(&tensor)?, Buffer::zeros(&Place::holding(&tensor)?, 2)?);
    for (offset, indices) in runs {
        let run = values.input().slice(offset..offset + indices.len());
        kernels::digest(indices.start as u64, run, sum.output(true))?;
    }
    Ok(sum.into_tensor(2))
}

/// Reads digests, with one wait for all that are on a GPU.
pub(crate) fn finish_digests(started: &[Tensor]) -> Result<Vec<u64>> {
    let mut digests = vec![0; started.len()];
    for on_cpu in [true, false] {
        let (places, tensors): (Vec<_>, Vec<_>) =
            started.iter().enumerate().filter(|(_, sum)| sum.device().is_cpu() == on_cpu).unzip();
        if !tensors.is_empty() {
            let words: Vec<u64> =
                bytemuck::pod_collect_to_vec(&to_bytes(&Tensor::cat(&tensors, 0)?)?);
            places.into_iter().zip(words).for_each(|(at, word)| digests[at] = word);
        }
    }
    Ok(digests)
}

#[cfg(test)]
mod tests {
    use candle_core::Device;

    use super::*;

    /// Checkpoints store digests, so the sum is one that Python computed from docs/checkpoint-format.md.
    fn check(device: &Device) -> Result<()> {
        let whole = Tensor::from_iter((0..70_001).map(|at| (at % 251 - 125) as f32), device)?;
        for dtype in [DType::F32, DType::BF16, DType::F16, DType::F64] {
            let whole = whole.to_dtype(dtype)?;
            let runs = [(0, 3..20), (17, 20..20), (17, 20..70_001)];
            let digests = finish_digests(&[
                start_digest(&whole)?,
                start_digest(&whole.narrow(0, 0, 3)?.to_device(&Device::Cpu)?)?,
                start_digest_of_runs(&whole.narrow(0, 3, 69_998)?, runs.into_iter())?,
            ])?;
            assert_eq!(digests[0], 0x2aed_dec1_e71c_85a6);
            assert_eq!(digests[1].wrapping_add(digests[2]), digests[0]);
        }
        Ok(())
    }

    #[test]
    fn parts_add_up_to_the_documented_sum() -> Result<()> {
        check(&Device::Cpu)
    }

    #[cfg(feature = "cuda")]
    #[test]
    fn a_gpu_gets_the_same() -> Result<()> {
        check(&Device::new_cuda_with_stream(0)?)
    }
}
