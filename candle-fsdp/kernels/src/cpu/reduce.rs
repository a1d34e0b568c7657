//! Sums over rows, over elements and over ranks.

use crate::cpu::isa::vectorized;
use crate::cpu::parallel::{self, PIECE};
use crate::cpu::stream::STREAMED_STRIP;
use crate::cpu::values::STRIP;
use crate::cpu::{Rows, Target, Values, math};

pub fn sum_rows(x: Values, out: Target) {
    let width = out.len();
    let rows = Rows::of(x.len(), width);
    let partials = parallel::map(rows.pieces(), |piece| {
        let [mut sums, mut widened] = [(); 2].map(|()| vec![0.; width]);
        vectorized(
            #[inline(always)]
            || {
                for row in piece {
                    math::add_to(&mut sums, x.load(row * width, &mut widened));
                }
            },
        );
        sums
    });
    rows.total(partials.iter(), out);
}

pub fn sum_of_squares(x: Values, mut out: Target) {
    let x = x.floats();
    let partials = parallel::map(x.chunks(PIECE), |piece| {
        vectorized(
            #[inline(always)]
            || {
                let mut sum = 0.;
                for strip in piece.chunks(4 * STRIP) {
                    sum += f64::from(math::dot(strip, strip));
                }
                sum
            },
        )
    });
    out.write(0, &[partials.iter().sum::<f64>() as f32]);
}

/// `factor * (terms[0] + terms[1] + ...)`, added in that order, on the calling thread. A term that
/// is shorter than `out` counts as zero from there on.
pub fn sum_in_order(terms: &[Values], factor: f32, out: Target) {
    if crate::memory::ledger::is_kept() {
        return;
    }
    let [mut sums, mut wide_first, mut widened, mut results] = [[0.; STREAMED_STRIP]; 4];
    vectorized(
        #[inline(always)]
        || {
            out.stream_with(
                #[inline(always)]
                |strip, mut out| {
                    let (start, len) = (strip.start, strip.len());
                    // The usual two terms are read together, which keeps more lines on their way from memory.
                    let (first, last) = match terms {
                        [first, last] if first.len().min(last.len()) >= strip.end => (
                            first.load(start, &mut wide_first[..len]),
                            last.load(start, &mut widened[..len]),
                        ),
                        _ => {
                            sums[..len].fill(0.);
                            for term in terms.iter().filter(|term| term.len() > start) {
                                let len = term.len().min(strip.end) - start;
                                math::add_to(&mut sums, term.load(start, &mut widened[..len]));
                            }
                            (&sums[..len], &[0.; STREAMED_STRIP][..len])
                        }
                    };
                    out.write_with(
                        0,
                        &mut results[..len],
                        #[inline(always)]
                        |results| {
                            for (result, (first, last)) in
                                results.iter_mut().zip(first.iter().zip(last))
                            {
                                *result = (first + last) * factor;
                            }
                        },
                    );
                },
            )
        },
    )
}
