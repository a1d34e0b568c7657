//! Dropout, whose mask is made again from its key whenever it is needed.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};

use super::parallel::{self, PIECE, cut};
use super::values::STRIP;
use super::{Target, Values};
use crate::Dropout;

pub fn dropout(Dropout { key, threshold, factor }: Dropout, x: Values, mut y: Target) {
    assert_eq!(x.len(), y.len());
    let pieces = cut(0..y.len(), PIECE).map(|piece| (y.take_front(piece.len()), piece));
    parallel::map(pieces, |(mut y, piece)| {
        let (mut bits, mut widened, mut results) =
            (ChaCha8Rng::from_seed(key), [0.; STRIP], [0.; STRIP]);
        bits.set_word_pos(piece.start as u128);
        for strip in cut(piece.clone(), STRIP) {
            let values = x.load(strip.start, &mut widened[..strip.len()]);
            for (result, value) in results.iter_mut().zip(values) {
                *result = value * if bits.next_u32() >= threshold { factor } else { 0. };
            }
            y.write(strip.start - piece.start, &results[..strip.len()]);
        }
    });
}
