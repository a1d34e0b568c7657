//! Transposing eight rows at a time in registers.
#![allow(unsafe_code)]

use crate::cpu::Isa;

pub(super) const SIDE: usize = 8;

/// `out[k * stride + i] = rows[i][k]`, for rows of one length.
#[inline(always)]
pub(super) fn transpose_rows(isa: Isa, rows: &[&[f32]], out: &mut [f32], stride: usize) {
    let done = match (isa.level(), <&[&[f32]; SIDE]>::try_from(rows)) {
        #[cfg(target_arch = "x86_64")]
        (crate::cpu::isa::Level::Avx2 | crate::cpu::isa::Level::Avx512, Ok(rows)) => {
            // SAFETY: both of these instruction sets include AVX2.
            unsafe { whole_squares(rows, out, stride) }
        }
        _ => 0,
    };
    for (i, row) in rows.iter().enumerate() {
        for (k, value) in row.iter().enumerate().skip(done) {
            out[k * stride + i] = *value;
        }
    }
}

/// Returns how many elements of each row it has moved.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn whole_squares(rows: &[&[f32]; SIDE], out: &mut [f32], stride: usize) -> usize {
    use std::arch::x86_64::*;

    let len = rows[0].len() / SIDE * SIDE;
    assert!(rows.iter().all(|row| row.len() >= len));
    assert!(len == 0 || (len - 1) * stride + SIDE <= out.len());
    for k in (0..len).step_by(4) {
        // SAFETY: the assertions above cover elements `k..k + 4` of each row and their places.
        unsafe {
            // Rows `i` and `i + 4` share a register, which leaves two 4 x 4 transposes.
            let pair =
                |i: usize| _mm256_loadu2_m128(rows[i + 4].as_ptr().add(k), rows[i].as_ptr().add(k));
            let (r0, r1, r2, r3) = (pair(0), pair(1), pair(2), pair(3));
            let (low01, high01) = (_mm256_unpacklo_ps(r0, r1), _mm256_unpackhi_ps(r0, r1));
            let (low23, high23) = (_mm256_unpacklo_ps(r2, r3), _mm256_unpackhi_ps(r2, r3));
            let to = out.as_mut_ptr().add(k * stride);
            _mm256_storeu_ps(to, _mm256_shuffle_ps::<0x44>(low01, low23));
            _mm256_storeu_ps(to.add(stride), _mm256_shuffle_ps::<0xee>(low01, low23));
            _mm256_storeu_ps(to.add(2 * stride), _mm256_shuffle_ps::<0x44>(high01, high23));
            _mm256_storeu_ps(to.add(3 * stride), _mm256_shuffle_ps::<0xee>(high01, high23));
        }
    }
    len
}
