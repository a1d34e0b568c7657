//! A causal convolution of video by Winograd's algorithm, and the norm that comes before one.

mod block;
mod transforms;

use std::cell::RefCell;

use self::block::{Operands, Workspace};
use self::transforms::LANES;
use super::isa::{Isa, vectorized};
use super::matmul::even_cut;
use super::matmul::tile::{Block, TILE_ROWS};
use super::{Target, Values, math, parallel};
use crate::conv3d::TILE;
use crate::{Conv3d, Rows};

/// The most tiles and output channels that a thread takes at a time. More tiles share a transform of the filters,
/// and more channels a transform of the inputs, but their sums must stay in the third-level cache.
const TILES: usize = 120;
const OUTPUTS: usize = 384;
/// With fewer tiles than this for each, threads share out the channels instead.
const FEWEST_TILES: usize = 48;

#[allow(clippy::too_many_arguments)]
pub fn conv3d(
    conv: Conv3d,
    oldest: Values,
    older: Values,
    newest: Values,
    filters: Values,
    bias: Values,
    residual: Values,
    out: Target,
) {
    let frames = [oldest, older, newest].map(Values::floats);
    let lens = [filters.len(), bias.len(), residual.len(), out.len()];
    let count = conv.check(frames.each_ref().map(|frame| frame.len()), lens);
    assert!(!out.add);
    let (filters, bias, residual) = (filters.floats(), bias.floats(), residual.floats());
    let frames = &frames.each_ref().map(|frame| &**frame)[Conv3d::MAX_TAPS - count..];
    let operands =
        Operands { conv, frames, filters: filters.as_chunks().0, bias: &bias, residual: &residual };
    convolve(Isa::current(), &operands, out.into_floats());
}

fn convolve(isa: Isa, operands: &Operands, out: &mut [f32]) {
    thread_local! {
        static WORKSPACE: RefCell<Option<(Isa, Workspace)>> = const { RefCell::new(None) };
    }
    let conv = operands.conv;
    let ([height, width], across) = (conv.result(), conv.tiles()[1]);
    let (tile_rows, outputs) = cell_size(conv);
    let per_tile_row = TILE / conv.stride() * width;
    let out = Block::new(out, height * width, conv.outputs, conv.outputs);
    parallel::map(out.grid(tile_rows * per_tile_row, outputs), |(pixels, outputs, mut cell)| {
        let first = pixels.start / per_tile_row * across;
        WORKSPACE.with_borrow_mut(|kept| {
            kept.take_if(|(own, _)| *own != isa);
            let (_, workspace) = kept.get_or_insert_with(|| (isa, Workspace::new(isa)));
            for tiles in even_cut(pixels.len().div_ceil(per_tile_row) * across, TILES, TILE_ROWS) {
                let tiles = first + tiles.start..first + tiles.end;
                workspace.convolve(operands, tiles, outputs.clone(), pixels.start, &mut cell);
            }
        });
    });
}

/// The rows of tiles and the output channels in a thread's cell of the result. They change no sum's order.
fn cell_size(conv: Conv3d) -> (usize, usize) {
    let ([down, across], threads) = (conv.tiles(), parallel::threads());
    let mut bands = down.div_ceil((TILES / across).max(1));
    let mut parts = conv.outputs.div_ceil(OUTPUTS);
    if !(bands * parts).is_multiple_of(threads) {
        match bands.next_multiple_of(threads) {
            more if more <= down && down * across >= more * FEWEST_TILES => bands = more,
            _ if bands * parts < 4 * threads => {
                parts = (bands * parts).next_multiple_of(threads).div_ceil(bands)
            }
            _ => {}
        }
    }
    (down.div_ceil(bands), conv.outputs.div_ceil(parts).next_multiple_of(LANES))
}

pub fn norm_silu(x: Values, scale: Values, y: Target) {
    let (width, scale) = (scale.len(), scale.floats());
    Rows::of(x.len(), width).map(y, |rows, mut y| {
        let [mut widened, mut row] = [(); 2].map(|()| vec![0.; width]);
        vectorized(
            #[inline(always)]
            || {
                for (at, index) in rows.enumerate() {
                    let x = x.load(index * width, &mut widened);
                    let factor = (width as f32).sqrt() / math::dot(x, x).sqrt().max(1e-12);
                    y.write_with(
                        at * width,
                        &mut row,
                        #[inline(always)]
                        |row| {
                            for (y, (x, scale)) in row.iter_mut().zip(x.iter().zip(&*scale)) {
                                let normal = x * factor * scale;
                                *y = normal * math::sigmoid(normal);
                            }
                        },
                    );
                }
            },
        )
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Resample;
    use crate::testing::{assert_close, noise};

    #[test]
    fn every_instruction_set_agrees_with_the_plain_sum() {
        let (height, width, inputs, taps) = (5, 7, 19, 2);
        // Each of these ends in a panel of another width.
        for outputs in [5usize, 32, 96, 64] {
            let conv =
                Conv3d { image: [height, width], inputs, outputs, taps, resample: Resample::Same };
            let frames = [1, 2].map(|seed| noise(height * width * inputs, seed));
            let (filters, bias) =
                (noise(outputs.next_multiple_of(LANES) * inputs * taps * 9, 3), noise(outputs, 4));
            let element = |at: usize| {
                let (y, x, output) = (at / outputs / width, at / outputs % width, at % outputs);
                let term = |index: usize| {
                    let (input, tap) = (index / 9 / taps, index / 9 % taps);
                    let y = (y + index / 3 % 3).checked_sub(1).filter(|y| *y < height)?;
                    let x = (x + index % 3).checked_sub(1).filter(|x| *x < width)?;
                    let weight = filters
                        [(output / LANES * inputs * taps * 9 + index) * LANES + output % LANES];
                    Some(
                        f64::from(weight)
                            * f64::from(frames[tap][(y * width + x) * inputs + input]),
                    )
                };
                (0..inputs * taps * 9).filter_map(term).sum::<f64>() + f64::from(bias[output])
            };
            let want = Vec::from_iter((0..height * width * outputs).map(element));
            let frames = &frames.each_ref().map(Vec::as_slice);
            let operands = Operands {
                conv,
                frames,
                filters: filters.as_chunks().0,
                bias: &bias,
                residual: &[],
            };
            for isa in Isa::supported() {
                let mut out = vec![f32::NAN; want.len()];
                convolve(isa, &operands, &mut out);
                assert_close(&out, &want, 1e-4, &format!("{} with {outputs} outputs", isa.name()));
            }
        }
    }
}
