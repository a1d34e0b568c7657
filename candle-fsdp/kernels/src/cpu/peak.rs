//! Arithmetic that touches no memory, which shows the most that a core can do.

use std::hint::black_box;

use super::isa::{Isa, Level, vectorized};

/// Does `rounds` of f32 multiply-adds on the calling thread, and returns how many that was.
pub fn multiply_adds(rounds: usize) -> usize {
    // Twelve registers hide the latency of two units; Arm's cores have up to four.
    vectorized(
        #[inline(always)]
        || match Isa::current().level() {
            Level::Portable if cfg!(target_arch = "aarch64") => chains::<96, true>(rounds),
            Level::Portable => chains::<48, false>(rounds),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => chains::<96, true>(rounds),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => chains::<192, true>(rounds),
        },
    )
}

#[inline(always)]
fn chains<const LANES: usize, const FUSED: bool>(rounds: usize) -> usize {
    let (mut lanes, factor, term) = black_box(([0f32; LANES], 0.5f32, 1.));
    for _ in 0..rounds {
        for lane in &mut lanes {
            // Without fusing, the compiler would move a product of the two constants out of the loop.
            *lane = if FUSED { factor.mul_add(term, *lane) } else { *lane * factor + term };
        }
    }
    black_box(lanes);
    rounds * LANES
}
