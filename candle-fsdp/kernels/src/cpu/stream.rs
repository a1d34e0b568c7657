//! Copying with non-temporal stores, which bypass the caches.
#![allow(unsafe_code)]

use std::ops::Range;

use super::parallel::cut;
use super::{Target, Values, ValuesMut};

/// The fewest bytes that bypass the caches. Fewer may still be in a cache when they are read.
const LONG: usize = 128 << 10;
/// How many elements are computed and then stored: so few that reading the next overlaps with storing these.
pub(crate) const STREAMED_STRIP: usize = 256;

impl Target<'_> {
    /// [`Target::copy_from`] for memory that is not read soon. An ordinary store first reads the line that
    /// it overwrites, which halves the rate and evicts what the computation is using.
    pub fn stream_from(mut self, source: Values) {
        assert_eq!(self.len(), source.len());
        // A cast that narrows is bound by its reads, and gains nothing.
        if !self.is_streamed() || self.float().size() < source.float().size() {
            return self.copy_from(source);
        }
        if self.float() == source.float() {
            return Streamed(self.into_bytes()).write(0, source.bytes());
        }
        self.stream_with(|strip, mut out| out.copy_from(source.slice(strip)));
    }

    /// Lets `fill` write each strip of a target that is not read soon.
    #[inline(always)]
    pub(crate) fn stream_with(mut self, mut fill: impl FnMut(Range<usize>, Target)) {
        let (float, strips) = (self.float(), cut(0..self.len(), STREAMED_STRIP));
        if !self.is_streamed() {
            for strip in strips {
                fill(strip.clone(), self.slice(strip));
            }
            return;
        }
        let (mut out, mut scratch) = (Streamed(self.into_bytes()), [0f32; STREAMED_STRIP]);
        for strip in strips {
            let start = strip.start * float.size();
            let bytes = &mut bytemuck::cast_slice_mut(&mut scratch)[..strip.len() * float.size()];
            fill(strip, Target::new(ValuesMut::from_bytes(float, bytes), false));
            out.write(start, bytes);
        }
    }

    #[inline(always)]
    fn is_streamed(&self) -> bool {
        cfg!(target_arch = "x86_64") && !self.add && self.len() * self.float().size() >= LONG
    }
}

/// Memory that gets non-temporal stores, at most one to each byte. Dropping it orders them before any later use.
struct Streamed<'a>(&'a mut [u8]);

impl Streamed<'_> {
    /// This store has only SSE's encoding, which is many times slower inside a function that uses AVX.
    #[cfg(target_arch = "x86_64")]
    #[inline(never)]
    fn write(&mut self, start: usize, source: &[u8]) {
        use std::arch::x86_64::{__m128i, _mm_stream_si128};

        let out = &mut self.0[start..start + source.len()];
        let (head, body, tail) = bytemuck::pod_align_to_mut::<u8, __m128i>(out);
        head.copy_from_slice(&source[..head.len()]);
        let (vectors, rest) = source[head.len()..].as_chunks::<16>();
        tail.copy_from_slice(rest);
        for (out, vector) in body.iter_mut().zip(vectors) {
            // SAFETY: SSE2 is part of x86-64, `out` is an aligned vector, and nothing uses it before the fence.
            unsafe { _mm_stream_si128(out, bytemuck::cast(*vector)) };
        }
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn write(&mut self, start: usize, source: &[u8]) {
        self.0[start..start + source.len()].copy_from_slice(source);
    }
}

#[cfg(target_arch = "x86_64")]
impl Drop for Streamed<'_> {
    fn drop(&mut self) {
        // SAFETY: SSE is part of x86-64.
        unsafe { std::arch::x86_64::_mm_sfence() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::noise;

    #[test]
    fn a_streamed_copy_is_exact_at_any_alignment() {
        let source = noise(LONG / 4 + 20, 1);
        for (from, to) in [(0, 0), (1, 0), (0, 3), (2, 1), (5, 6)] {
            let (len, mut out) = (LONG / 4 + from + to, vec![7.; source.len()]);
            Target::set(&mut out[to..][..len]).stream_from(Values::F32(&source[from..][..len]));
            assert!(out[to..][..len] == source[from..][..len]);
            assert!(out[..to].iter().chain(&out[to + len..]).all(|value| *value == 7.));
        }
    }

    #[test]
    fn a_streamed_cast_is_the_plain_one() {
        let source = noise(LONG / 2 + 21, 2);
        let narrow: Vec<_> = source.iter().map(|value| half::bf16::from_f32(*value)).collect();
        let mut wide = vec![f32::NAN; source.len() + 1];
        Target::set(&mut wide[1..]).stream_from(Values::Bf16(&narrow));
        assert!(
            wide[0].is_nan()
                && wide[1..].iter().zip(&narrow).all(|(got, want)| *got == want.to_f32())
        );
    }
}
