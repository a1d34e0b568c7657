//! The geometry of a causal convolution of video, and the constants of Winograd's algorithm for it.
//!
//! F(4×4, 3×3) makes a *tile* of 4×4 outputs from 6×6 inputs with 36 products for each pair of channels, where
//! the plain sum takes 144. Inputs and filters are transformed to their values at 6×6 *points*. At each point
//! the sum over channels and frames is a matrix product, and a third transform gives the outputs.

/// What a convolution does to the height and the width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resample {
    /// They stay, with one pixel of zeros all round.
    Same,
    /// They are halved, by a stride of two, with zeros only on the right and below.
    Down,
    /// They are doubled before the convolution, by repeating each pixel.
    Up,
}

/// Filters of 3×3 pixels over the last `taps` frames, each `[height, width, inputs]`.
///
/// The filters are `[outputs / GROUP, inputs, taps, 3, 3, GROUP]`, with zeros to fill the last group.
#[derive(Clone, Copy, Debug)]
pub struct Conv3d {
    pub image: [usize; 2],
    pub inputs: usize,
    pub outputs: usize,
    pub taps: usize,
    pub resample: Resample,
}

/// The side of a tile, and that of its points.
pub(crate) const TILE: usize = 4;
pub(crate) const SIDE: usize = 6;
pub(crate) const POINTS: usize = SIDE * SIDE;

/// Along an axis the points are 0, ±`NEAR`, ±`FAR` and infinity. These round less than the usual ±1 and ±2.
pub(crate) const NEAR: f32 = 0.625;
pub(crate) const FAR: f32 = 1.5;

impl Conv3d {
    /// The output channels whose filters are interleaved.
    pub const GROUP: usize = 16;
    /// The most frames under a filter.
    pub const MAX_TAPS: usize = 3;

    /// The height and width of the result.
    pub fn result(&self) -> [usize; 2] {
        self.convolved().map(|size| size / self.stride())
    }

    /// The size at which the filters slide. A stride of two keeps the odd rows and columns of a stride of one,
    /// which takes as many products as the plain sum for those alone.
    pub(crate) fn convolved(&self) -> [usize; 2] {
        self.image.map(|size| size * self.repeats())
    }

    pub(crate) fn stride(&self) -> usize {
        if self.resample == Resample::Down { 2 } else { 1 }
    }

    pub(crate) fn repeats(&self) -> usize {
        if self.resample == Resample::Up { 2 } else { 1 }
    }

    /// The rows and the columns of tiles.
    pub(crate) fn tiles(&self) -> [usize; 2] {
        self.convolved().map(|size| size.div_ceil(TILE))
    }

    /// Asserts the lengths of a kernel's arguments, and returns how many of the frames are there.
    pub(crate) fn check(
        &self,
        frames: [usize; 3],
        [filters, bias, residual, out]: [usize; 4],
    ) -> usize {
        let count = frames.iter().filter(|len| **len > 0).count();
        let frame_len = self.image[0] * self.image[1] * self.inputs;
        assert!((1..=self.taps).contains(&count));
        assert!(frames[Self::MAX_TAPS - count..].iter().all(|len| *len == frame_len));
        assert_eq!(
            filters,
            self.outputs.next_multiple_of(Self::GROUP) * self.inputs * self.taps * 9
        );
        assert_eq!(out, self.result()[0] * self.result()[1] * self.outputs);
        assert!(bias == self.outputs && [0, out].contains(&residual));
        count
    }
}
