//! A hash of a tensor's values. It is taken where the tensor lies, so only eight bytes leave a GPU.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};
use candle_fsdp_kernels as kernels;

use super::{Buffer, Place, float_of, read, to_bytes};

/// Values count as f32. On a GPU this waits for them.
pub(crate) fn digest(tensor: &Tensor) -> Result<u64> {
    digest_of_runs(tensor, [(0, 0..tensor.elem_count())].into_iter())
}

/// A shard's term in the digest of its whole. Each run is an offset in `tensor` and its indices in the whole.
pub(crate) fn digest_of_runs(
    tensor: &Tensor,
    runs: impl Iterator<Item = (usize, Range<usize>)>,
) -> Result<u64> {
    let dtype = float_of(tensor.dtype()).map_or(DType::F32, |_| tensor.dtype());
    let tensor = tensor.detach().to_dtype(dtype)?.contiguous()?;
    let (values, mut sum) = (read(&tensor)?, Buffer::zeros(&Place::holding(&tensor)?, 2)?);
    for (offset, indices) in runs {
        let run = values.input().slice(offset..offset + indices.len());
        kernels::digest(indices.start as u64, run, sum.output(true))?;
    }
    Ok(bytemuck::pod_read_unaligned(&to_bytes(&sum.into_tensor(2))?))
}

#[cfg(test)]
mod tests {
    use candle_core::Device;

    use super::*;

    /// Checkpoints store digests, so the sum is one that Python computed from docs/checkpoint-format.md.
    fn check() -> Result<()> {
        let whole = Tensor::from_iter((0..70_001).map(|at| (at % 251 - 125) as f32), &Device::Cpu)?;
        for dtype in [DType::F32, DType::BF16, DType::F16, DType::F64] {
            let whole = whole.to_dtype(dtype)?;
            assert_eq!(digest(&whole)?, 0x2aed_dec1_e71c_85a6);
            let front = digest(&whole.narrow(0, 0, 3)?)?;
            let runs = [(0, 3..20), (17, 20..20), (17, 20..70_001)];
            let rest = digest_of_runs(&whole.narrow(0, 3, 69_998)?, runs.into_iter())?;
            assert_eq!(front.wrapping_add(rest), digest(&whole)?);
        }
        Ok(())
    }

    #[test]
    fn parts_add_up_to_the_documented_sum() -> Result<()> {
        check()
    }

    #[cfg(feature = "emulation")]
    #[test]
    fn a_gpu_gets_the_same() -> crate::Result<()> {
        Ok(crate::on_emulated_gpus(&crate::World::single()?, |_| check())??)
    }
}
