//! One AdamW step in one pass over memory, with moments in f32 or in eight bits.

use super::isa::vectorized;
use super::parallel::{self, PIECE};
use super::{Target, Values};
use crate::{AdamWStep, Moments8};

pub fn adamw(step: AdamWStep, gradient: Values, weights: Target, first: Target, second: Target) {
    let (gradient, [weights, first, second]) =
        (gradient.floats(), [weights, first, second].map(Target::into_floats));
    assert!([gradient.len(), first.len(), second.len()] == [weights.len(); 3]);
    let [keep, rate, unbias, new1, beta2, new2, eps, scale] = step.coefficients().map(|x| x as f32);
    let moments = first.chunks_mut(PIECE).zip(second.chunks_mut(PIECE));
    let pieces = weights.chunks_mut(PIECE).zip(gradient.chunks(PIECE)).zip(moments);
    parallel::map(pieces, |((weights, gradient), (first, second))| {
        vectorized(
            #[inline(always)]
            move || {
                let moments = first.iter_mut().zip(second);
                for ((weight, gradient), (first, second)) in
                    weights.iter_mut().zip(gradient).zip(moments)
                {
                    let gradient = gradient * scale;
                    *first = (gradient - *first).mul_add(new1, *first);
                    *second = (new2 * gradient).mul_add(gradient, *second * beta2);
                    *weight = *weight * keep - rate * *first / second.sqrt().mul_add(unbias, eps);
                }
            },
        )
    });
}

pub fn adamw_8bit(
    step: AdamWStep,
    first_index: u64,
    gradient: Values,
    weights: Target,
    moments: Target,
) {
    const BLOCK: usize = Moments8::BLOCK;
    let (gradient, weights, moments) =
        (gradient.floats(), weights.into_floats(), moments.into_floats());
    assert!(gradient.len() == weights.len());
    assert!(moments.len() == weights.len().div_ceil(BLOCK) * Moments8::WORDS);
    let coefficients = step.coefficients().map(|x| x as f32);
    let moments = moments.chunks_mut(PIECE / BLOCK * Moments8::WORDS);
    let pieces = weights.chunks_mut(PIECE).zip(gradient.chunks(PIECE)).zip(moments).enumerate();
    parallel::map(pieces, |(piece, ((weights, gradient), moments))| {
        let blocks = weights.chunks_mut(BLOCK).zip(gradient.chunks(BLOCK));
        let blocks = blocks.zip(moments.chunks_mut(Moments8::WORDS)).enumerate();
        vectorized(
            #[inline(always)]
            move || {
                for (block, ((weights, gradient), moments)) in blocks {
                    let salt = step.salt(first_index + (piece * PIECE + block * BLOCK) as u64);
                    step_block(coefficients, salt, gradient, weights, moments);
                }
            },
        )
    });
}

/// Widens a block's moments, steps with them, and only then rounds them.
#[inline(always)]
fn step_block(
    [keep, rate, unbias, new1, beta2, new2, eps, scale]: [f32; 8],
    salt: u32,
    gradient: &[f32],
    weights: &mut [f32],
    moments: &mut [f32],
) {
    let (largest, codes) = moments.split_at_mut(2);
    let (first_codes, root_codes) =
        bytemuck::cast_slice_mut::<_, u8>(codes).split_at_mut(Moments8::BLOCK);
    let len = weights.len();
    let (gradient, first_codes, root_codes) =
        (&gradient[..len], &mut first_codes[..len], &mut root_codes[..len]);
    let ([mut firsts, mut roots], mut most) = ([[0f32; Moments8::BLOCK]; 2], [0; 2]);
    let (firsts, roots) = (&mut firsts[..len], &mut roots[..len]);
    let units = [largest[0] / (127. * 127.), largest[1] / (255. * 255.)];
    for at in 0..len {
        let (first, root) = (f32::from(first_codes[at] as i8), f32::from(root_codes[at]));
        let (first, root) = (first * first.abs() * units[0], root * root * units[1]);
        let gradient = gradient[at] * scale;
        firsts[at] = (gradient - first).mul_add(new1, first);
        roots[at] = (new2 * gradient).mul_add(gradient, root * root * beta2).sqrt();
        weights[at] = weights[at] * keep - rate * firsts[at] / roots[at].mul_add(unbias, eps);
        // Magnitudes sort as their bits do, and a maximum of integers is vectorised.
        most = [most[0].max(firsts[at].abs().to_bits()), most[1].max(roots[at].to_bits())];
    }
    largest.copy_from_slice(&most.map(f32::from_bits));
    let inverses = [0, 1].map(|at| if largest[at].is_normal() { 1. / largest[at] } else { 0. });
    for at in 0..len {
        let noise = super::math::scrambled(salt.wrapping_add(at as u32));
        let [low, high] = [noise & 0xffff, noise >> 16].map(|bits| bits as f32 / 65536.);
        let first = (firsts[at].abs() * inverses[0]).sqrt().mul_add(127., low).floor().min(127.);
        let root = (roots[at] * inverses[1]).sqrt().mul_add(255., high).floor().min(255.);
        first_codes[at] = first.copysign(firsts[at]) as i8 as u8;
        // A second moment of zero under a first that is not would make a huge step.
        root_codes[at] = root.max(if roots[at] > 0. { 1. } else { 0. }) as u8;
    }
}
