//! From f32 to the 16 bits of a file.
//!
//! A weight that came in 16 bits starts at values that they hold exactly, and a short run moves
//! most elements by less than half a step. Rounding to the nearest would undo those moves.
//! Stochastic rounding keeps every update, on average.

use candle_core::{DType, Device, Tensor};
use candle_fsdp_kernels::cpu::digest_term;
use half::{bf16, f16};
use rayon::prelude::*;

use crate::checkpoint::format::with_bytes;
use crate::error::{Error, Result};
use crate::hash::stable_hash;

/// The flat `values` of the tensor `name`, as `dtype`. The draws of stochastic rounding depend on the name
/// and the index alone, so every mesh and every conversion of a checkpoint give the same file.
pub(super) fn rounded(
    name: &str,
    values: &Tensor,
    dtype: DType,
    stochastic: bool,
) -> Result<Tensor> {
    let seed = stochastic.then(|| stable_hash(name.bytes()));
    type Conversions = (fn(f32) -> u16, fn(u16) -> f32);
    let (narrow, widen): Conversions = match dtype {
        _ if dtype == values.dtype() => return Ok(values.clone()),
        DType::BF16 if stochastic => {
            (|x| bf16::from_f32(x).to_bits(), |x| bf16::from_bits(x).into())
        }
        DType::F16 => (|x| f16::from_f32(x).to_bits(), |x| f16::from_bits(x).into()),
        _ => return Ok(values.to_dtype(dtype)?),
    };
    let round = |(index, &value): (usize, &f32)| {
        let near = narrow(value);
        // In both formats the next number away from zero has the next bits.
        let far = if value.abs() > widen(near).abs() {
            near.wrapping_add(1)
        } else {
            near.wrapping_sub(1)
        };
        // For a value that is exact, or is next to infinity, this is 0 or NaN.
        let chance = (value - widen(near)) / (widen(far) - widen(near));
        let draw = |seed| (digest_term(index as u64, seed) >> 40) as f32 / (1 << 24) as f32;
        if seed.is_some_and(|seed| draw(seed) < chance) { far } else { near }
    };
    let bits = with_bytes(&values.to_dtype(DType::F32)?, |bytes| {
        let values: &[f32] = bytemuck::cast_slice(bytes);
        match values
            .par_iter()
            .find_first(|value| value.is_finite() && widen(narrow(**value)).is_infinite())
        {
            Some(value) => Err(format!(
                "`{name}` has the value {value}, which overflows {}; choose another `dtype`",
                dtype.as_str()
            )),
            None => Ok(values.par_iter().enumerate().map(round).collect::<Vec<u16>>()),
        }
    })?;
    let bits = bits.map_err(|cause| Error::argument("dtype", cause))?;
    Ok(match dtype {
        DType::BF16 => Tensor::new(bytemuck::cast_vec::<_, bf16>(bits), &Device::Cpu)?,
        _ => Tensor::new(bytemuck::cast_vec::<_, f16>(bits), &Device::Cpu)?,
    })
}
