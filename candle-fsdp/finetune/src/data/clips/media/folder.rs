//! The videos, images, captions and masks of a folder.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use candle_fsdp::warn;

use crate::data::clips::folder::is_subfolder;
use crate::data::source::visible_entries;

const IMAGES: [&str; 5] = ["bmp", "jpeg", "jpg", "png", "webp"];
const VIDEOS: [&str; 13] =
    ["apng", "avi", "flv", "gif", "m4v", "mkv", "mov", "mp4", "mpeg", "mpg", "ogv", "webm", "wmv"];
/// The files that are expected beside videos, and need no warning.
const COMPANIONS: [&str; 6] = ["caption", "json", "jsonl", "safetensors", "toml", "txt"];

pub fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

fn name(path: &Path) -> &[u8] {
    path.file_name().unwrap_or_default().as_encoded_bytes()
}

pub fn is_image(path: &Path) -> bool {
    IMAGES.contains(&&*extension(path))
}

fn is_media(path: &Path) -> bool {
    (is_image(path) || VIDEOS.contains(&&*extension(path))) && !path.is_dir()
}

/// `folder` if it has videos or images, or else its subfolders that do and are not among the `others`.
pub fn with_media(folder: &Path, others: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let has_media = |entries: &[PathBuf]| entries.iter().any(|path| is_media(path));
    let entries = visible_entries(folder)?;
    if has_media(&entries) {
        return Ok(vec![folder.into()]);
    }
    let mut found = Vec::new();
    for path in entries.into_iter().filter(|path| is_subfolder(path, others)) {
        if has_media(&visible_entries(&path).with_context(|| path.display().to_string())?) {
            found.push(path);
        }
    }
    Ok(found)
}

/// A fault for each file that would share another's caption, as a thumbnail would its video's.
pub fn namesakes(files: &[&PathBuf]) -> Vec<String> {
    let mut seen = BTreeMap::new();
    let fault = |path: &&PathBuf| {
        let other = seen.insert(path.with_extension(""), path.to_path_buf())?;
        Some(format!("{}: only its extension tells it from {}", path.display(), other.display()))
    };
    files.iter().filter_map(fault).collect()
}

pub struct Folder {
    path: PathBuf,
    /// In order, so that those with one start lie together.
    entries: Vec<PathBuf>,
}

impl Folder {
    pub fn read(path: &Path) -> Result<Self> {
        let entries = visible_entries(path);
        let entries = entries.with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self { path: path.into(), entries })
    }

    /// The videos and images. It warns of whatever else may have been meant as one.
    pub fn media(&self, others: &[PathBuf]) -> Vec<&PathBuf> {
        let (media, rest): (Vec<_>, Vec<_>) = self.entries.iter().partition(|path| is_media(path));
        let is_unexpected = |path: &&PathBuf| match path.is_dir() {
            true => {
                is_subfolder(path, others)
                    && with_media(path, others).is_ok_and(|found| !found.is_empty())
            }
            false => !COMPANIONS.contains(&&*extension(path)),
        };
        for path in rest.into_iter().filter(is_unexpected) {
            warn!("{} is not a video or an image, and is left out", path.display());
        }
        media
    }

    /// The entries whose names start with the stem of `media`, each with the rest of its name.
    fn named_after<'a>(&'a self, media: &Path) -> impl Iterator<Item = (&'a PathBuf, &'a [u8])> {
        let stem = media.file_stem().unwrap_or_default().as_encoded_bytes().to_vec();
        let first = self.entries.partition_point(|path| name(path) < &stem[..]);
        let with_rest = move |path: &'a PathBuf| Some((path, name(path).strip_prefix(&stem[..])?));
        self.entries[first..].iter().map_while(with_rest)
    }

    /// The file with the stem of `media` and this `ending`, which may be in capitals.
    pub fn beside(&self, media: &Path, ending: &str) -> Option<&PathBuf> {
        let all = self
            .named_after(media)
            .filter(|(_, rest)| rest.eq_ignore_ascii_case(ending.as_bytes()));
        all.max_by_key(|(_, rest)| *rest == ending.as_bytes()).map(|(path, _)| path)
    }

    /// The image with the stem of `media`, or else the `default`.
    pub fn mask_of(&self, media: &Path, default: Option<&Path>) -> Option<PathBuf> {
        let mut all = self.named_after(media).map(|(path, _)| &**path);
        let found = all.find(|path| is_image(path) && path.file_stem() == media.file_stem());
        if found.or(default).is_none() {
            let (folder, media) = (self.path.display(), media.display());
            warn!("{folder} has no mask for {media}, so all of its picture counts");
        }
        found.or(default).map(Into::into)
    }
}
