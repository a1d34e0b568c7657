//! Conversions to and from fp8, on the calling thread. The conversions do not branch, so they are
//! vectorised.

use std::ops::Range;

use super::isa::vectorized;
use super::parallel::cut;
use super::values::STRIP;
use super::{Target, Values, math};
use crate::{Fp8Format, Fp8Run};

const MAGNITUDE: u32 = 0x7fff_ffff;
const INFINITY: u32 = 0x7f80_0000;
const NAN_CODE: u32 = 0x7f;
/// A block's magnitude is taken to be at least this, so that its scale has a finite inverse.
const TINY: f32 = 1e-30;

#[derive(Clone, Copy)]
pub(super) struct Codec {
    fraction_bits: u32,
    /// The difference between the exponent biases of f32 and of the format, shifted to an f32's exponent
    /// field.
    rebias: u32,
    largest_code: u32,
    infinity_code: u32,
    pub largest: f32,
    least_normal: f32,
    least: f32,
}

impl Codec {
    pub fn of(format: Fp8Format) -> Self {
        let (bias, largest_code, infinity_code, largest) = match format {
            Fp8Format::E4m3 => (7, 0x7e, NAN_CODE, 448.),
            Fp8Format::E5m2 => (15, 0x7b, 0x7c, 57_344.),
        };
        let (fraction_bits, rebias) = (format.fraction_bits(), (127 - bias) << 23);
        let least_normal = f32::from_bits(rebias + (1 << 23));
        let least = least_normal / (1 << fraction_bits) as f32;
        Self { fraction_bits, rebias, largest_code, infinity_code, largest, least_normal, least }
    }

    #[inline(always)]
    fn scale(self, magnitude: f32) -> f32 {
        magnitude.max(TINY) / self.largest
    }

    /// Rounds `value * factor` to the nearest fp8 number, with ties to even.
    #[inline(always)]
    pub fn encode(self, value: f32, factor: f32) -> u8 {
        let (given, dropped) = (value.to_bits() & MAGNITUDE, 23 - self.fraction_bits);
        let scaled = value.abs() * factor;
        let scaled = if scaled < self.largest { scaled } else { self.largest };
        let bits = scaled.to_bits();
        let rounded = bits.wrapping_add((1 << (dropped - 1)) - 1 + ((bits >> dropped) & 1));
        let normal = rounded.wrapping_sub(self.rebias) >> dropped;
        // The last bit of this number is worth `least`, so the addition does the rounding.
        let ruler = self.least * (1 << 23) as f32;
        let subnormal = (scaled + ruler).to_bits().wrapping_sub(ruler.to_bits());
        let code = if scaled < self.least_normal { subnormal } else { normal };
        let code = if given == INFINITY { self.infinity_code } else { code };
        let code = if given as i32 > INFINITY as i32 { NAN_CODE } else { code };
        (code | (value.to_bits() >> 24 & 0x80)) as u8
    }

    #[inline(always)]
    pub fn decode(self, byte: u8) -> f32 {
        let (code, sign) = (i32::from(byte) & 0x7f, (u32::from(byte) & 0x80) << 24);
        let normal = ((code as u32) << (23 - self.fraction_bits)).wrapping_add(self.rebias);
        let subnormal = (code as f32 * self.least).to_bits();
        let bits = if code < 1 << self.fraction_bits { subnormal } else { normal };
        let bits = if code > self.largest_code as i32 { INFINITY } else { bits };
        let is_nan = (code > self.infinity_code as i32) | (code == NAN_CODE as i32);
        f32::from_bits(if is_nan { f32::NAN.to_bits() } else { bits } | sign)
    }
}

/// The largest finite magnitude, as its bits. Those bits sort as the magnitudes do.
#[inline(always)]
fn largest_finite(values: &[f32]) -> i32 {
    let mut largest = 0;
    for value in values {
        let bits = (value.to_bits() & MAGNITUDE) as i32;
        largest = largest.max(if bits < INFINITY as i32 { bits } else { 0 });
    }
    largest
}

pub fn fp8_encode(run: Fp8Run, unread: Option<usize>, x: Values, words: Target) {
    let (codec, words, mut widened) = (Codec::of(run.format), words.into_floats(), [0.; STRIP]);
    assert!(words.len() % run.words() == 0 && x.len() <= words.len() / run.words() * run.len);
    let parts = words.chunks_exact_mut(run.words()).enumerate();
    for (part, words) in parts.filter(|(part, _)| Some(*part) != unread) {
        let x = x.slice(x.len().min(part * run.len)..x.len().min((part + 1) * run.len));
        let (magnitudes, codes) = words.split_at_mut(run.blocks());
        let codes: &mut [u8] = bytemuck::cast_slice_mut(codes);
        magnitudes.fill(0.);
        codes[x.len()..].fill(0);
        vectorized(
            #[inline(always)]
            || {
                for (block, magnitude) in cut(0..x.len(), run.block).zip(magnitudes) {
                    let mut bits = 0;
                    for strip in cut(block.clone(), STRIP) {
                        let values = x.load(strip.start, &mut widened[..strip.len()]);
                        bits = bits.max(largest_finite(values));
                    }
                    *magnitude = f32::from_bits(bits as u32);
                    let factor = 1. / codec.scale(*magnitude);
                    for strip in cut(block, STRIP) {
                        let values = x.load(strip.start, &mut widened[..strip.len()]);
                        for (code, value) in codes[strip].iter_mut().zip(values) {
                            *code = codec.encode(*value, factor);
                        }
                    }
                }
            },
        );
    }
}

