//! The parts of a Wan pipeline beside its transformer: the VAE, the encoders and the scheduler.
//!
//! Every rank must make the same calls, unless a method says otherwise. Rank 0 alone reads.

mod first_frame;
mod places;
mod preprocessor;
mod text;

use anyhow::{Context, Result, ensure};
use candle_core::DType;
use candle_fsdp::{Group, ModelFiles};
use candle_fsdp_models::wan::vae::{self, Decoder, Encoder, VaeConfig};
use candle_fsdp_models::wan::{Clip, Umt5, WanConfig};
use sha2::{Digest, Sha256};

pub use self::first_frame::FirstFrames;
use self::places::Places;
use self::preprocessor::Preprocessor;
pub use self::text::TextEncoder;
use crate::args::{ModelArgs, PartArgs};
use crate::text_file;

/// What a cache of encoded clips depends on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Vae,
    /// UMT5 and its tokenizer.
    Text,
    /// CLIP and its preprocessor.
    Image,
}

/// Finds each part when it is asked for, so that a part which is not needed may be absent.
pub struct Pipeline {
    places: Places,
    config: WanConfig,
    dtype: DType,
    group: Group,
}

impl Pipeline {
    /// `config` is that of the transformer, which the parts must fit.
    pub fn new(
        model: &ModelArgs,
        parts: &PartArgs,
        config: &WanConfig,
        group: &Group,
    ) -> Result<Self> {
        ensure!(
            parts.image_encoder.is_none() || config.image_dim().is_some(),
            "--image-encoder is for Wan 2.1 image-to-video, and this model takes no tokens of an image"
        );
        Ok(Self {
            places: Places::new(model, parts, group)?,
            config: config.clone(),
            dtype: model.compute_dtype_of(group),
            group: group.clone(),
        })
    }

    /// What the text and image encoders compute in.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// A digest of a part's contents, which stays the same when the files move.
    pub fn identity(&self, part: Part) -> Result<String> {
        let (source, beside) = match part {
            Part::Vae => (self.places.vae(&self.config)?, None),
            Part::Text => (self.places.text_encoder()?, Some(self.places.tokenizer()?)),
            Part::Image => (self.places.image_encoder()?, self.places.preprocessor()?),
        };
        let weights = ModelFiles::open(source, &self.group)?.digest()?;
        let digest = Sha256::new().chain_update(weights).chain_update(beside.unwrap_or_default());
        Ok(digest.finalize()[..8].iter().map(|byte| format!("{byte:02x}")).collect())
    }

    /// It reads no weights.
    pub fn vae_config(&self) -> Result<VaeConfig> {
        Ok(self.open_vae()?.1)
    }

    pub fn vae_encoder(&self) -> Result<Encoder> {
        let (files, config) = self.open_vae()?;
        Ok(Encoder::new(&config, files.var_builder(DType::F32)?)?)
    }

    pub fn vae_decoder(&self) -> Result<Decoder> {
        let (files, config) = self.open_vae()?;
        Ok(Decoder::new(&config, files.var_builder(DType::F32)?)?)
    }

    fn open_vae(&self) -> Result<(ModelFiles, VaeConfig)> {
        let source = self.places.vae(&self.config)?;
        let (files, config) = vae::open(source.clone(), &self.group)?;
        let (own, wanted) = (config.latent_channels(), self.config.out_channels());
        ensure!(
            own == wanted,
            "the VAE {source} has {own} channels, but the model needs {wanted}; of the released models, \
             only TI2V-5B takes the VAE of Wan 2.2"
        );
        Ok((files, config))
    }

    /// It checks the files, and reads no weights yet.
    pub fn text_encoder(&self) -> Result<TextEncoder> {
        let source = self.places.text_encoder()?;
        let model = Umt5::open(ModelFiles::open(source.clone(), &self.group)?, &self.group)?;
        let (own, wanted) = (model.width(), self.config.text_dim());
        ensure!(
            own == wanted,
            "the text encoder {source} has a width of {own}, but the model needs {wanted}"
        );
        TextEncoder::new(model, self.places.tokenizer()?, self)
    }

    /// It loads CLIP if the model takes that.
    pub fn first_frames(&self) -> Result<FirstFrames> {
        let clip = self.config.image_dim().map(|width| self.clip(width)).transpose()?;
        FirstFrames::new(&self.config, clip)
    }

    fn clip(&self, wanted: usize) -> Result<(Clip, Preprocessor)> {
        let source = self.places.image_encoder()?;
        let files = ModelFiles::open(source.clone(), &self.group)?;
        let [_, own] = Clip::check(files.clone())?;
        ensure!(
            own == wanted,
            "the image encoder {source} has a width of {own}, but the model needs {wanted}"
        );
        let preprocessor = match self.places.preprocessor()? {
            Some(json) => Preprocessor::from_config(text_file::json(Some(json))?).context(
                "the pipeline's image_processor/preprocessor_config.json cannot be used",
            )?,
            None => Preprocessor::Original,
        };
        Ok((Clip::load(files, self.dtype)?, preprocessor))
    }

    /// The pipeline's `scheduler_config.json`, which only diffusers' layout has.
    pub fn scheduler_config(&self) -> Result<Option<serde_json::Value>> {
        let json = self.places.scheduler()?.map(|json| text_file::json(Some(json)));
        json.transpose().context("the pipeline's scheduler/scheduler_config.json cannot be read")
    }
}
