//! Which frames of a file become clips, and at which sizes.

use std::ops::Range;

use candle_fsdp_models::wan::WanConfig;
use serde::{Deserialize, Serialize};

#[derive(Clone)]
pub struct Recipe {
    pub rate: Rate,
    pub(super) sizes: Sizes,
    pub(super) lengths: Lengths,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Rate {
    /// This many frames a second, by their times.
    Fixed(f64),
    /// This share of the frames, by their numbers.
    Share(f64),
}

/// Areas are in pixels, sizes are a width and a height, and a ratio is the first over the second.
#[derive(Clone)]
pub enum Sizes {
    /// The file's own ratio, at no more than about this area.
    UpTo(usize),
    Exact([usize; 2]),
    /// The nearest of musubi-tuner's buckets of this area.
    Buckets {
        area: usize,
        upscales: bool,
    },
    /// The nearest of the ratios, at each of the areas.
    Ratios {
        ratios: Vec<f64>,
        areas: Vec<f64>,
    },
    /// Of these widths, heights and lengths, the nearest in ratio that the file is long enough for.
    Listed(Vec<[usize; 3]>),
}

/// The lengths of a video's clips, in frames.
#[derive(Clone)]
pub enum Lengths {
    /// One clip from the start, as long as it can be.
    UpTo(usize),
    /// One clip from the start, of the longest length that fits, but never of one frame.
    Longest(Vec<usize>),
    /// Clips of each length that fits.
    Each(Vec<usize>, Starts),
}

#[derive(Clone, Copy)]
pub enum Starts {
    First,
    EndToEnd,
    Every(usize),
    /// This many, from the first frame to the last start that fits.
    Even(usize),
}

/// What the model asks of a clip.
#[derive(Clone, Copy)]
pub struct Geometry {
    /// The width and the height are multiples of these.
    multiples: [usize; 2],
    /// The pixels along each side of a latent pixel.
    pub factor: usize,
    /// The first frame is followed by groups of this many.
    group: usize,
}

/// A clip of a file.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Cut {
    pub frames: Range<usize>,
    pub size: [usize; 2],
}

impl Geometry {
    pub fn new(config: &WanConfig, factor: usize, group: usize) -> Self {
        let [_, rows, columns] = config.patch_size();
        Self { multiples: [factor * columns, factor * rows], factor, group }
    }

    /// That of the released VAEs. TI2V-5B's, which has 48 channels, shrinks the sides by 16 and the other by 8.
    pub fn released(config: &WanConfig) -> Self {
        Self::new(config, if config.out_channels() == 48 { 16 } else { 8 }, 4)
    }

    /// The frames, height and width of a clip's latents.
    pub fn latent_size(self, Cut { frames, size: [width, height] }: &Cut) -> [usize; 3] {
        [frames.len().div_ceil(self.group), height / self.factor, width / self.factor]
    }

    /// The most frames of a clip that are no more than `frames`.
    fn length(self, frames: usize) -> usize {
        frames - (frames - 1) % self.group
    }

    /// `sides` as multiples, with `round` deciding how many.
    fn size(self, sides: [f64; 2], round: fn(f64) -> f64) -> [usize; 2] {
        [0, 1].map(|axis| {
            let multiple = self.multiples[axis];
            (round(sides[axis] / multiple as f64) as usize).max(1) * multiple
        })
    }
}

impl Recipe {
    /// How many frames from the start of a file decide its cuts.
    pub fn frames_needed(&self) -> usize {
        match &self.lengths {
            Lengths::UpTo(most) => *most,
            Lengths::Longest(lengths) | Lengths::Each(lengths, Starts::First) => {
                // A second frame tells a video from an image.
                lengths.iter().copied().fold(2, usize::max)
            }
            Lengths::Each(..) => usize::MAX,
        }
    }

