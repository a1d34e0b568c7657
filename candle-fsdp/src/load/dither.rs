//! Dithering: an f32 master weight starts anywhere among the numbers that round to its stored bf16
//! value.

use candle_core::{DType, Device, Result, Tensor};
use rand::{RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::hash::stable_hash;
use crate::memory::Float;
use crate::shard::Param;

/// The largest offset, in steps of f32. It is just under half the way to the next bf16, so that no
/// master is a tie.
const MAX_OFFSET: u32 = 0x7fff;

pub(super) fn applies(param: &Param, stored: Float) -> bool {
    param.is_trainable() && param.compute_dtype == Float::Bf16 && stored == Float::Bf16
}

/// Dithers `stored`, which is this rank's shard from element `start` on, into f32. An element's
/// offset depends on the seed, the name and its place in the unsharded weight, so it is the same on
/// every mesh.
pub(super) fn dithered(param: &Param, seed: u64, start: usize, stored: &Tensor) -> Result<Tensor> {
    let mut values = stored.to_dtype(DType::F32)?.to_vec1::<f32>()?;
    let mut draws = ChaCha8Rng::seed_from_u64(seed);
    draws.set_stream(stable_hash(param.name.bytes()));
    for (at, run) in param.layout.own_region().part(start..start + values.len()).runs() {
        draws.set_word_pos(run.start as u128);
        for value in &mut values[at..at + run.len()] {
            let offset = draws.next_u32() % (2 * MAX_OFFSET + 1);
            if value.is_normal() {
                *value = f32::from_bits(value.to_bits() - MAX_OFFSET + offset);
            }
        }
    }
    Tensor::from_vec(values, stored.elem_count(), &Device::Cpu)
}
