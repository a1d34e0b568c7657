//! Where the clips of videos and images are, once they have been encoded.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_fsdp_models::wan::WanConfig;
use serde::{Deserialize, Serialize};

use super::clip::Clip;
use super::header::Header;
use super::musubi;
use crate::data::source::cannot_train_on;

/// The most samples that one path may come to with its repeats.
const MAX_SAMPLES: usize = 1 << 24;

#[derive(Default, Serialize, Deserialize)]
pub struct Encoded {
    /// The clips of each path of the data that needed encoding.
    clips: BTreeMap<PathBuf, Vec<EncodedClip>>,
    /// What caption dropout puts in the place of a caption.
    pub empty_caption: Option<PathBuf>,
    /// The user's files that were read.
    pub inputs: Vec<PathBuf>,
}

#[derive(Serialize, Deserialize)]
pub struct EncodedClip {
    /// The video or image.
    pub source: PathBuf,
    /// The name that its latents would have in musubi-tuner's cache.
    pub name: String,
    pub latents: PathBuf,
    pub text: PathBuf,
    pub mask: Option<PathBuf>,
    pub repeats: usize,
}

impl Encoded {
    /// The clips are put in the order that they have in the output of `wan-encode`, so both train alike.
    pub fn add(&mut self, path: &Path, mut clips: Vec<EncodedClip>) -> Result<()> {
        let samples: usize = clips.iter().map(|clip| clip.repeats).sum();
        ensure!(samples > 0, "none of its files gives a clip");
        ensure!(
            samples <= MAX_SAMPLES,
            "it has {samples} samples with their repeats, past the limit of {MAX_SAMPLES}"
        );
        clips.sort_by(|one, other| one.name.cmp(&other.name));
        self.clips.insert(path.into(), clips);
        Ok(())
    }

    pub fn clips_of(&self, path: &Path) -> Option<&[EncodedClip]> {
        self.clips.get(path).map(|clips| &clips[..])
    }
}

impl EncodedClip {
    pub(super) fn open(&self, config: &WanConfig) -> Result<Clip> {
        let open = || {
            let mask = self.mask.as_ref().map(|path| musubi::tensor(path, "mask")).transpose()?;
            let clip = musubi::clip(&Header::read(&self.latents)?, &self.text, config)?;
            Clip { name: self.name.clone(), mask, repeats: self.repeats, ..clip }.for_model(config)
        };
        open().with_context(|| cannot_train_on(&self.source))
    }
}
