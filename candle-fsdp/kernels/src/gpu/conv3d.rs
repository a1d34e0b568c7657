//! A causal convolution of video by Winograd's algorithm: two transforms, 36 products, and a third transform.

use super::launch::{Argument, Grid, Packed, Scalars, launch};
use super::matmul::matmuls;
use super::{Result, Scratch, Span, SpanMut};
use crate::conv3d::{FAR, NEAR, POINTS};
use crate::cpu::parallel::cut;
use crate::{Conv3d, Float, Product, Rows};

/// The most elements in the points of a run of tiles, inputs and sums together: 256 MiB.
const WORKSPACE: usize = 1 << 26;

impl Argument for Conv3d {
    fn push(&self, packed: &mut Packed) {
        let Self { image: [height, width], inputs, outputs, taps, .. } = *self;
        let sizes =
            [height, width, inputs, outputs, taps, self.repeats(), self.stride(), self.tiles()[1]];
        sizes.iter().for_each(|size| size.push(packed));
        [NEAR, FAR].iter().for_each(|point| point.push(packed));
    }
}

#[allow(clippy::too_many_arguments)]
pub fn conv3d(
    conv: Conv3d,
    oldest: Span,
    older: Span,
    newest: Span,
    filters: Span,
    bias: Span,
    residual: Span,
    mut out: SpanMut,
) -> Result {
    let (frames, gpu, len) = ([oldest, older, newest], newest.gpu, out.span.len);
    let count =
        conv.check(frames.map(|frame| frame.len), [filters.len, bias.len, residual.len, len]);
    let (depth, outputs) = (count * conv.inputs, conv.outputs);
    let mut weights = Scratch::new(gpu, Float::F32, POINTS * depth * outputs)?;
    let arguments: [&dyn Argument; _] =
        [&conv, &count, &Scalars(filters), &Scalars(weights.output(false))];
    // SAFETY: the filters are checked, and each thread writes its element of each point's matrix.
    unsafe { launch(gpu, "filter_points", Grid::Threads(depth * outputs), &[], &arguments)? };

    let all = conv.tiles()[0] * conv.tiles()[1];
    let runs = (all * POINTS * (depth + outputs)).div_ceil(WORKSPACE);
    for tiles in cut(0..all, all.div_ceil(runs)) {
        let mut inputs = Scratch::new(gpu, Float::F32, POINTS * tiles.len() * depth)?;
        for (tap, frame) in frames[Conv3d::MAX_TAPS - count..].iter().enumerate() {
            let arguments: [&dyn Argument; _] = [
                &conv,
                &tiles.start,
                &count,
                &tap,
                &Scalars(*frame),
                &Scalars(inputs.output(false)),
            ];
            let grid = Grid::Threads(tiles.len() * conv.inputs);
            // SAFETY: the frame is checked, the kernel skips pixels outside it, and the points have these tiles.
            unsafe { launch(gpu, "input_points", grid, &[], &arguments)? };
        }
        let mut sums = Scratch::new(gpu, Float::F32, POINTS * tiles.len() * outputs)?;
        let product = Product { sizes: [tiles.len(), depth, outputs], transposed: [false; 2] };
        matmuls(product, POINTS, inputs.input(), weights.input(), sums.output(false))?;
        let arguments: [&dyn Argument; _] = [
            &conv,
            &tiles.start,
            &Scalars(sums.input()),
            &Scalars(bias),
            &Scalars(residual),
            &Scalars(out.slice(0..len)),
        ];
        // SAFETY: the spans are checked, and the kernel skips pixels outside the result.
        unsafe {
            launch(gpu, "tile_outputs", Grid::Threads(tiles.len() * outputs), &[], &arguments)?
        };
    }
    Ok(())
}

pub fn norm_silu(x: Span, scale: Span, y: SpanMut) -> Result {
    let rows = Rows::of(x.len, scale.len);
    assert!([x.len, y.span.len] == [rows.count * rows.width; 2]);
    // SAFETY: the assertion gives every span its rows.
    unsafe { launch(x.gpu, "norm_silu", Grid::of(rows), &[], &[&rows.width, &x, &scale, &y]) }
}
