//! Where each part of a pipeline is: at its flag, in diffusers' folders, or under Wan-AI's names.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use candle_fsdp::{Group, ModelFiles, Source};
use candle_fsdp_models::wan::WanConfig;

use crate::args::{ModelArgs, PartArgs};

const TOKENIZER: &str = "tokenizer.json";
/// The folders in which a pipeline keeps a transformer.
const TRANSFORMERS: [&str; 4] =
    ["transformer", "transformer_2", "high_noise_model", "low_noise_model"];

pub struct Places {
    flags: PartArgs,
    /// The top of the pipeline.
    top: Source,
    files: ModelFiles,
    group: Group,
}

impl Places {
    pub fn new(model: &ModelArgs, flags: &PartArgs, group: &Group) -> Result<Self> {
        // Without a subfolder, the top of a diffusers pipeline would mean its transformer.
        let top = match (&flags.pipeline, group.share(|| folder_around(&model.model))?) {
            (Some(pipeline), _) => Source::new(pipeline).subfolder(""),
            (None, Some(folder)) => Source::new(folder).subfolder(""),
            (None, None) => model.above_subfolder(),
        };
        let files = ModelFiles::open(top.clone(), group)?;
        Ok(Self { flags: flags.clone(), top, files, group: group.clone() })
    }

    pub fn vae(&self, config: &WanConfig) -> Result<Source> {
        let file =
            if config.has_timestep_per_token() { "Wan2.2_VAE.pth" } else { "Wan2.1_VAE.pth" };
        self.weights(&self.flags.vae, "vae", file)
    }

    pub fn text_encoder(&self) -> Result<Source> {
        self.weights(&self.flags.text_encoder, "text_encoder", "models_t5_umt5-xxl-enc-bf16.pth")
    }

    pub fn image_encoder(&self) -> Result<Source> {
        let file = "models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth";
        self.weights(&self.flags.image_encoder, "image_encoder", file)
    }

    /// `folder` is the part's name in diffusers' layout, and `file` in Wan-AI's.
    fn weights(&self, flag: &Option<PathBuf>, folder: &str, file: &str) -> Result<Source> {
        if let Some(path) = flag {
            return Ok(Source::new(path));
        }
        if self.files.has(&format!("{folder}/config.json"))? {
            return Ok(self.top.clone().join(folder));
        }
        if self.files.has(file)? {
            return Ok(self.top.clone().file(file));
        }
        bail!(
            "{} has neither {folder}/ nor {file}: give --{}, or --pipeline for a model that has all the parts",
            self.top,
            folder.replace('_', "-")
        )
    }

    /// The contents of the `tokenizer.json`.
    pub fn tokenizer(&self) -> Result<Vec<u8>> {
        if let Some(path) = &self.flags.tokenizer {
            let file = self.group.share(|| path.is_file().then(|| std::fs::read(path)).transpose());
            return match file.with_context(|| format!("cannot read {}", path.display()))? {
                Some(bytes) => Ok(bytes),
                None => Ok(ModelFiles::open(Source::new(path), &self.group)?.read(TOKENIZER)?),
            };
        }
        for folder in ["tokenizer", "google/umt5-xxl"] {
            if let Some(bytes) = self.files.read_if_present(&format!("{folder}/{TOKENIZER}"))? {
                return Ok(bytes);
            }
        }
        bail!(
            "{} has no {TOKENIZER} in tokenizer/ or google/umt5-xxl/: give --tokenizer google/umt5-xxl",
            self.top
        )
    }

    pub fn preprocessor(&self) -> Result<Option<Vec<u8>>> {
        Ok(self.files.read_if_present("image_processor/preprocessor_config.json")?)
    }

    pub fn scheduler(&self) -> Result<Option<Vec<u8>>> {
        Ok(self.files.read_if_present("scheduler/scheduler_config.json")?)
    }
}

/// The folder of the pipeline, if `model` is a transformer's file or folder within it.
fn folder_around(model: &Path) -> std::io::Result<Option<PathBuf>> {
    let whole = std::path::absolute(model)?;
    let mut folder = whole.clone();
    if folder.is_file() {
        folder.pop();
    }
    if folder.is_dir() && TRANSFORMERS.iter().any(|name| folder.ends_with(name)) {
        folder.pop();
    }
    Ok((folder != whole).then_some(folder))
}
