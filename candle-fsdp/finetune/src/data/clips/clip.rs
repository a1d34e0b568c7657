//! The tensors of one clip, and whether the model can take them.

use anyhow::{Context, Result, bail, ensure};
use candle_fsdp_models::wan::WanConfig;
use serde::{Deserialize, Serialize};

use super::header::{Header, Stored};

/// The width of UMT5-XXL, which encodes the text of every released Wan.
const RELEASED_TEXT_DIM: usize = 4096;

#[derive(Serialize, Deserialize)]
pub struct Clip {
    /// The name of its file, or the one that `wan-encode` would give that.
    pub name: String,
    pub latents: Stored,
    pub text: Stored,
    /// The text is padded with zeros to this many tokens.
    pub text_tokens: usize,
    pub image_latents: Option<Stored>,
    pub image_embeds: Option<Stored>,
    pub noise: Option<Stored>,
    pub sigma: Option<f32>,
    /// The weight of each latent pixel in the loss, from 0 to 255.
    pub mask: Option<Stored>,
    /// How many samples of an epoch it is.
    pub repeats: usize,
}

impl Clip {
    /// Finds the tensors in a file that holds all of a clip.
    pub fn plain(file: &Header, config: &WanConfig) -> Result<Self> {
        let latents = file.find("latents")?.context("it has no `latents`")?;
        let text = file.find("prompt_embeds")?.context("it has no `prompt_embeds`")?;
        // The released models were trained to attend to the padding too.
        let padded = if config.text_dim() == RELEASED_TEXT_DIM { config.text_len() } else { 0 };
        Ok(Self {
            name: file.name(),
            latents,
            text_tokens: text.shape.first().copied().unwrap_or(0).max(padded),
            text,
            image_latents: file.find("image_latents")?,
            image_embeds: file.find("image_embeds")?,
            noise: file.find("noise")?,
            sigma: file.find("sigma")?.map(read_sigma).transpose()?,
            mask: None,
            repeats: 1,
        })
    }

    /// Checks every shape, and leaves out the inputs that this model does not have.
    pub fn for_model(mut self, config: &WanConfig) -> Result<Self> {
        let (Self { latents, text, .. }, channels, text_dim) =
            (&self, config.out_channels(), config.text_dim());
        ensure!(
            matches!((&*latents.shape, &*text.shape), (&[c, _, _, _], &[(1..), dim]) if c == channels && dim == text_dim),
            "`{}` is {:?} and `{}` is {:?}, but the model takes [{channels}, frames, height, width] and [tokens, {text_dim}]",
            latents.name,
            latents.shape,
            text.name,
            text.shape
        );
        let [frames, height, width] = self.size();
        config.grid([frames, height, width])?;
        ensure!(
            text.shape[0] <= self.text_tokens,
            "its text has {} tokens, but the model takes {}",
            text.shape[0],
            self.text_tokens
        );
        ensure!(
            self.noise.as_ref().is_none_or(|noise| noise.shape == latents.shape),
            "`noise` does not have the shape of `latents`"
        );

        let wanted = [config.conditioning_channels(), frames, height, width];
        match &self.image_latents {
            _ if wanted[0] == 0 => self.image_latents = None,
            Some(stored) if stored.shape == wanted => {}
            Some(Stored { name, shape, .. }) => {
                bail!("`{name}` is {shape:?}, but the model takes {wanted:?}")
            }
            None => bail!(
                "the model is image-to-video, but there are no latents of a first frame: add `image_latents`, \
                 encode the videos for this model, or cache them with musubi-tuner's --i2v"
            ),
        }
        match (&self.image_embeds, config.image_dim()) {
            (_, None) => self.image_embeds = None,
            (Some(Stored { name, shape, .. }), Some(wanted)) => ensure!(
                matches!(**shape, [(1..), dim] if dim == wanted),
                "`{name}` is {shape:?}, but the model takes [tokens, {wanted}]"
            ),
            (None, Some(_)) => bail!(
                "the model takes CLIP's tokens of the first frame, but there are none: add `image_embeds`, \
                 encode the videos for this model, or cache them with musubi-tuner's --clip"
            ),
        }
        Ok(self)
    }

    /// The frames, height and width of the latents.
    pub fn size(&self) -> [usize; 3] {
        [1, 2, 3].map(|axis| self.latents.shape[axis])
    }

    pub fn tensors(&self) -> impl Iterator<Item = &Stored> {
        let optional = [&self.image_latents, &self.image_embeds, &self.noise, &self.mask]
            .into_iter()
            .flatten();
        [&self.latents, &self.text].into_iter().chain(optional)
    }

    pub fn is_image(&self) -> bool {
        self.size()[0] == 1
    }
}

fn read_sigma(stored: Stored) -> Result<f32> {
    ensure!(stored.shape.iter().all(|dim| *dim == 1), "`sigma` is not one number");
    let sigma: f32 = stored.read()?.reshape(())?.to_scalar()?;
    ensure!((0. ..=1.).contains(&sigma), "`sigma` is {sigma}, but must be from 0 to 1");
    Ok(sigma)
}
