//! One thread's work: some output channels of a run of tiles.

use std::ops::Range;

use super::transforms::{LANES, Lanes, fma, load, of_inputs, of_weights, store, to_outputs};
use crate::Conv3d;
use crate::conv3d::{POINTS, SIDE, TILE};
use crate::cpu::isa::{Isa, prefetch, vectorized};
use crate::cpu::matmul::even_cut;
use crate::cpu::matmul::pack::{Aligned, Panels};
use crate::cpu::matmul::tile::{Base, Block, Left, multiply};
use crate::cpu::parallel::cut;

/// The depth and the columns of one product. The filters for it, and one row of their points, stay in the
/// second-level cache.
const DEPTH: usize = 144;
const COLUMNS: usize = 64;

/// The arguments of a convolution. The frames are those that exist, oldest first.
pub(super) struct Operands<'a> {
    pub conv: Conv3d,
    pub frames: &'a [&'a [f32]],
    pub filters: &'a [Lanes],
    pub bias: &'a [f32],
    pub residual: &'a [f32],
}

/// A thread's working memory.
pub(super) struct Workspace {
    /// `[point][tile][frame][channel]`, for some of the input channels.
    inputs: Aligned,
    /// The filters at one row of points.
    filters: [Panels; SIDE],
    /// `[run of columns][point][tile][column]`.
    sums: Aligned,
}

/// The distance between the matrices of two points. The extra cache line keeps the 36 of them out of each
/// other's cache sets, and has room for the spare lanes of the last store.
fn plane(rows: usize, columns: usize) -> usize {
    (rows * columns).next_multiple_of(2 * LANES) + LANES
}

impl Workspace {
    pub fn new(isa: Isa) -> Self {
        let filters = std::array::from_fn(|_| Panels::new(isa));
        Self { inputs: Aligned::default(), filters, sums: Aligned::default() }
    }

    /// Computes the `outputs` of `tiles`. The block has those columns, and the pixels from `first_pixel` on.
    pub fn convolve(
        &mut self,
        operands: &Operands,
        tiles: Range<usize>,
        outputs: Range<usize>,
        first_pixel: usize,
        out: &mut Block,
    ) {
        let (count, frames) = (tiles.len(), operands.frames.len());
        let runs: Vec<_> =
            even_cut(outputs.len().next_multiple_of(LANES), COLUMNS, LANES).collect();
        let sums_plane = plane(count, runs[0].len());
        let sums = self.sums.resized(runs.len() * POINTS * sums_plane);
        for channels in even_cut(operands.conv.inputs, DEPTH / frames, LANES) {
            let depth = frames * channels.len();
            let inputs = self.inputs.resized(POINTS * plane(count, depth));
            vectorized(
                #[inline(always)]
                || operands.transform_inputs(tiles.clone(), channels.clone(), inputs),
            );
            let base = if channels.start == 0 { Base::Zero } else { Base::Output };
            for (run, sums) in runs.iter().zip(sums.chunks_exact_mut(POINTS * sums_plane)) {
                let columns = outputs.start + run.start..outputs.start + run.end;
                let mut points =
                    inputs.chunks_exact(plane(count, depth)).zip(sums.chunks_exact_mut(sums_plane));
                for row in 0..SIDE {
                    let panels = &mut self.filters;
                    vectorized(
                        #[inline(always)]
                        || {
                            operands.transform_filters(
                                row,
                                channels.clone(),
                                columns.clone(),
                                panels,
                            )
                        },
                    );
                    for (filters, (inputs, sums)) in self.filters.iter().zip(&mut points) {
                        let sums = Block::new(sums, count, run.len(), run.len());
                        multiply(Left::by_rows(inputs, depth, depth), filters, base, sums);
                    }
                }
            }
        }
        for (run, sums) in runs.iter().zip(sums.chunks_exact(POINTS * sums_plane)) {
            let columns = run.start..run.end.min(outputs.len());
            let first = (first_pixel, outputs.start);
            vectorized(
                #[inline(always)]
                || operands.write_outputs(tiles.clone(), sums, columns, first, out),
            );
        }
    }
}

