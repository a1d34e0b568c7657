//! One picture, as bytes or as a tensor.

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};

use super::resample::{Filter, resample};

/// A picture of 8-bit RGB pixels.
#[derive(Clone, Debug, PartialEq)]
pub struct Frame {
    pub(super) size: [usize; 2],
    pub(super) rgb: Vec<u8>,
}

impl Frame {
    /// Rounds a tensor of `[3, height, width]`, from −1 to 1.
    pub fn from_tensor(pixels: &Tensor) -> Result<Self> {
        let (channels, height, width) = pixels.dims3()?;
        ensure!(channels == 3 && height * width > 0, "{:?} is not a frame", pixels.dims());
        let pixels = pixels.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.permute((1, 2, 0))?;
        let values = pixels.flatten_all()?.to_vec1::<f32>()?;
        let byte = |value: &f32| ((value / 2. + 0.5) * 255.).round_ties_even() as u8;
        Ok(Self { size: [width, height], rgb: values.iter().map(byte).collect() })
    }

    /// The pixels on the CPU, as f32 of `[3, height, width]`, from −1 to 1.
    pub fn to_tensor(&self) -> candle_core::Result<Tensor> {
        let planes = (0..3).flat_map(|channel| self.rgb[channel..].iter().step_by(3));
        let values = Vec::from_iter(planes.map(|byte| f32::from(*byte) / 127.5 - 1.));
        Tensor::from_vec(values, (3, self.size[1], self.size[0]), &Device::Cpu)
    }

    /// The width and the height.
    pub fn size(&self) -> [usize; 2] {
        self.size
    }

    /// Three bytes a pixel, row after row.
    pub fn rgb(&self) -> &[u8] {
        &self.rgb
    }

    /// Stretches the picture to a width and a height, to the same bytes as Pillow's `resize`.
    pub fn resized(&self, size: [usize; 2], filter: Filter) -> Self {
        resample(self, self.size.map(|side| 0.0..side as f64), size, filter)
    }

    /// Scales the picture to cover a width and a height, and crops the middle, as Pillow's `ImageOps.fit` does.
    pub fn fitted(&self, size: [usize; 2]) -> Self {
        let ([width, height], ratio) =
            (self.size.map(|side| side as f64), size[0] as f64 / size[1] as f64);
        let kept = match width / height {
            own if own == ratio => [width, height],
            own if own > ratio => [ratio * height, height],
            _ => [width, width / ratio],
        };
        let middle = |side: f64, kept: f64| (side - kept) / 2.0..(side - kept) / 2. + kept;
        resample(self, [middle(width, kept[0]), middle(height, kept[1])], size, Filter::Lanczos)
    }

    /// Lays RGBA pixels over white.
    pub(super) fn over_white(size: [usize; 2], rgba: &[u8]) -> Self {
        let mut rgb = vec![0; rgba.len() / 4 * 3];
        for (to, from) in rgb.chunks_exact_mut(3).zip(rgba.chunks_exact(4)) {
            let alpha = u32::from(from[3]);
            for (to, from) in to.iter_mut().zip(from) {
                *to = ((u32::from(*from) * alpha + 255 * (255 - alpha) + 127) / 255) as u8;
            }
        }
        Self { size, rgb }
    }
}
