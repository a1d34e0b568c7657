//! Activations, gates and sums, element by element.

use crate::cpu::isa::vectorized;
use crate::cpu::math::{self, sigmoid};
use crate::cpu::parallel::{self, PIECE, cut};
use crate::cpu::values::STRIP;
use crate::cpu::{Rows, Target, Values};

/// The `len` elements of each input from `start`. f32 is read in place, so that memory traffic overlaps with the
/// arithmetic, and other dtypes through `widened`.
#[inline(always)]
fn load_strips<'a, const N: usize>(
    inputs: [Values<'a>; N],
    (start, len): (usize, usize),
    widened: &'a mut [[f32; STRIP]; N],
) -> [&'a [f32]; N] {
    let mut strips = [&[][..]; N];
    for ((values, input), widened) in strips.iter_mut().zip(inputs).zip(widened) {
        *values = &input.load(start, &mut widened[..len])[..len];
    }
    strips
}

/// `out[i] = f([input[i] for input in inputs])`.
#[inline(always)]
fn zip<const N: usize>(inputs: [Values; N], mut out: Target, f: impl Fn([f32; N]) -> f32 + Sync) {
    assert!(inputs.iter().all(|input| input.len() == out.len()));
    let pieces = cut(0..out.len(), PIECE).map(|piece| (out.take_front(piece.len()), piece));
    parallel::map(pieces, |(mut out, piece)| {
        let (mut widened, mut results) = ([[0.; STRIP]; N], [0.; STRIP]);
        vectorized(
            #[inline(always)]
            || {
                for strip in cut(piece.clone(), STRIP) {
                    let len = strip.len().min(STRIP);
                    let strips = load_strips(inputs, (strip.start, len), &mut widened);
                    out.write_with(
                        strip.start - piece.start,
                        &mut results[..len],
                        #[inline(always)]
                        |results| {
                            for (at, result) in results[..len].iter_mut().enumerate() {
                                *result = f(std::array::from_fn(|input| strips[input][at]));
                            }
                        },
                    );
                }
            },
        )
    });
}

/// `(gradient[i], [other[i] for other in others]) = f([input[i] for input in inputs], gradient[i])`.
#[inline(always)]
fn zip_in_place<const N: usize, const M: usize>(
    inputs: [Values; N],
    mut gradient: Target,
    mut others: [Target; M],
    f: impl Fn([f32; N], f32) -> (f32, [f32; M]) + Sync,
) {
    let len = gradient.len();
    assert!(inputs.iter().all(|input| input.len() == len));
    assert!(others.iter().all(|other| other.len() == len));
    let pieces = cut(0..len, PIECE).map(|piece| {
        let others = others.each_mut().map(|other| other.take_front(piece.len()));
        (gradient.take_front(piece.len()), others, piece)
    });
    parallel::map(pieces, |(mut gradient, mut others, piece)| {
        let (mut widened, mut wide_gradient) = ([[0.; STRIP]; N], [0.; STRIP]);
        let mut results = [[0.; STRIP]; M];
        vectorized(
            #[inline(always)]
            || {
                for strip in cut(piece.clone(), STRIP) {
                    let (start, len) = (strip.start - piece.start, strip.len().min(STRIP));
                    let strips = load_strips(inputs, (strip.start, len), &mut widened);
                    gradient.update_with(
                        start,
                        &mut wide_gradient[..len],
                        #[inline(always)]
                        |gradients| {
                            for (at, gradient) in gradients[..len].iter_mut().enumerate() {
                                let rest;
                                (*gradient, rest) =
                                    f(std::array::from_fn(|input| strips[input][at]), *gradient);
                                for other in 0..M {
                                    results[other][at] = rest[other];
                                }
                            }
                        },
                    );
                    for (other, results) in others.iter_mut().zip(&results) {
                        other.write(start, &results[..len]);
                    }
                }
            },
        )
    });
}

/// [`Target::copy_from`] on every thread.
pub fn copy(x: Values, mut out: Target) {
    /// A copy of this many bytes would not stay in the caches.
    const UNCACHED: usize = 32 << 20;
    assert_eq!(x.len(), out.len());
    let streams = out.len() * out.float().size() >= UNCACHED;
    let pieces = cut(0..out.len(), 4 * PIECE).map(|piece| (out.take_front(piece.len()), piece));
    parallel::map(pieces, |(mut out, piece)| match streams {
        true => out.stream_from(x.slice(piece)),
        false => out.copy_from(x.slice(piece)),
    });
}

pub fn scale(factor: f32, x: Values, out: Target) {
    zip([x], out, |[x]| x * factor)
}

pub fn add(a: Values, b: Values, out: Target) {
    zip([a, b], out, |[a, b]| a + b);
}

pub fn clear(mut out: Target) {
    out.start_adding();
}

pub fn scale_in_place(factor: Values, values: Target) {
    let (factor, values) = (factor.floats()[0], values.into_floats());
    parallel::map(values.chunks_mut(PIECE), |piece| {
        vectorized(
            #[inline(always)]
            || math::scale(piece, factor),
        )
    });
}

/// GELU's tanh form is `x * sigmoid(x * (LINEAR + CUBIC * x^2))`.
const LINEAR: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
const CUBIC: f32 = LINEAR * 0.044_715;

