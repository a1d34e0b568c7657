//! From images to the columns of a convolution, and back.

use std::ops::Range;

use super::isa::vectorized;
use super::parallel::{self, PIECE, cut};
use super::{Target, Values, math};
use crate::Windows;

pub fn unfold(windows: Windows, images: Values, columns: Target) {
    let Windows { batch, channels, kernel, stride: [_, step], .. } = windows;
    let (taps, [pixels, positions]) = (kernel[0] * kernel[1], areas(&windows));
    assert_eq!(images.len(), windows.image_len());
    for_each_plane(columns, channels * taps * batch, positions, |plane, out, scratch| {
        let (channel, tap, sample) = (plane / batch / taps, plane / batch % taps, plane % batch);
        scratch.resize(pixels, 0.);
        let image = images.load((sample * channels + channel) * pixels, scratch);
        for (run, pixel) in runs(&windows, tap) {
            match &mut out[run] {
                out if step == 1 => out.copy_from_slice(&image[pixel..][..out.len()]),
                out => out
                    .iter_mut()
                    .zip(image[pixel..].iter().step_by(step))
                    .for_each(|(to, from)| *to = *from),
            }
        }
    });
}

pub fn fold(windows: Windows, columns: Values, bias: Values, images: Target) {
    let Windows { batch, channels, kernel, stride: [_, step], .. } = windows;
    let (taps, [pixels, positions], bias) = (kernel[0] * kernel[1], areas(&windows), bias.floats());
    assert_eq!(columns.len(), windows.columns_len());
    for_each_plane(images, batch * channels, pixels, |plane, image, scratch| {
        let (sample, channel) = (plane / channels, plane % channels);
        image.fill(bias.get(channel).copied().unwrap_or(0.));
        scratch.resize(positions, 0.);
        for tap in 0..taps {
            let terms =
                columns.load(((channel * taps + tap) * batch + sample) * positions, scratch);
            for (run, pixel) in runs(&windows, tap) {
                match (&mut image[pixel..], &terms[run]) {
                    (sums, terms) if step == 1 => math::add_to(sums, terms),
                    (sums, terms) => sums
                        .iter_mut()
                        .step_by(step)
                        .zip(terms)
                        .for_each(|(sum, term)| *sum += term),
                }
            }
        }
    });
}

/// The pixels of an image, and the positions of the kernel on it.
fn areas(windows: &Windows) -> [usize; 2] {
    [windows.image, windows.positions].map(|[height, width]| height * width)
}

/// For each row of positions, those at which a tap lies inside the image, and the pixel under the first.
#[inline(always)]
fn runs(windows: &Windows, tap: usize) -> impl Iterator<Item = (Range<usize>, usize)> {
    let (rows, top) = windows.inside(0, tap / windows.kernel[1]);
    let (run, left) = windows.inside(1, tap % windows.kernel[1]);
    let (across, width) = (windows.positions[1], windows.image[1]);
    let rows = if run.is_empty() { 0..0 } else { rows };
    rows.zip((top..).step_by(windows.stride[0]))
        .map(move |(row, y)| (row * across + run.start..row * across + run.end, y * width + left))
}

/// Lets `work` compute each of `count` planes of `out`, from zeros, with a vector for its own use.
fn for_each_plane(
    mut out: Target,
    count: usize,
    len: usize,
    work: impl Fn(usize, &mut [f32], &mut Vec<f32>) + Sync,
) {
    assert_eq!(out.len(), count * len);
    let pieces = cut(0..count, PIECE / len.max(1))
        .map(|planes| (out.take_front(planes.len() * len), planes));
    parallel::map(pieces, |(mut out, planes)| {
        let (mut values, mut scratch) = (vec![0.; len], Vec::new());
        for (at, plane) in planes.enumerate() {
            values.fill(0.);
            work(plane, &mut values, &mut scratch);
            vectorized(
                #[inline(always)]
                || out.write(at * len, &values),
            );
        }
    });
}
