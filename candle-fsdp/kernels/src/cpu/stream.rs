//! Copying with non-temporal stores, which bypass the caches.
#![allow(unsafe_code)]

use super::{Target, Values};

/// The shortest copy that bypasses the caches. A shorter one may still be in a cache when it is read.
const LONG: usize = 128 << 10;

impl Target<'_> {
    /// [`Target::copy_from`] for memory that is not read soon. An ordinary store first reads the line that
    /// it overwrites, which halves the rate and evicts what the computation is using.
    pub fn stream_from(mut self, source: Values) {
        if self.add || self.float() != source.float() || source.bytes().len() < LONG {
            return self.copy_from(source);
        }
        stream(source.bytes(), self.into_bytes());
    }
}

#[cfg(target_arch = "x86_64")]
fn stream(source: &[u8], out: &mut [u8]) {
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};

    assert_eq!(source.len(), out.len());
    let (head, body, tail) = bytemuck::pod_align_to_mut::<u8, __m128i>(out);
    head.copy_from_slice(&source[..head.len()]);
    let (vectors, rest) = source[head.len()..].as_chunks::<16>();
    tail.copy_from_slice(rest);
    // SAFETY: SSE2 is part of x86-64, each store is to an aligned vector of `out`, and the fence comes
    // before any other use of those.
    unsafe {
        for (out, vector) in body.iter_mut().zip(vectors) {
            _mm_stream_si128(out, bytemuck::cast(*vector));
        }
        _mm_sfence();
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn stream(source: &[u8], out: &mut [u8]) {
    out.copy_from_slice(source);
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
}