/// Decodes elements `range` of the run in `words`.
#[inline(always)]
fn decode(run: Fp8Run, codec: Codec, words: &[f32], range: Range<usize>, out: &mut [f32]) {
    let (magnitudes, codes) = words.split_at(run.blocks());
    let codes: &[u8] = bytemuck::cast_slice(codes);
    let (mut block, mut at) = (range.start / run.block, range.start);
    while at < range.end {
        let (scale, end) = (codec.scale(magnitudes[block]), range.end.min((block + 1) * run.block));
        for (out, code) in out[at - range.start..].iter_mut().zip(&codes[at..end]) {
            *out = codec.decode(*code) * scale;
        }
        (block, at) = (block + 1, end);
    }
}

pub fn fp8_decode(run: Fp8Run, words: Values, mut out: Target) {
    let (codec, words, mut values) = (Codec::of(run.format), words.floats(), [0.; STRIP]);
    assert!(out.len() <= words.len() / run.words() * run.len);
    vectorized(
        #[inline(always)]
        || {
            for (part, words) in cut(0..out.len(), run.len).zip(words.chunks(run.words())) {
                for strip in cut(0..part.len(), STRIP) {
                    let values = &mut values[..strip.len()];
                    decode(run, codec, words, strip.clone(), values);
                    out.write(part.start + strip.start, values);
                }
            }
        },
    )
}

pub fn fp8_sum(run: Fp8Run, own: usize, words: Values, exact: Values, mut out: Target) {
    let (codec, words) = (Codec::of(run.format), words.floats());
    assert!(out.len() == run.len && words.len() % run.words() == 0);
    let (mut sums, mut values) = ([0.; STRIP], [0.; STRIP]);
    vectorized(
        #[inline(always)]
        || {
            for strip in cut(0..run.len, STRIP) {
                let (sums, values) = (&mut sums[..strip.len()], &mut values[..strip.len()]);
                sums.fill(0.);
                for (part, words) in words.chunks(run.words()).enumerate() {
                    if part != own {
                        decode(run, codec, words, strip.clone(), values);
                        math::add_to(sums, values);
                    } else if exact.len() > strip.start {
                        let len = exact.len().min(strip.end) - strip.start;
                        math::add_to(sums, exact.load(strip.start, &mut values[..len]));
                    }
                }
                out.write(strip.start, sums);
            }
        },
    )
}

#[cfg(test)]
mod tests {
    use candle_core::{DType, Device, Tensor};
    use half::f16;

    use super::*;

    fn same(a: f32, b: f32) -> bool {
        a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan()
    }

    /// Every finite number of the format, every tie between two, and the f32s on each side of those.
    fn awkward_values(codec: Codec) -> Vec<f32> {
        let number = |code: u32| codec.decode(code.min(codec.largest_code) as u8);
        let points = (0..=codec.largest_code)
            .flat_map(|code| [number(code), (number(code) + number(code + 1)) / 2.]);
        let around = points.flat_map(|point| [point.next_down(), point, point.next_up()]);
        around.flat_map(|value| [value, -value]).collect()
    }

    #[test]
    fn e4m3_is_candles() -> candle_core::Result<()> {
        let (codec, bytes) = (Codec::of(Fp8Format::E4m3), Vec::from_iter(0..=255));
        let widened = |tensor: Tensor| tensor.to_dtype(DType::F32)?.to_vec1::<f32>();
        let numbers = Tensor::from_raw_buffer(&bytes, DType::F8E4M3, &[256], &Device::Cpu)?;
        for (byte, want) in bytes.into_iter().zip(widened(numbers)?) {
            assert!(same(codec.decode(byte), want), "{byte:#x} is {want}");
        }
        let values = awkward_values(codec);
        let rounded = Tensor::new(&values[..], &Device::Cpu)?.to_dtype(DType::F8E4M3)?;
        for (value, want) in values.into_iter().zip(widened(rounded)?) {
            assert!(same(codec.decode(codec.encode(value, 1.)), want), "{value:e} is {want:e}");
        }
        Ok(())
    }

    #[test]
    fn e5m2_is_the_nearest_upper_half_of_an_f16() {
        let codec = Codec::of(Fp8Format::E5m2);
        let number = |byte: u8| f16::from_bits(u16::from(byte) << 8).to_f32();
        assert!((0..=255).all(|byte| same(codec.decode(byte), number(byte))));
        for value in awkward_values(codec) {
            let distance = |code: &u8| (f64::from(number(*code)) - f64::from(value.abs())).abs();
            let nearest = (0..0x7c)
                .min_by(|a, b| distance(a).total_cmp(&distance(b)).then((a % 2).cmp(&(b % 2))));
            let want = number(nearest.unwrap()).copysign(value);
            assert!(same(number(codec.encode(value, 1.)), want), "{value:e} is {want:e}");
        }
    }
}
