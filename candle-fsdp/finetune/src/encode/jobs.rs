//! Which files of the cache the data needs, and which of those are missing.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use candle_fsdp::{read_header, say};
use candle_fsdp_models::wan::WanConfig;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::cache::Cache;
use super::survey::{Survey, Surveyed};
use crate::data::cannot_train_on;
use crate::data::clips::EncodedClip;
use crate::data::clips::media::{Cut, Geometry};
use crate::pipeline::{Part, Pipeline};
use crate::video::Video;

/// What the cache's files depend on, beside the data.
pub struct Encoders {
    text: Value,
    clips: Value,
    geometry: Geometry,
}

impl Encoders {
    /// It also checks that each part is there. Without `has_files`, only the text encoder need be.
    pub fn identify(pipeline: &Pipeline, config: &WanConfig, has_files: bool) -> Result<Self> {
        let dtype = pipeline.dtype().as_str();
        let text = json!([pipeline.identity(Part::Text)?, dtype, config.text_len()]);
        let (mut clips, mut geometry) = (Value::Null, Geometry::released(config));
        if has_files {
            let vae = pipeline.vae_config()?;
            let image = config.image_dim().map(|_| pipeline.identity(Part::Image)).transpose()?;
            let image = image.map(|image| (image, dtype));
            clips = json!([
                pipeline.identity(Part::Vae)?,
                format!("{vae:?}"),
                config.conditioning_channels(),
                image
            ]);
            geometry = Geometry::new(config, vae.spatial_factor(), vae.temporal_factor());
        }
        Ok(Self { text, clips, geometry })
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Jobs {
    /// The captions to encode, by the file that each goes in.
    pub captions: BTreeMap<PathBuf, String>,
    pub files: Vec<Survey>,
    pub clips: BTreeMap<PathBuf, Job>,
}

#[derive(Serialize, Deserialize)]
pub struct Job {
    /// An index of [`Jobs::files`].
    pub file: usize,
    pub cut: Cut,
    /// If the file is a mask, the pixels along each side of a latent pixel.
    pub mask_factor: Option<usize>,
}

fn is_missing(path: &Path) -> bool {
    read_header(path).is_err()
}

impl Jobs {
    /// Returns the path of the encoded caption.
    pub fn add_caption(&mut self, caption: &str, encoders: &Encoders, cache: &Cache) -> PathBuf {
        let path = cache.path(json!([encoders.text, caption]), "safetensors");
        if is_missing(&path) {
            self.captions.insert(path.clone(), caption.into());
        }
        path
    }

    /// Returns the clips of the `files`, and says how much of each they use.
    pub fn add_files(
        &mut self,
        files: &[Surveyed],
        config: &WanConfig,
        encoders: &Encoders,
        cache: &Cache,
    ) -> Result<Vec<EncodedClip>> {
        let mut clips = Vec::new();
        for file @ Surveyed { item, own, mask } in files.iter().filter(|file| file.item.repeats > 0)
        {
            let (cuts, shown) = (file.cuts(encoders.geometry), item.path.display());
            if cuts.is_empty() {
                let count = own.video.frame_count();
                candle_fsdp::warn!(
                    "{shown} has {count} frame(s), which fit none of the lengths, and is left out"
                );
                continue;
            }
            say(format_args!("{shown}: {}", describe(&own.video, &cuts)));
            let texts = Vec::from_iter(
                item.captions.iter().map(|caption| self.add_caption(caption, encoders, cache)),
            );
            let stem = item.path.file_stem().unwrap_or_default().to_string_lossy();
            for cut in cuts {
                config
                    .grid(encoders.geometry.latent_size(&cut))
                    .with_context(|| cannot_train_on(&item.path))?;
                let inputs = json!([
                    encoders.clips,
                    own.digest,
                    own.video.numbers(cut.frames.clone()),
                    cut.size
                ]);
                let latents =
                    self.add_clip(cache.path(inputs, "safetensors"), own, cut.clone(), None);
                let mask = mask.as_ref().map(|mask| {
                    let path = cache.path(
                        json!([encoders.geometry.factor, mask.digest, cut.size]),
                        "safetensors",
                    );
                    self.add_clip(
                        path,
                        mask,
                        Cut { frames: 0..1, size: cut.size },
                        Some(encoders.geometry.factor),
                    )
                });
                let part = match own.video.is_image() {
                    true => String::new(),
                    false => format!("_{:05}-{:03}", cut.frames.start, cut.frames.len()),
                };
                clips.extend(texts.iter().map(|text| EncodedClip {
                    source: item.path.clone(),
                    name: format!(
                        "{stem}{part}_{:04}x{:04}_wan.safetensors",
                        cut.size[0], cut.size[1]
                    ),
                    latents: latents.clone(),
                    text: text.clone(),
                    mask: mask.clone(),
                    repeats: item.repeats,
                }));
            }
        }
        Ok(clips)
    }

    fn add_clip(
        &mut self,
        path: PathBuf,
        file: &Survey,
        cut: Cut,
        mask_factor: Option<usize>,
    ) -> PathBuf {
        if is_missing(&path) && !self.clips.contains_key(&path) {
            // The clips of a file mostly follow each other, and then share one copy of its survey.
            if self.files.last().is_none_or(|last| last.video != file.video) {
                self.files.push(file.clone());
            }
            self.clips.insert(path.clone(), Job { file: self.files.len() - 1, cut, mask_factor });
        }
        path
    }
}

/// As in `81 frame(s) of 832x480: 5.1 of its 12.0 seconds, at 16 frames a second`.
fn describe(video: &Video, cuts: &[Cut]) -> String {
    let list = |items: Vec<String>| items.join(" and ");
    let sizes = BTreeSet::from_iter(cuts.iter().map(|cut| cut.size));
    let sizes = list(sizes.iter().map(|[width, height]| format!("{width}x{height}")).collect());
    if video.is_image() {
        return format!("an image of {sizes}");
    }
    let lengths = BTreeSet::from_iter(cuts.iter().map(|cut| cut.frames.len()));
    let lengths = list(lengths.iter().map(usize::to_string).collect());
    let clips = if cuts.len() > 1 { format!("{} clips of ", cuts.len()) } else { String::new() };
    let frames = BTreeSet::from_iter(cuts.iter().flat_map(|cut| cut.frames.clone())).len();
    let (seconds, rate) = (video.seconds(), video.rate());
    let used = (frames as f64 / rate).min(seconds);
    let rate = (rate * 100.).round() / 100.;
    format!(
        "{clips}{lengths} frame(s) of {sizes}: {used:.1} of its {seconds:.1} seconds, at {rate} frames a second"
    )
}
