//! What image-to-video is given of a clip's first frame. Training and sampling must agree on it.

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fsdp_models::wan::sampling::FirstFrame;
use candle_fsdp_models::wan::vae::Encoder;
use candle_fsdp_models::wan::{Clip, WanConfig};

use super::preprocessor::Preprocessor;
use crate::video::{Filter, Frame};

/// The channels of the mask, one for each frame that a latent frame stands for.
const MASK_CHANNELS: usize = 4;

pub struct FirstFrames {
    /// Whether the frame goes in beside the noisy latents, and not in the place of their first frame.
    has_own_channels: bool,
    clip: Option<(Clip, Preprocessor)>,
}

impl FirstFrames {
    pub(super) fn new(config: &WanConfig, clip: Option<(Clip, Preprocessor)>) -> Result<Self> {
        let (channels, usual) =
            (config.conditioning_channels(), MASK_CHANNELS + config.out_channels());
        ensure!(
            channels == 0 || channels == usual,
            "the model takes {channels} channels beside the noisy ones, but image-to-video has {usual}"
        );
        Ok(Self { has_own_channels: channels > 0, clip })
    }

    /// Encodes the `image` that starts a clip of these frames, height and width in pixels. An image of another
    /// size is stretched, as in diffusers. No other rank takes part.
    pub fn encode(
        &self,
        vae: &Encoder,
        image: &Frame,
        [frames, height, width]: [usize; 3],
    ) -> Result<FirstFrame> {
        let of_clip = |(clip, preprocessor): &(Clip, Preprocessor)| {
            anyhow::Ok(clip.encode(&preprocessor.apply(image, clip.image_size())?)?)
        };
        let embeds = self.clip.as_ref().map(of_clip).transpose()?;
        let first = image.resized([width, height], Filter::Lanczos).to_tensor()?;
        let blanks = std::iter::repeat_n(
            first.zeros_like()?,
            if self.has_own_channels { frames - 1 } else { 0 },
        );
        let latents =
            vae.encode([first].into_iter().chain(blanks).map(Ok))?.to_device(&Device::Cpu)?;
        if !self.has_own_channels {
            return Ok(FirstFrame { latents, embeds });
        }
        let (_, frames, height, width) = latents.dims4()?;
        let mask = Tensor::ones((MASK_CHANNELS, 1, height, width), DType::F32, &Device::Cpu)?;
        let latents = Tensor::cat(&[mask.pad_with_zeros(1, 0, frames - 1)?, latents], 0)?;
        Ok(FirstFrame { latents, embeds })
    }
}
