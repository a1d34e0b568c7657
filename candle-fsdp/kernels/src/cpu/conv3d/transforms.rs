//! Winograd's three transforms along one axis, of 16 channels at a time. `conv3d.cu` has the same.

use crate::Conv3d;
use crate::conv3d::{FAR, NEAR, SIDE, TILE};

pub(super) const LANES: usize = Conv3d::GROUP;
pub(super) type Lanes = [f32; LANES];

/// `factor · a + b`.
#[inline(always)]
pub(super) fn fma(factor: f32, a: Lanes, mut b: Lanes) -> Lanes {
    for lane in 0..LANES {
        b[lane] = factor.mul_add(a[lane], b[lane]);
    }
    b
}

#[inline(always)]
fn times(factor: f32, mut a: Lanes) -> Lanes {
    for value in &mut a {
        *value *= factor;
    }
    a
}

/// Up to 16 values, filled up with zeros.
#[inline(always)]
pub(super) fn load(values: &[f32]) -> Lanes {
    values.try_into().unwrap_or_else(|_| {
        let mut lanes = [0.; LANES];
        lanes[..values.len()].copy_from_slice(values);
        lanes
    })
}

/// Writes as many of the lanes as `out` has room for.
#[inline(always)]
pub(super) fn store(lanes: &Lanes, out: &mut [f32]) {
    match <&mut Lanes>::try_from(&mut *out) {
        Ok(out) => *out = *lanes,
        Err(_) => out.copy_from_slice(&lanes[..out.len()]),
    }
}

/// The points of six neighbouring inputs.
#[inline(always)]
pub(super) fn of_inputs(d: [&Lanes; SIDE]) -> [Lanes; SIDE] {
    let (near, far) = (NEAR * NEAR, FAR * FAR);
    let d = [*d[0], *d[1], *d[2], *d[3], *d[4], *d[5]];
    let (near_even, near_odd) = (fma(-far, d[2], d[4]), fma(-far, d[1], d[3]));
    let (far_even, far_odd) = (fma(-near, d[2], d[4]), fma(-near, d[1], d[3]));
    [
        fma(near * far, d[0], fma(-near - far, d[2], d[4])),
        fma(NEAR, near_odd, near_even),
        fma(-NEAR, near_odd, near_even),
        fma(FAR, far_odd, far_even),
        fma(-FAR, far_odd, far_even),
        fma(near * far, d[1], fma(-near - far, d[3], d[5])),
    ]
}

/// One point of three weights: the value there of the polynomial that has them as its coefficients.
#[inline(always)]
pub(super) fn of_weights(point: usize, [g0, g1, g2]: [&Lanes; 3]) -> Lanes {
    match point {
        0 => *g0,
        5 => *g2,
        _ => {
            let at = [NEAR, -NEAR, FAR, -FAR][point - 1];
            fma(at, *g1, fma(at * at, *g2, *g0))
        }
    }
}

/// Four outputs from the products at the points. The interpolation's divisors are here, and not with the
/// weights, whose transform is repeated more often.
#[inline(always)]
pub(super) fn to_outputs(m: [&Lanes; SIDE]) -> [Lanes; TILE] {
    let m = [*m[0], *m[1], *m[2], *m[3], *m[4], *m[5]];
    let (near, far) = (NEAR * NEAR, FAR * FAR);
    let (by_near, by_far) = (0.5 / (near * (near - far)), 0.5 / (far * (far - near)));
    let (near_even, near_odd) = (fma(1., m[2], m[1]), fma(-1., m[2], m[1]));
    let (far_even, far_odd) = (fma(1., m[4], m[3]), fma(-1., m[4], m[3]));
    [
        fma(by_near, near_even, fma(by_far, far_even, times(1. / (near * far), m[0]))),
        fma(by_near * NEAR, near_odd, times(by_far * FAR, far_odd)),
        fma(by_near * near, near_even, times(by_far * far, far_even)),
        fma(by_near * near * NEAR, near_odd, fma(by_far * far * FAR, far_odd, m[5])),
    ]
}