impl Operands<'_> {
    /// The first row and column of a tile, where the filters slide.
    #[inline(always)]
    fn corner(&self, tile: usize) -> [usize; 2] {
        let across = self.conv.tiles()[1];
        [tile / across * TILE, tile % across * TILE]
    }

    #[inline(always)]
    fn transform_inputs(&self, tiles: Range<usize>, channels: Range<usize>, out: &mut [f32]) {
        let (conv, plane) = (&self.conv, out.len() / POINTS);
        let (size, shift) = (conv.convolved(), conv.repeats().ilog2());
        // The last few elements of each frame, by their count, where a whole vector cannot be read.
        let end = |frame: &&[f32]| -> [Lanes; LANES] {
            std::array::from_fn(|count| load(&frame[frame.len().saturating_sub(count)..]))
        };
        let ends: Vec<_> = self.frames.iter().map(end).collect();
        for (at, tile) in tiles.enumerate() {
            let corner = self.corner(tile);
            // The image's row or column under each of the tile's inputs, unless that is padding.
            let [ys, xs] = [0, 1].map(|axis| {
                std::array::from_fn::<_, SIDE, _>(|offset| {
                    let place = (corner[axis] + offset).wrapping_sub(1);
                    (place < size[axis]).then_some(place >> shift)
                })
            });
            for (tap, (frame, end)) in self.frames.iter().zip(&ends).enumerate() {
                let first = (at * self.frames.len() + tap) * channels.len();
                for lanes in cut(channels.clone(), LANES) {
                    let mut rows = [[[0.; LANES]; SIDE]; SIDE];
                    for (row, y) in rows.iter_mut().zip(ys) {
                        let Some(y) = y else { continue };
                        let mut pixels = [&[0.; LANES]; SIDE];
                        for (pixel, x) in pixels.iter_mut().zip(xs) {
                            let Some(x) = x else { continue };
                            let start = (y * conv.image[1] + x) * conv.inputs + lanes.start;
                            prefetch(frame.as_ptr().wrapping_add(start + TILE * conv.inputs));
                            // Lanes past the last channel take any values. The next store overwrites them.
                            *pixel = frame[start..]
                                .first_chunk()
                                .unwrap_or_else(|| &end[frame.len() - start]);
                        }
                        *row = of_inputs(pixels);
                    }
                    for x in 0..SIDE {
                        for (y, point) in of_inputs(column(&rows, x)).iter().enumerate() {
                            let start =
                                (y * SIDE + x) * plane + first + lanes.start - channels.start;
                            prefetch(out.as_ptr().wrapping_add(start + 2 * LANES));
                            out[start..start + LANES].copy_from_slice(point);
                        }
                    }
                }
            }
        }
    }

    /// Filters are transformed each time that they are used, since all their points would take four times the
    /// memory of the model.
    #[inline(always)]
    fn transform_filters(
        &self,
        row: usize,
        channels: Range<usize>,
        columns: Range<usize>,
        out: &mut [Panels; SIDE],
    ) {
        let (Conv3d { inputs, taps, .. }, frames) = (self.conv, self.frames.len());
        let depth = frames * channels.len();
        let mut out = out.each_mut().map(|panels| panels.unfilled(depth, columns.len()));
        let per_row = out[0].0 / LANES;
        let filters = self.filters.as_chunks::<9>().0;
        for group in 0..columns.len() / LANES {
            let first = group / per_row * depth * per_row + group % per_row;
            let filters =
                &filters[((columns.start / LANES + group) * inputs + channels.start) * taps..];
            for (channel, filters) in filters.chunks_exact(taps).take(channels.len()).enumerate() {
                for (tap, g) in filters[taps - frames..].iter().enumerate() {
                    let left = of_weights(row, [&g[0], &g[3], &g[6]]);
                    let middle = of_weights(row, [&g[1], &g[4], &g[7]]);
                    let right = of_weights(row, [&g[2], &g[5], &g[8]]);
                    let at = first + (tap * channels.len() + channel) * per_row;
                    for (point, (_, out)) in out.iter_mut().enumerate() {
                        out.as_chunks_mut().0[at] = of_weights(point, [&left, &middle, &right]);
                    }
                }
            }
        }
    }

    /// `columns` count within `out`, whose first pixel and channel are given.
    #[inline(always)]
    fn write_outputs(
        &self,
        tiles: Range<usize>,
        sums: &[f32],
        columns: Range<usize>,
        (first_pixel, first_channel): (usize, usize),
        out: &mut Block,
    ) {
        let (conv, sums) = (&self.conv, sums.as_chunks::<LANES>().0);
        let (plane, groups) = (sums.len() / POINTS, columns.len().div_ceil(LANES));
        let (size, stride) = (conv.result(), conv.stride());
        for (at, tile) in tiles.enumerate() {
            let corner = self.corner(tile);
            // The result's row or column for each of the tile's outputs, if it is kept.
            let [ys, xs] = [0, 1].map(|axis| {
                std::array::from_fn::<_, TILE, _>(|offset| {
                    let place = (corner[axis] + offset) >> stride.ilog2();
                    (place < size[axis] && (stride == 1 || offset % 2 == 1)).then_some(place)
                })
            });
            for (group, lanes) in cut(columns.clone(), LANES).enumerate() {
                let channels = first_channel + lanes.start..first_channel + lanes.end;
                let bias = load(&self.bias[channels.clone()]);
                let mut rows = [[[0.; LANES]; TILE]; SIDE];
                for (y, row) in rows.iter_mut().enumerate() {
                    let mut points = [&bias; SIDE];
                    for (x, point) in points.iter_mut().enumerate() {
                        let place = (y * SIDE + x) * plane + at * groups + group;
                        prefetch(sums.as_ptr().wrapping_add(place + 2));
                        *point = &sums[place];
                    }
                    *row = to_outputs(points);
                }
                for (offset, x) in xs.into_iter().enumerate() {
                    for (sum, y) in to_outputs(column(&rows, offset)).into_iter().zip(ys) {
                        let (Some(y), Some(x)) = (y, x) else { continue };
                        let (pixel, mut sum) = (y * size[1] + x, fma(1., bias, sum));
                        if !self.residual.is_empty() {
                            let residual = &self.residual[pixel * conv.outputs..][channels.clone()];
                            prefetch(residual.as_ptr().wrapping_add(TILE * conv.outputs));
                            sum = fma(1., load(residual), sum);
                        }
                        let out = &mut out.row(pixel - first_pixel)[lanes.clone()];
                        prefetch(out.as_ptr().wrapping_add(TILE * conv.outputs));
                        store(&sum, out);
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn column<const N: usize>(rows: &[[Lanes; N]; SIDE], x: usize) -> [&Lanes; SIDE] {
    [&rows[0][x], &rows[1][x], &rows[2][x], &rows[3][x], &rows[4][x], &rows[5][x]]
}