    /// The clips of a file that has `count` frames of this `size`. There are none if it is too short.
    pub fn cuts(&self, count: usize, size: [usize; 2], geometry: Geometry) -> Vec<Cut> {
        let (own, nearest) = (size.map(|side| side as f64), f64::round_ties_even);
        let distance = |ratio: f64| (ratio * own[1] / own[0]).ln().abs();
        let sizes = match &self.sizes {
            Sizes::UpTo(area) => {
                let scale = (*area as f64 / (own[0] * own[1])).sqrt().min(1.);
                vec![geometry.size(own.map(|side| side * scale), nearest)]
            }
            Sizes::Exact(size) => vec![geometry.size(size.map(|side| side as f64), f64::floor)],
            Sizes::Buckets { area, upscales: false } if size[0] * size[1] <= *area => {
                vec![geometry.size(own, f64::floor)]
            }
            Sizes::Buckets { area, .. } => {
                let error =
                    |size: &[usize; 2]| (size[0] as f64 / size[1] as f64 - own[0] / own[1]).abs();
                Vec::from_iter(least(buckets(*area, geometry), error))
            }
            Sizes::Ratios { ratios, areas } => {
                let ratio = least(ratios.iter().copied(), |ratio| distance(*ratio)).unwrap_or(1.);
                let sides = |area: &f64| [(area * ratio).sqrt(), (area / ratio).sqrt()];
                areas.iter().map(|area| geometry.size(sides(area), nearest)).collect()
            }
            Sizes::Listed(listed) => {
                let fitting = listed.iter().filter(|[.., frames]| fits(*frames, count));
                let found =
                    least(fitting, |[width, height, _]| distance(*width as f64 / *height as f64));
                return Vec::from_iter(found.map(|&[width, height, frames]| Cut {
                    frames: 0..geometry.length(frames),
                    size: geometry.size([width as f64, height as f64], nearest),
                }));
            }
        };
        let spans = self.lengths.spans(count, geometry);
        let at = |size| spans.iter().map(move |frames| Cut { frames: frames.clone(), size });
        sizes.into_iter().flat_map(at).collect()
    }
}

impl Lengths {
    fn spans(&self, count: usize, geometry: Geometry) -> Vec<Range<usize>> {
        let from_start =
            |frames: Option<usize>| Vec::from_iter(frames.map(|frames| 0..geometry.length(frames)));
        let (lengths, starts) = match self {
            Self::UpTo(most) => return from_start(Some(count.min(*most))),
            Self::Longest(lengths) => {
                let all = lengths.iter().copied().chain([1]);
                return from_start(all.filter(|frames| fits(*frames, count)).max());
            }
            Self::Each(lengths, starts) => (lengths, starts),
        };
        let mut spans = Vec::new();
        for length in lengths.iter().map(|frames| geometry.length(*frames)) {
            let Some(last) = count.checked_sub(length) else { continue };
            let starts = match *starts {
                Starts::First | Starts::Even(1) => vec![0],
                Starts::EndToEnd => Vec::from_iter((0..=last).step_by(length)),
                Starts::Every(stride) => Vec::from_iter((0..=last).step_by(stride)),
                Starts::Even(clips) => {
                    Vec::from_iter((0..clips).map(|nth| nth * last / (clips - 1)))
                }
            };
            spans.extend(starts.into_iter().map(|start| start..start + length));
        }
        spans.sort_by_key(|span| (span.start, span.end));
        spans.dedup();
        spans
    }
}

/// Whether diffusion-pipe would put a file of `count` frames in a bucket of `frames`.
fn fits(frames: usize, count: usize) -> bool {
    frames <= count && (frames > 1 || count == 1)
}

/// The first of the items whose `error` is least.
fn least<T>(items: impl IntoIterator<Item = T>, error: impl Fn(&T) -> f64) -> Option<T> {
    items.into_iter().min_by(|one, other| error(one).total_cmp(&error(other)))
}

/// One side runs from half the root of the area to that root, and the other is what the area allows.
fn buckets(area: usize, geometry: Geometry) -> Vec<[usize; 2]> {
    let (step, root) = (geometry.multiples[0].max(geometry.multiples[1]), area.isqrt());
    let sides = ((root / 2 / step).max(1) * step..root + step).step_by(step);
    let both_ways = |side: usize| {
        let other = (area / side / step).max(1) * step;
        [[side, other], [other, side]]
    };
    let mut buckets = Vec::from_iter(sides.flat_map(both_ways));
    buckets.sort();
    buckets
}
