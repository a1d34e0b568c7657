//! Frozen weights in eight bits: rounding them to blocks of codes, and widening those again.

use super::fp8::Codec;
use super::isa::vectorized;
use super::parallel::{self, PIECE};
use super::{Target, Values};
use crate::Code;

/// The number that each byte stands for, before its block's scale.
pub fn numbers_of(code: Code) -> [f32; 256] {
    std::array::from_fn(|byte| match code {
        Code::Int8 => f32::from(byte as u8 as i8),
        Code::Fp8(format) => Codec::of(format).decode(byte as u8),
    })
}

/// Rounds whole blocks of `values` to the nearest codes. A block's scale is what `given_scale` says for its
/// number or, failing that, the one that makes its largest magnitude the largest code.
pub fn quantize(
    code: Code,
    values: &[f32],
    given_scale: impl Fn(usize) -> Option<f32> + Sync,
) -> Vec<f32> {
    assert!(values.len().is_multiple_of(Code::BLOCK));
    let codec = match code {
        Code::Int8 => None,
        Code::Fp8(format) => Some(Codec::of(format)),
    };
    let mut words = vec![0f32; Code::words(values.len())];
    let pieces = words.chunks_mut(Code::words(PIECE)).zip(values.chunks(PIECE)).enumerate();
    parallel::map(pieces, |(piece, (words, values))| {
        let blocks = words.chunks_mut(Code::words(Code::BLOCK)).zip(values.chunks(Code::BLOCK));
        vectorized(
            #[inline(always)]
            || {
                for ((words, values), block) in blocks.zip(piece * PIECE / Code::BLOCK..) {
                    // The bits of a NaN sort above all others, so it spoils the scale and is not hidden.
                    let largest = values.iter().fold(0, |most, x| x.abs().to_bits().max(most));
                    let own = f32::from_bits(largest) / codec.map_or(127., |codec| codec.largest);
                    words[0] = given_scale(block).unwrap_or(own);
                    let factor = if words[0].is_normal() { 1. / words[0] } else { 0. };
                    let pairs =
                        bytemuck::cast_slice_mut::<_, u8>(&mut words[1..]).iter_mut().zip(values);
                    match codec {
                        Some(codec) => {
                            pairs.for_each(|(byte, x)| *byte = codec.encode(x * factor, 1.))
                        }
                        None => pairs.for_each(|(byte, x)| {
                            *byte = (x * factor).round_ties_even() as i8 as u8
                        }),
                    }
                }
            },
        )
    });
    words
}

pub fn dequantize(code: Code, words: Values, mut out: Target) {
    let (numbers, words) = (numbers_of(code), words.floats());
    assert!(Code::words(out.len()) <= words.len());
    let lens = Vec::from_iter(parallel::cut(0..out.len(), PIECE).map(|piece| piece.len()));
    let pieces = lens.into_iter().map(|len| out.take_front(len));
    parallel::map(pieces.zip(words.chunks(Code::words(PIECE))), |(mut out, words)| {
        let blocks = parallel::cut(0..out.len(), Code::BLOCK);
        let mut values = [0.; Code::BLOCK];
        vectorized(
            #[inline(always)]
            || {
                for (block, words) in blocks.zip(words.chunks(Code::words(Code::BLOCK))) {
                    let bytes: &[u8] = bytemuck::cast_slice(&words[1..]);
                    for (value, byte) in values.iter_mut().zip(bytes) {
                        *value = numbers[usize::from(*byte)] * words[0];
                    }
                    out.write(block.start, &values[..block.len()]);
                }
            },
        )
    });
}
