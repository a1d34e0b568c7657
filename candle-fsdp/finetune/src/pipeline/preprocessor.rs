//! From an image to the pixels that CLIP takes.

use anyhow::{Result, bail, ensure};
use candle_core::{Device, Tensor};
use serde::Deserialize;
use serde_json::Value;

use crate::video::{Filter, Frame};

const MEAN: [f32; 3] = [0.481_454_66, 0.457_827_5, 0.408_210_73];
const STD: [f32; 3] = [0.268_629_54, 0.261_302_6, 0.275_777_1];

pub enum Preprocessor {
    /// Wan-AI's own code squashes the whole image with PyTorch's bicubic interpolation, which aliases.
    Original,
    /// transformers' `CLIPImageProcessor`.
    Configured(Config, Filter),
}

#[derive(Deserialize)]
#[serde(default)]
pub struct Config {
    size: Size,
    resample: u8,
    do_center_crop: bool,
    image_mean: [f32; 3],
    image_std: [f32; 3],
}

#[derive(Clone, Copy, Deserialize)]
#[serde(untagged)]
enum Size {
    Side(u16),
    Shortest { shortest_edge: u16 },
    Exact { height: u16, width: u16 },
}

impl Default for Config {
    fn default() -> Self {
        Self {
            size: Size::Side(224),
            resample: 3,
            do_center_crop: true,
            image_mean: MEAN,
            image_std: STD,
        }
    }
}

impl Preprocessor {
    pub fn from_config(json: Value) -> Result<Self> {
        for step in ["do_resize", "do_rescale", "do_normalize"] {
            ensure!(json[step] != false, "`{step}` is false, which is not implemented");
        }
        let factor = json["rescale_factor"].as_f64().unwrap_or(1. / 255.);
        ensure!(
            (factor * 255. - 1.).abs() < 1e-6,
            "`rescale_factor` is {factor}, which is not implemented"
        );
        let config: Config = serde_json::from_value(json)?;
        let filter = match config.resample {
            1 => Filter::Lanczos,
            2 => Filter::Bilinear,
            3 => Filter::Bicubic,
            other => bail!("`resample` is {other}, which is not implemented"),
        };
        Ok(Self::Configured(config, filter))
    }

    /// The normalised `[3, side, side]`.
    pub fn apply(&self, image: &Frame, side: usize) -> Result<Tensor> {
        let (pixels, mean, std) = match self {
            Self::Original => {
                let [across, down] = image.size().map(|len| bicubic(len, side));
                let narrow = image.to_tensor()?.broadcast_matmul(&across?.t()?)?;
                (down?.broadcast_matmul(&narrow)?, MEAN, STD)
            }
            Self::Configured(config, filter) => {
                (config.scale_and_crop(image, *filter, side)?, config.image_mean, config.image_std)
            }
        };
        let [mean, std] =
            [mean, std].map(|values| Tensor::from_slice(&values, (3, 1, 1), &Device::Cpu));
        Ok(pixels.affine(0.5, 0.5)?.broadcast_sub(&mean?)?.broadcast_div(&std?)?)
    }
}

impl Config {
    fn scale_and_crop(&self, image: &Frame, filter: Filter, side: usize) -> Result<Tensor> {
        let shortest = image.size().into_iter().min().unwrap_or(1);
        let size @ [width, height] = match self.size {
            Size::Exact { height, width } => [width, height].map(usize::from),
            Size::Side(edge) | Size::Shortest { shortest_edge: edge } => {
                image.size().map(|len| usize::from(edge) * len / shortest)
            }
        };
        ensure!(
            size == [side; 2] || (self.do_center_crop && width.min(height) >= side),
            "the pipeline's image processor gives {width}x{height} pixels, but CLIP takes {side}x{side}"
        );
        let pixels = image.resized(size, filter).to_tensor()?;
        Ok(pixels.narrow(1, (height - side) / 2, side)?.narrow(2, (width - side) / 2, side)?)
    }
}

/// The `[count, len]` that interpolates a line of `len` pixels at `count` places, as PyTorch does.
fn bicubic(len: usize, count: usize) -> candle_core::Result<Tensor> {
    const A: f64 = -0.75;
    let mut weights = vec![0f32; count * len];
    for (nth, row) in weights.chunks_mut(len).enumerate() {
        let centre = (nth as f64 + 0.5) * len as f64 / count as f64 - 0.5;
        for at in [-1., 0., 1., 2.].map(|offset| centre.floor() + offset) {
            let x = (at - centre).abs();
            let weight = match x < 1. {
                true => ((A + 2.) * x - (A + 3.)) * x * x + 1.,
                false => (((x - 5.) * x + 8.) * x - 4.) * A,
            };
            row[(at as usize).min(len - 1)] += weight as f32;
        }
    }
    Tensor::from_vec(weights, (count, len), &Device::Cpu)
}
