//! The choice of instruction set, made once at run time.
#![allow(unsafe_code)]

use std::sync::OnceLock;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Level {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

/// An instruction set that this CPU has. Holding one is the proof that its code may run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(Level);

impl Isa {
    /// Every instruction set that this CPU can run, slowest first.
    pub fn supported() -> Vec<Self> {
        #[allow(unused_mut)]
        let mut sets = vec![Self(Level::Portable)];
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            sets.push(Self(Level::Avx2));
            if is_x86_feature_detected!("avx512f") {
                sets.push(Self(Level::Avx512));
            }
        }
        sets
    }

    /// The set that kernels use: the one that `CANDLE_FSDP_ISA` names, or else the fastest.
    pub fn current() -> Self {
        static CURRENT: OnceLock<Isa> = OnceLock::new();
        *CURRENT.get_or_init(|| {
            let asked = std::env::var("CANDLE_FSDP_ISA").unwrap_or_default();
            let sets = Self::supported();
            let named = sets.iter().find(|isa| isa.name() == asked);
            *named.unwrap_or(&sets[sets.len() - 1])
        })
    }

    /// `portable`, `avx2` or `avx512`.
    pub fn name(self) -> &'static str {
        match self.0 {
            Level::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => "avx2",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => "avx512",
        }
    }

    pub(crate) fn level(self) -> Level {
        self.0
    }
}

/// Compiles `body` once for each instruction set and runs the right copy. The body, and what it
/// calls, must be `#[inline(always)]`, or it is compiled only for the baseline.
#[inline(always)]
pub(crate) fn vectorized<R>(body: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx2,fma")]
        fn avx2<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "avx512f")]
        fn avx512<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        match Isa::current().0 {
            // SAFETY: an `Isa` of this level exists only where AVX2 and FMA were detected.
            Level::Avx2 => return unsafe { avx2(body) },
            // SAFETY: an `Isa` of this level exists only where AVX-512F was detected.
            Level::Avx512 => return unsafe { avx512(body) },
            Level::Portable => {}
        }
    }
    body()
}

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
