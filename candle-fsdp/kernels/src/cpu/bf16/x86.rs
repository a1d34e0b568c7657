//! The AVX-512 and AMX instructions. AMX is written in assembly, as its intrinsics are not stable.
#![allow(unsafe_code)]

use std::arch::asm;
use std::arch::x86_64::*;
use std::marker::PhantomData;
use std::mem::transmute;

use super::tile::{ByDots, ByTiles, Tiles, Vectors};
use super::{Job, LANES, Line, Machine, SIDE, Square};
use crate::cpu::isa::{Bf16Unit, Isa};

impl Machine for Isa {
    fn run<J: Job>(self, job: J) -> J::Output {
        #[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
        fn by_dots<J: Job>(job: J) -> J::Output {
            job.run(Avx512(()), &mut ByDots(Avx512(())))
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
        fn by_tiles<J: Job>(amx: Amx, job: J) -> J::Output {
            job.run(Avx512(()), &mut ByTiles(amx))
        }
        match self.bf16_unit().expect("the set has a bf16 unit") {
            // SAFETY: an `Isa` with a matrix unit exists only where those three features were detected.
            Bf16Unit::Dots => unsafe { by_dots(job) },
            // SAFETY: the same, and with this unit only once `enable_amx` has succeeded. No job runs another.
            Bf16Unit::Tiles => unsafe { by_tiles(Amx::configure(), job) },
        }
    }
}

/// Proof that the CPU has AVX-512 F, BW and BF16. It is made only in functions that have those features.
#[derive(Clone, Copy)]
struct Avx512(());

macro_rules! of_floats {
    ($($name:ident: $intrinsic:ident),*) => {$(
        #[inline(always)]
        fn $name(self, a: __m512i, b: __m512i) -> __m512i {
            // SAFETY: `self` proves the feature.
            unsafe { _mm512_castps_si512($intrinsic(_mm512_castsi512_ps(a), _mm512_castsi512_ps(b))) }
        }
    )*};
}

impl Vectors for Avx512 {
    type Register = __m512i;

    #[inline(always)]
    fn splat(self, lane: u32) -> __m512i {
        // SAFETY: `self` proves the feature.
        unsafe { _mm512_set1_epi32(lane.cast_signed()) }
    }

    #[inline(always)]
    fn load(self, from: &Line) -> __m512i {
        // SAFETY: `self` proves the feature, and a line is as long as a register.
        unsafe { _mm512_loadu_si512(from.as_ptr().cast()) }
    }

    #[inline(always)]
    fn store(self, register: __m512i, to: &mut Line) {
        // SAFETY: `self` proves the feature, and a line is as long as a register.
        unsafe { _mm512_storeu_si512(to.as_mut_ptr().cast(), register) }
    }

    #[inline(always)]
    fn pairs(self, even: &[u16; LANES], odd: &[u16; LANES]) -> __m512i {
        // SAFETY: `self` proves the features, and each array is half as long as a register.
        unsafe {
            let even = _mm512_cvtepu16_epi32(_mm256_loadu_si256(even.as_ptr().cast()));
            let odd = _mm512_cvtepu16_epi32(_mm256_loadu_si256(odd.as_ptr().cast()));
            _mm512_or_si512(even, _mm512_slli_epi32::<16>(odd))
        }
    }

    #[inline(always)]
    fn zip(self, a: __m512i, b: __m512i) -> [__m512i; 2] {
        let low = self.load(&[0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23]);
        let high = self.load(&[8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31]);
        // SAFETY: `self` proves the feature.
        unsafe { [_mm512_permutex2var_epi32(a, low, b), _mm512_permutex2var_epi32(a, high, b)] }
    }

    #[inline(always)]
    fn dot(self, sum: __m512i, a: __m512i, b: __m512i) -> __m512i {
        // SAFETY: `self` proves the features, and any bits are valid pairs.
        unsafe {
            let [a, b] = transmute::<[__m512i; 2], [__m512bh; 2]>([a, b]);
            _mm512_castps_si512(_mm512_dpbf16_ps(_mm512_castsi512_ps(sum), a, b))
        }
    }

    #[inline(always)]
    fn round(self, a: __m512i, b: __m512i) -> __m512i {
        // SAFETY: `self` proves the features, and any bits are valid lanes.
        unsafe { transmute(_mm512_cvtne2ps_pbh(_mm512_castsi512_ps(b), _mm512_castsi512_ps(a))) }
    }

    #[inline(always)]
    fn zip_halves(self, a: __m512i, b: __m512i) -> [__m512i; 2] {
        const fn places(start: usize) -> Line {
            let (mut places, mut lane) = ([0; LANES], 0);
            while lane < LANES {
                places[lane] = ((start + lane) | (SIDE + start + lane) << 16) as u32;
                lane += 1;
            }
            places
        }
        let (low, high) = (self.load(&const { places(0) }), self.load(&const { places(LANES) }));
        // SAFETY: `self` proves the feature.
        unsafe { [_mm512_permutex2var_epi16(a, low, b), _mm512_permutex2var_epi16(a, high, b)] }
    }

    #[inline(always)]
    fn select(self, lanes: u16, a: __m512i, b: __m512i) -> __m512i {
        // SAFETY: `self` proves the feature.
        unsafe { _mm512_mask_blend_epi32(lanes, b, a) }
    }

    of_floats!(add: _mm512_add_ps, subtract: _mm512_sub_ps, multiply: _mm512_mul_ps, max: _mm512_max_ps);

