//! The geometry of a convolution, which is a matrix product on unfolded images.

use std::ops::Range;

/// A kernel that slides over `[batch, channels, height, width]`. Each pair is for the height and the width.
///
/// Unfolded, the images are *columns*: `[channels, kernel height, kernel width, batch, positions]`.
#[derive(Clone, Copy, Debug)]
pub struct Windows {
    pub batch: usize,
    pub channels: usize,
    pub image: [usize; 2],
    /// At how many places the kernel stops.
    pub positions: [usize; 2],
    pub kernel: [usize; 2],
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
}

impl Windows {
    /// A kernel of one pixel, whose columns are the images with their first two dimensions swapped.
    pub fn pointwise(batch: usize, channels: usize, pixels: usize) -> Self {
        let (image, one) = ([1, pixels], [1; 2]);
        let (kernel, stride, dilation) = (one, one, one);
        Self { batch, channels, image, positions: image, kernel, stride, padding: [0; 2], dilation }
    }

    pub fn image_len(&self) -> usize {
        self.batch * self.channels * self.image[0] * self.image[1]
    }

    pub fn columns_len(&self) -> usize {
        self.unfolded().iter().product()
    }

    /// The rows and the columns of the unfolded images.
    pub fn unfolded(&self) -> [usize; 2] {
        let [taps, positions] = [self.kernel, self.positions].map(|[height, width]| height * width);
        [self.channels * taps, self.batch * positions]
    }

    /// Along one axis, the positions at which a tap of the kernel lies inside the image, and the pixel that it is
    /// on at the first of them.
    pub(crate) fn inside(&self, axis: usize, tap: usize) -> (Range<usize>, usize) {
        let (offset, stride) = (tap * self.dilation[axis], self.stride[axis]);
        let reaching = |pixel: usize| {
            let distance = (pixel + self.padding[axis]).saturating_sub(offset);
            distance.div_ceil(stride).min(self.positions[axis])
        };
        let positions = reaching(0)..reaching(self.image[axis]);
        (positions.clone(), (positions.start * stride + offset).saturating_sub(self.padding[axis]))
    }
}
