//! musubi-tuner's cache: a file of latents for each clip or image, and one of text for each caption.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_fsdp_models::wan::WanConfig;

use super::clip::Clip;
use super::header::{Header, Stored};

const LATENTS_SUFFIX: &str = "_wan.safetensors";
const TEXT_SUFFIX: &str = "_wan_te.safetensors";

pub enum Cached {
    Clip(Box<Clip>),
    Text,
    /// Latents whose caption was never encoded.
    Uncaptioned,
    /// One folder can hold the caches of several kinds of model.
    OfAnotherModel,
}

/// What a file of the cache holds, or `None` if the file is not part of a cache.
pub fn read(file: &Header, config: &WanConfig) -> Result<Option<Cached>> {
    let architecture = file.contents.metadata().as_ref().and_then(|all| all.get("architecture"));
    if architecture.is_some_and(|architecture| !architecture.starts_with("wan")) {
        return Ok(Some(Cached::OfAnotherModel));
    }
    if find(file, "varlen_t5")?.is_some() {
        return Ok(Some(Cached::Text));
    }
    if !has_latents(file) {
        return Ok(None);
    }
    let names = file.contents.offset_keys();
    ensure!(
        !names.iter().any(|name| ["latents_control", "f_indices"].contains(&role(name))),
        "it was cached for Fun-Control or one-frame training, which are not implemented"
    );
    let Some(path) = text_files(&file.path)?.into_iter().find(|path| path.exists()) else {
        return Ok(Some(Cached::Uncaptioned));
    };
    Ok(Some(Cached::Clip(Box::new(clip(file, &path, config)?))))
}

/// The clip of a `file` of latents, and of the file that has its `text`.
pub fn clip(file: &Header, text: &Path, config: &WanConfig) -> Result<Clip> {
    Ok(Clip {
        name: file.name(),
        latents: find(file, "latents")?.context("it has no `latents_*`")?,
        text: tensor(text, "varlen_t5")
            .with_context(|| format!("its text is {}", text.display()))?,
        text_tokens: config.text_len(),
        image_latents: find(file, "latents_image")?,
        image_embeds: find(file, "clip")?,
        noise: None,
        sigma: None,
        mask: None,
        repeats: 1,
    })
}

pub fn tensor(path: &Path, role: &str) -> Result<Stored> {
    find(&Header::read(path)?, role)?.with_context(|| format!("it has no `{role}_*`"))
}

pub fn has_latents(file: &Header) -> bool {
    file.contents.offset_keys().iter().any(|name| role(name) == "latents")
}

/// Caching again in another dtype keeps both tensors. This takes the more precise.
fn find(file: &Header, wanted: &str) -> Result<Option<Stored>> {
    let found = file.contents.tensors().into_iter().filter(|(name, _)| role(name) == wanted);
    let best = found.map(|(name, info)| (info.dtype.bitsize(), name)).max();
    best.map_or(Ok(None), |(_, name)| file.find(&name))
}

/// A tensor's name without its size and dtype: `latents_image` of `latents_image_21x60x104_bfloat16`.
fn role(name: &str) -> &str {
    let dtypes = ["_bfloat", "_float", "_int"];
    let end = dtypes.iter().find_map(|dtype| name.find(dtype)).unwrap_or(0);
    without_numbers(&name[..end], 'x').unwrap_or(&name[..end])
}

/// The files that may hold the text of `{stem}_{W}x{H}`. A video's stem ends in `_{start}-{frames}`, which its
/// text file lacks. An image's name may end so too, and only musubi-tuner's own settings could tell them apart.
fn text_files(latents: &Path) -> Result<Vec<PathBuf>> {
    let name = latents.file_name().unwrap_or_default().to_string_lossy();
    let stem = name.strip_suffix(LATENTS_SUFFIX).and_then(|rest| without_numbers(rest, 'x'));
    let stem = stem.with_context(|| {
        format!("it holds musubi-tuner's latents, but its name does not end in _WIDTHxHEIGHT{LATENTS_SUFFIX}, so its text cannot be found")
    })?;
    let stems = [Some(stem), without_numbers(stem, '-')].into_iter().flatten();
    Ok(stems.map(|stem| latents.with_file_name(format!("{stem}{TEXT_SUFFIX}"))).collect())
}

/// What comes before a last part such as `_0832x0480`.
fn without_numbers(name: &str, separator: char) -> Option<&str> {
    let (rest, last) = name.rsplit_once('_')?;
    let is_number = |part: &str| part.parse::<u64>().is_ok();
    (last.contains(separator) && last.split(separator).all(is_number)).then_some(rest)
}
