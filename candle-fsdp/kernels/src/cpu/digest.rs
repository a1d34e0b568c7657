//! A hash of floats that is a sum over elements, so that parts of a tensor can be hashed separately.

use super::isa::vectorized;
use super::parallel::{self, PIECE, cut};
use super::values::STRIP;
use super::{Target, Values};

/// Output number `index` of a SplitMix64 that is seeded with `bits`.
#[inline(always)]
pub fn digest_term(index: u64, bits: u64) -> u64 {
    let x = index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(bits);
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

pub fn digest(first_index: u64, x: Values, sum: Target) {
    let partials = parallel::map(cut(0..x.len(), PIECE), |piece| {
        let (mut widened, mut partial) = ([0.; STRIP], 0u64);
        vectorized(
            #[inline(always)]
            || {
                for strip in cut(piece.clone(), STRIP) {
                    let first = first_index.wrapping_add(strip.start as u64);
                    let values = x.load(strip.start, &mut widened[..strip.len()]);
                    for (at, value) in values.iter().enumerate() {
                        let index = first.wrapping_add(at as u64);
                        partial = partial.wrapping_add(digest_term(index, value.to_bits().into()));
                    }
                }
            },
        );
        partial
    });
    let sum = sum.into_bytes();
    let total = partials.into_iter().fold(bytemuck::pod_read_unaligned(sum), u64::wrapping_add);
    sum.copy_from_slice(&total.to_ne_bytes());
}
