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

/// The CPU's matrix unit: the instructions that multiply two bf16 matrices without widening them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub(crate) enum Bf16Unit {
    /// AVX-512 BF16.
    Dots,
    /// AMX.
    Tiles,
}

/// An instruction set that this CPU has. Holding one is the proof that its code may run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(Level, Option<Bf16Unit>);

const SETTING: &str = "CANDLE_FSDP_ISA";

/// The instruction sets by name. Each needs all that the ones before it need.
const KNOWN: &[(&str, Isa)] = &[
    ("portable", Isa(Level::Portable, None)),
    #[cfg(target_arch = "x86_64")]
    ("avx2", Isa(Level::Avx2, None)),
    #[cfg(target_arch = "x86_64")]
    ("avx512", Isa(Level::Avx512, None)),
    #[cfg(target_arch = "x86_64")]
    ("avx512-bf16", Isa(Level::Avx512, Some(Bf16Unit::Dots))),
    #[cfg(target_arch = "x86_64")]
    ("amx", Isa(Level::Avx512, Some(Bf16Unit::Tiles))),
];

impl Isa {
    /// Every instruction set that this CPU can run, oldest first. It asks Linux for AMX.
    pub fn supported() -> Vec<Self> {
        Self::known().take_while(|isa| isa.enable()).collect()
    }

    /// The set that kernels use: the one that `CANDLE_FSDP_ISA` names, or else the default.
    pub fn current() -> Self {
        static CURRENT: OnceLock<Isa> = OnceLock::new();
        *CURRENT.get_or_init(|| Self::from_env().unwrap_or_else(|_| Self::by_default()))
    }

    /// As [`Self::current`], but a setting that cannot be followed is an error.
    pub fn from_env() -> Result<Self, String> {
        Self::named(&std::env::var_os(SETTING).unwrap_or_default().to_string_lossy())
    }

    fn named(name: &str) -> Result<Self, String> {
        if name.is_empty() {
            return Ok(Self::by_default());
        }
        Self::known().take_while(|isa| isa.enable()).find(|isa| isa.name() == name).ok_or_else(
            || {
                let names: Vec<_> = Self::supported().into_iter().map(Self::name).collect();
                format!("{SETTING} is {name:?}, but this machine can run only {}", names.join(", "))
            },
        )
    }

    fn by_default() -> Self {
        let is_proven = |isa: &Self| match isa.1 {
            None => true,
            // On Intel's CPUs these instructions have not been timed, and may be slower than widening.
            Some(Bf16Unit::Dots) => is_amd(),
            // The AMX path has not run on a real CPU.
            Some(Bf16Unit::Tiles) => false,
        };
        Self::known().take_while(|isa| is_proven(isa) && isa.enable()).last().unwrap_or(KNOWN[0].1)
    }

    fn known() -> impl Iterator<Item = Self> {
        KNOWN.iter().map(|(_, isa)| *isa)
    }

    /// Whether this process may use what this set adds to the one before it.
    fn enable(self) -> bool {
        match self {
            Self(Level::Portable, _) => true,
            #[cfg(target_arch = "x86_64")]
            Self(Level::Avx2, _) => {
                is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")
            }
            #[cfg(target_arch = "x86_64")]
            Self(Level::Avx512, unit) => match unit {
                None => is_x86_feature_detected!("avx512f"),
                Some(Bf16Unit::Dots) => {
                    is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512bf16")
                }
                Some(Bf16Unit::Tiles) => super::bf16::enable_amx(),
            },
        }
    }

    /// The name, as `CANDLE_FSDP_ISA` spells it.
    pub fn name(self) -> &'static str {
        KNOWN.iter().find(|(_, isa)| *isa == self).map_or("", |(name, _)| name)
    }

    pub(crate) fn level(self) -> Level {
        self.0
    }

    #[cfg(target_arch = "x86_64")]
    pub(crate) fn bf16_unit(self) -> Option<Bf16Unit> {
        self.1
    }
}

#[cfg(target_arch = "x86_64")]
fn is_amd() -> bool {
    // SAFETY: every x86-64 CPU has CPUID. Newer compilers know that.
    #[allow(unused_unsafe)]
    let vendor = unsafe { std::arch::x86_64::__cpuid(0) };
    bytemuck::bytes_of(&[vendor.ebx, vendor.edx, vendor.ecx]) == b"AuthenticAMD"
}

#[cfg(not(target_arch = "x86_64"))]
fn is_amd() -> bool {
    false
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

/// Prefetches the cache line at `address`, which need not be valid.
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_is_chosen_by_name_and_a_bf16_unit_by_default_only_on_amd() {
        let supported = Isa::supported();
        for isa in Isa::known() {
            assert_eq!(Isa::named(isa.name()).ok(), supported.contains(&isa).then_some(isa));
        }
        let newest = supported[supported.len() - 1];
        let on_amd = std::fs::read_to_string("/proc/cpuinfo").unwrap().contains("AuthenticAMD");
        let unit = (on_amd && newest.1.is_some()).then_some(Bf16Unit::Dots);
        assert_eq!(Isa::named(""), Ok(Isa(newest.0, unit)));
        let error = Isa::named("sse").unwrap_err();
        assert!(error.contains("is \"sse\"") && error.ends_with(newest.name()), "{error}");
    }
}