    #[inline(always)]
    fn exp(self, x: __m512i) -> __m512i {
        /// The coefficients of a polynomial for `2^f` between 0 and 1, from the highest power down to the
        /// first.
        const SERIES: [f32; 4] = [0.013_426_785, 0.052_242_313, 0.241_280_29, 0.693_044_84];
        // SAFETY: `self` proves the feature.
        unsafe {
            let x = _mm512_castsi512_ps(x);
            let kept = _mm512_cmp_ps_mask::<_CMP_NLT_UQ>(x, _mm512_set1_ps(-69.));
            let power = _mm512_mul_ps(x, _mm512_set1_ps(std::f32::consts::LOG2_E));
            let floor =
                _mm512_roundscale_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(power);
            let fraction = _mm512_sub_ps(power, floor);
            let mut series = _mm512_set1_ps(SERIES[0]);
            for factor in [SERIES[1], SERIES[2], SERIES[3], 1.] {
                series = _mm512_fmadd_ps(series, fraction, _mm512_set1_ps(factor));
            }
            _mm512_castps_si512(_mm512_maskz_scalef_ps(kept, series, floor))
        }
    }
}

/// Whether the CPU has AMX for bf16, and Linux lets this process use it. Without that permission, which
/// holds for all threads, the first tile instruction is an illegal one.
pub(crate) fn enable_amx() -> bool {
    const AMX_BF16_AND_TILE: u32 = 1 << 22 | 1 << 24;
    const ARCH_PRCTL: isize = 158;
    const ARCH_REQ_XCOMP_PERM: usize = 0x1023;
    const XFEATURE_XTILEDATA: usize = 18;
    // SAFETY: every x86-64 CPU has CPUID. Newer compilers know that.
    #[allow(unused_unsafe)]
    let features = unsafe { __cpuid_count(7, 0) }.edx;
    if !cfg!(target_os = "linux") || features & AMX_BF16_AND_TILE != AMX_BF16_AND_TILE {
        return false;
    }
    let status: isize;
    // SAFETY: this system call takes no pointer, and changes only the registers that are named.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") ARCH_PRCTL => status,
            in("rdi") ARCH_REQ_XCOMP_PERM,
            in("rsi") XFEATURE_XTILEDATA,
            lateout("rcx") _,
            lateout("r11") _,
            options(nostack),
        );
    }
    status == 0
}

/// This thread's tile registers, each set up as a [`Square`]. The compiler never uses them, so they
/// keep their contents from one `asm!` to the next.
struct Amx(PhantomData<*const ()>);

/// The operand of `ldtilecfg`.
#[repr(C, align(64))]
struct TileConfig {
    palette: u8,
    start_row_and_reserved: [u8; 15],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

impl Amx {
    /// Needs [`enable_amx`] to have succeeded, and no other `Amx` on this thread.
    unsafe fn configure() -> Self {
        let mut config = TileConfig {
            palette: 1,
            start_row_and_reserved: [0; 15],
            row_bytes: [0; 16],
            rows: [0; 16],
        };
        config.row_bytes[..8].fill(size_of::<Line>() as u16);
        config.rows[..8].fill(LANES as u8);
        // SAFETY: the caller has AMX, and these are the largest shapes that palette 1 allows.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &config, options(nostack, readonly)) };
        Self(PhantomData)
    }
}

impl Drop for Amx {
    /// Releases the registers, since registers in use add 8 KiB to every switch of threads.
    fn drop(&mut self) {
        // SAFETY: `self` proves AMX, and was the registers' only user.
        unsafe { asm!("tilerelease", options(nostack, nomem)) };
    }
}

impl Tiles for Amx {
    #[inline(always)]
    fn zero<const TO: usize>(&mut self) {
        // SAFETY: `self` proves that the registers are set up.
        unsafe { asm!("tilezero tmm{}", const TO, options(nostack, nomem)) };
    }

    #[inline(always)]
    fn load<const TO: usize>(&mut self, from: &Square) {
        // SAFETY: the register is set up to read just a square.
        unsafe {
            asm!("tileloadd tmm{}, [{} + {} * 1]", const TO, in(reg) from, in(reg) size_of::<Line>(), options(nostack, readonly));
        }
    }

    #[inline(always)]
    fn stream<const TO: usize>(&mut self, from: &Square) {
        // SAFETY: the register is set up to read just a square.
        unsafe {
            asm!("tileloaddt1 tmm{}, [{} + {} * 1]", const TO, in(reg) from, in(reg) size_of::<Line>(), options(nostack, readonly));
        }
    }

    #[inline(always)]
    fn store<const FROM: usize>(&mut self, to: &mut Square) {
        // SAFETY: the register is set up to write just a square, for which any bits are valid.
        unsafe {
            asm!("tilestored [{} + {} * 1], tmm{}", in(reg) to, in(reg) size_of::<Line>(), const FROM, options(nostack));
        }
    }

    #[inline(always)]
    fn dot<const SUM: usize, const A: usize, const B: usize>(&mut self) {
        const { assert!(SUM != A && SUM != B && A != B) };
        // SAFETY: the three registers differ, and are set up with shapes that fit each other.
        unsafe {
            asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const SUM, const A, const B, options(nostack, nomem));
        }
    }

    #[inline(always)]
    fn prefetch(&self, line: *const Line) {
        // SAFETY: a prefetch never faults, and SSE is part of x86-64.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(line.cast()) };
    }
}
