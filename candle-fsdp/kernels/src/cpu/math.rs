//! Scalar functions and row reductions, written so that the compiler vectorises them.

/// Independent accumulators in a reduction: enough to hide an addition's latency.
const LANES: usize = 32;

/// `e^x` to about one part in 10^7. The result is zero below -69, so that its products are never subnormal:
/// some CPUs are very slow on those.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
    const ROUND: f32 = 12_582_912.;
    const LN2_HIGH: f32 = 0.693_145_75;
    const LN2_LOW: f32 = 1.428_606_8e-6;
    let bounded = if x > 88. { 88. } else { x };
    let shifted = bounded.mul_add(std::f32::consts::LOG2_E, ROUND);
    let n = shifted - ROUND;
    let r = n.mul_add(-LN2_LOW, n.mul_add(-LN2_HIGH, bounded));
    let mut series = 1f32 / 5040.;
    for factor in [1. / 720., 1. / 120., 1. / 24., 1. / 6., 0.5, 1., 1.] {
        series = series.mul_add(r, factor);
    }
    let two_to_n = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -69. { 0. } else { series * two_to_n }
}

#[inline(always)]
pub(crate) fn sigmoid(x: f32) -> f32 {
    1. / (1. + exp(-x))
}

/// Near zero the usual quotient loses its digits, so a series takes over there.
#[inline(always)]
pub(crate) fn tanh(x: f32) -> f32 {
    let mut series = 62f32 / 2835.;
    for factor in [-17. / 315., 2. / 15., -1. / 3., 1.] {
        series = series.mul_add(x * x, factor);
    }
    let decay = exp(-2. * x.abs());
    if x.abs() < 0.3 { x * series } else { ((1. - decay) / (1. + decay)).copysign(x) }
}

/// A hash of consecutive numbers that passes for random. The GPU's kernels have the same.
#[inline(always)]
pub(crate) fn scrambled(bits: u32) -> u32 {
    let bits = (bits ^ bits >> 16).wrapping_mul(0x85eb_ca6b);
    let bits = (bits ^ bits >> 13).wrapping_mul(0xc2b2_ae35);
    bits ^ bits >> 16
}

/// The sum of `term(a[i], b[i])`.
#[inline(always)]
pub(crate) fn sum_of(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    let (a_blocks, a_rest) = a.as_chunks::<LANES>();
    let (b_blocks, b_rest) = b.as_chunks::<LANES>();
    let mut lanes = [0.; LANES];
    for (a, b) in a_blocks.iter().zip(b_blocks) {
        for lane in 0..LANES {
            lanes[lane] += term(a[lane], b[lane]);
        }
    }
    let rest: f32 = a_rest.iter().zip(b_rest).map(|(a, b)| term(*a, *b)).sum();
    fold_lanes(lanes, |a, b| a + b) + rest
}

#[inline(always)]
pub(crate) fn sum(row: &[f32]) -> f32 {
    sum_of(row, row, |value, _| value)
}

#[inline(always)]
pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    sum_of(a, b, |a, b| a * b)
}

#[inline(always)]
pub(crate) fn max(row: &[f32]) -> f32 {
    let larger = |a: f32, b: f32| if b > a { b } else { a };
    let (blocks, rest) = row.as_chunks::<LANES>();
    let mut lanes = [f32::NEG_INFINITY; LANES];
    for block in blocks {
        for lane in 0..LANES {
            lanes[lane] = larger(lanes[lane], block[lane]);
        }
    }
    rest.iter().copied().fold(fold_lanes(lanes, larger), larger)
}

#[inline(always)]
fn fold_lanes(lanes: [f32; LANES], join: impl Fn(f32, f32) -> f32) -> f32 {
    // Without this barrier the compiler shapes the loop that fills `lanes` after the last, narrow
    // steps of the fold.
    let lanes = std::hint::black_box(lanes);
    let eight: [f32; 8] = std::array::from_fn(|i| {
        join(join(lanes[i], lanes[i + 8]), join(lanes[i + 16], lanes[i + 24]))
    });
    let four: [f32; 4] = std::array::from_fn(|i| join(eight[i], eight[i + 4]));
    join(join(four[0], four[2]), join(four[1], four[3]))
}

/// Replaces each element by `exp(element - shift)` and returns their sum.
#[inline(always)]
pub(crate) fn exponentiate(row: &mut [f32], shift: f32) -> f32 {
    for value in row.iter_mut() {
        *value = exp(*value - shift);
    }
    sum(row)
}

#[inline(always)]
pub(crate) fn scale(row: &mut [f32], factor: f32) {
    for value in row {
        *value *= factor;
    }
}

#[inline(always)]
pub(crate) fn add_to(sums: &mut [f32], terms: &[f32]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum += term;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_accurate_and_keeps_nan() {
        for step in -68_000..87_000 {
            let x = step as f32 / 1000.;
            let error = f64::from(exp(x)) / f64::from(x).exp() - 1.;
            assert!(error.abs() < 2e-7, "exp({x}) is off by {error:e}");
        }
        assert_eq!(exp(f32::NEG_INFINITY), 0.);
        assert!(exp(f32::NAN).is_nan());
    }

    #[test]
    fn tanh_is_accurate_and_keeps_nan() {
        for x in (-50_000..50_000).map(|step| (step as f32 + 0.5) / 1000.) {
            let error = f64::from(tanh(x)) / f64::from(x).tanh() - 1.;
            assert!(error.abs() < 4e-7, "tanh({x}) is off by {error:e}");
        }
        assert!(tanh(f32::NAN).is_nan());
    }
}
