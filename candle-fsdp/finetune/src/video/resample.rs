//! Scaling a picture, with the rounding of Pillow, which prepares the pictures of diffusers and transformers.

use std::f64::consts::PI;
use std::ops::Range;

use rayon::prelude::*;

use super::frame::Frame;

/// Weights are fixed-point numbers with this many bits after the point.
const PRECISION: u32 = 22;

/// How a picture is scaled. Each filter widens as the picture shrinks, so nothing is aliased.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Filter {
    /// A triangle.
    Bilinear,
    /// Keys' cubic, with a = −0.5.
    Bicubic,
    /// A sinc with three lobes.
    Lanczos,
}

impl Filter {
    fn support(self) -> f64 {
        match self {
            Self::Bilinear => 1.,
            Self::Bicubic => 2.,
            Self::Lanczos => 3.,
        }
    }

    fn at(self, distance: f64) -> f64 {
        let x = distance.abs();
        let sinc = |x: f64| if x == 0. { 1. } else { (x * PI).sin() / (x * PI) };
        match self {
            _ if x >= self.support() => 0.,
            Self::Bilinear => 1. - x,
            Self::Bicubic if x < 1. => (1.5 * x - 2.5) * x * x + 1.,
            Self::Bicubic => -0.5 * (((x - 5.) * x + 8.) * x - 4.),
            Self::Lanczos => sinc(x) * sinc(x / 3.),
        }
    }
}

/// The pixels of the source that make one pixel of the result: the first of them, and a weight for each.
struct Taps {
    first: usize,
    weights: Vec<i32>,
}

/// The taps that turn the `part` of a line of `len` pixels into `count` pixels.
fn taps(len: usize, part: &Range<f64>, count: usize, filter: Filter) -> Vec<Taps> {
    // Pillow holds the bounds in f32.
    let (start, end) = (part.start as f32, part.end as f32);
    let step = f64::from(end - start) / count as f64;
    let (stretch, reach) = (step.max(1.), filter.support() * step.max(1.));
    let of_pixel = |nth: usize| {
        let centre = f64::from(start) + (nth as f64 + 0.5) * step;
        let pixels = (centre - reach + 0.5) as usize..len.min((centre + reach + 0.5) as usize);
        let raw = pixels.clone().map(|at| filter.at((at as f64 + 0.5 - centre) / stretch));
        let sum: f64 = raw.clone().sum();
        let weights = raw.map(|raw| (raw / sum * f64::from(1 << PRECISION)).round() as i32);
        Taps { first: pixels.start, weights: weights.collect() }
    };
    (0..count).map(of_pixel).collect()
}

fn rounded(sum: i32) -> u8 {
    ((sum + (1 << (PRECISION - 1))) >> PRECISION).clamp(0, 255) as u8
}

/// Scales the columns and rows of `part` to `size`, one axis at a time.
pub fn resample(frame: &Frame, part: [Range<f64>; 2], size: [usize; 2], filter: Filter) -> Frame {
    let size = size.map(|side| side.max(1));
    if size == frame.size && part == size.map(|side| 0.0..side as f64) {
        return frame.clone();
    }
    let [across, down] = [0, 1].map(|axis| taps(frame.size[axis], &part[axis], size[axis], filter));
    // Each pass rounds and clamps, so their order shows. This is the order of Pillow 13.
    let [columns_lost, rows_lost] = [0, 1].map(|axis| frame.size[axis].saturating_sub(size[axis]));
    match rows_lost > 2 * columns_lost {
        true => scale_width(&scale_height(frame, &down), &across),
        false => scale_height(&scale_width(frame, &across), &down),
    }
}

fn scale_width(frame: &Frame, columns: &[Taps]) -> Frame {
    let mut rgb = vec![0; 3 * columns.len() * frame.size[1]];
    let rows = rgb.par_chunks_mut(3 * columns.len()).zip(frame.rgb.par_chunks(3 * frame.size[0]));
    rows.for_each(|(to, from)| {
        for (pixel, taps) in to.chunks_exact_mut(3).zip(columns) {
            let mut sums = [0; 3];
            for (from, weight) in from[3 * taps.first..].chunks_exact(3).zip(&taps.weights) {
                sums = [0, 1, 2].map(|channel| sums[channel] + i32::from(from[channel]) * weight);
            }
            pixel.copy_from_slice(&sums.map(rounded));
        }
    });
    Frame { size: [columns.len(), frame.size[1]], rgb }
}

fn scale_height(frame: &Frame, rows: &[Taps]) -> Frame {
    let row = 3 * frame.size[0];
    let mut rgb = vec![0; row * rows.len()];
    rgb.par_chunks_mut(row).zip(rows).for_each(|(to, taps)| {
        let mut sums = vec![0; row];
        for (from, weight) in frame.rgb[row * taps.first..].chunks_exact(row).zip(&taps.weights) {
            sums.iter_mut().zip(from).for_each(|(sum, byte)| *sum += i32::from(*byte) * weight);
        }
        to.iter_mut().zip(sums).for_each(|(byte, sum)| *byte = rounded(sum));
    });
    Frame { size: [frame.size[0], rows.len()], rgb }
}