#[inline(always)]
fn gelu_of(x: f32) -> f32 {
    x * sigmoid(x * (x * x).mul_add(CUBIC, LINEAR))
}

#[inline(always)]
fn gelu_gradient(x: f32, dy: f32) -> f32 {
    let gate = sigmoid(x * (x * x).mul_add(CUBIC, LINEAR));
    let slope = (x * x).mul_add(3. * CUBIC, LINEAR);
    dy * gate * (x * slope).mul_add(1. - gate, 1.)
}

pub fn gelu(x: Values, y: Target) {
    zip(
        [x],
        y,
        #[inline(always)]
        |[x]| gelu_of(x),
    );
}

pub fn gelu_backward(x: Values, gradient: Target) {
    zip_in_place(
        [x],
        gradient,
        [],
        #[inline(always)]
        |[x], dy| (gelu_gradient(x, dy), []),
    );
}

pub fn gelu_mul(gate: Values, up: Values, y: Target) {
    zip(
        [gate, up],
        y,
        #[inline(always)]
        |[gate, up]| gelu_of(gate) * up,
    );
}

pub fn gelu_mul_backward(gate: Values, up: Values, gradient: Target, d_up: Target) {
    zip_in_place(
        [gate, up],
        gradient,
        [d_up],
        #[inline(always)]
        |[gate, up], dy| (gelu_gradient(gate, dy * up), [gelu_of(gate) * dy]),
    );
}

/// The standard normal distribution's density at `x`, and its probability below `x`. The tail is formula
/// 26.2.17 of Abramowitz and Stegun, which is off by less than 1e-7.
#[inline(always)]
fn normal(x: f32) -> (f32, f32) {
    let density = 0.398_942_3 * math::exp(-0.5 * x * x);
    let t = 1. / x.abs().mul_add(0.231_641_9, 1.);
    let mut series = 1.330_274_5f32;
    for factor in [-1.821_255_9, 1.781_477_9, -0.356_563_78, 0.319_381_53] {
        series = series.mul_add(t, factor);
    }
    let tail = density * series * t;
    (density, if x < 0. { tail } else { 1. - tail })
}

pub fn gelu_erf(x: Values, y: Target) {
    zip(
        [x],
        y,
        #[inline(always)]
        |[x]| x * normal(x).1,
    );
}

pub fn gelu_erf_backward(x: Values, gradient: Target) {
    zip_in_place(
        [x],
        gradient,
        [],
        #[inline(always)]
        |[x], dy| {
            let (density, below) = normal(x);
            (dy * x.mul_add(density, below), [])
        },
    );
}

pub fn silu_mul(gate: Values, up: Values, y: Target) {
    zip(
        [gate, up],
        y,
        #[inline(always)]
        |[gate, up]| gate * sigmoid(gate) * up,
    );
}

pub fn silu_mul_backward(gate: Values, up: Values, gradient: Target, d_up: Target) {
    zip_in_place(
        [gate, up],
        gradient,
        [d_up],
        #[inline(always)]
        |[gate, up], dy| {
            let open = sigmoid(gate);
            (dy * up * open * gate.mul_add(1. - open, 1.), [gate * open * dy])
        },
    );
}

pub fn gated_add(rows: Rows, residual: Values, x: Values, gate: Values, y: Target) {
    let (width, gate) = (rows.width, gate.floats());
    rows.map(y, |piece, mut y| {
        let gate = &gate[rows.group_of(piece.start) * width..];
        let [mut wide_residual, mut wide_x, mut sums] = [(); 3].map(|()| vec![0.; width]);
        vectorized(
            #[inline(always)]
            || {
                for (at, row) in piece.enumerate() {
                    let residual = residual.load(row * width, &mut wide_residual);
                    let terms = residual.iter().zip(x.load(row * width, &mut wide_x)).zip(gate);
                    y.write_with(
                        at * width,
                        &mut sums,
                        #[inline(always)]
                        |sums| {
                            for (sum, ((residual, x), gate)) in sums.iter_mut().zip(terms) {
                                *sum = x.mul_add(*gate, *residual);
                            }
                        },
                    );
                }
            },
        )
    });
}

pub fn gated_add_backward(
    rows: Rows,
    x: Values,
    gate: Values,
    dy: Values,
    dx: Target,
    d_gate: Target,
) {
    let (width, gate) = (rows.width, gate.floats());
    let partials = rows.map(dx, |piece, mut dx| {
        let gate = &gate[rows.group_of(piece.start) * width..];
        let [mut wide_x, mut wide_dy, mut gated, mut d_gate] = [(); 4].map(|()| vec![0.; width]);
        vectorized(
            #[inline(always)]
            || {
                for (at, row) in piece.enumerate() {
                    let dy = dy.load(row * width, &mut wide_dy);
                    let terms = x.load(row * width, &mut wide_x).iter().zip(dy).zip(gate);
                    dx.write_with(
                        at * width,
                        &mut gated,
                        #[inline(always)]
                        |gated| {
                            for ((dx, d_gate), ((x, dy), gate)) in
                                gated.iter_mut().zip(&mut d_gate).zip(terms)
                            {
                                (*dx, *d_gate) = (dy * gate, dy.mul_add(*x, *d_gate));
                            }
                        },
                    );
                }
            },
        );
        d_gate
    });
    rows.total(partials.iter(), d_gate);
}
