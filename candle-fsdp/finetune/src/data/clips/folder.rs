//! Finding the clips of a folder.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use candle_fsdp_models::wan::WanConfig;

use super::clip::Clip;
use super::header::Header;
use super::musubi::{self, Cached};
use crate::data::source::{cannot_train_on, visible_entries};

/// The folder's clips, in the order of their paths. Subfolders that are among the `others` are not read.
pub fn clips(
    folder: &Path,
    others: &[PathBuf],
    skip_unusable: bool,
    config: &WanConfig,
) -> Result<Vec<Clip>> {
    let (mut clips, mut uncaptioned, mut foreign) = (Vec::new(), Vec::new(), Vec::new());
    let (files, too_deep) = files(folder, others).with_context(|| cannot_train_on(folder))?;
    for path in files {
        let mut add = || {
            let file = Header::read(&path)?;
            let is_plain = file.contents.info("latents").is_some();
            match if is_plain { None } else { musubi::read(&file, config)? } {
                None => clips.push(Clip::plain(&file, config)?.for_model(config)?),
                Some(Cached::Clip(clip)) => clips.push(clip.for_model(config)?),
                Some(Cached::Text) => {}
                Some(Cached::Uncaptioned) => uncaptioned.push(file.path),
                Some(Cached::OfAnotherModel) => foreign.push(file.path),
            }
            anyhow::Ok(())
        };
        add().with_context(|| cannot_train_on(&path))?;
    }
    let complaint = |paths: &[PathBuf], cause: &str| {
        Some(format!("{} file(s), such as {}, {cause}", paths.len(), paths.first()?.display()))
    };
    let unusable = [
        complaint(&uncaptioned, "have no _wan_te.safetensors with their text beside them"),
        complaint(
            &too_deep,
            "lie in subfolders that are not read: those of a subfolder, or of a folder with clips of its own",
        ),
    ];
    // musubi-tuner keeps the caches of several models in one folder.
    let mut complaints = unusable
        .iter()
        .flatten()
        .cloned()
        .chain(complaint(&foreign, "were cached for another kind of model"));
    if clips.is_empty() {
        let cause = complaints.next().unwrap_or("it has text but no latents".into());
        bail!("{}: {cause}", cannot_train_on(folder));
    }
    if let Some(cause) = unusable.iter().flatten().next().filter(|_| !skip_unusable) {
        bail!("{}: {cause}; --skip-unusable leaves them out", cannot_train_on(folder));
    }
    complaints.for_each(|complaint| candle_fsdp::warn!("{complaint}, and are left out"));
    Ok(clips)
}

/// The folder's own files or, if it has none, those of its subfolders; and the clips that lie deeper.
fn files(folder: &Path, others: &[PathBuf]) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    ensure!(
        !folder.is_file(),
        "a Wan trains on a folder with a .safetensors file for each clip, a folder of videos, or a dataset file in TOML"
    );
    let is_read = |path: &PathBuf| is_subfolder(path, others);
    let mut entries = visible_entries(folder)?;
    let mut files = safetensors(&entries);
    if files.is_empty() {
        if let Some(link) = entries.iter().find(|path| path.is_symlink() && !path.exists()) {
            bail!("{} is a link that leads nowhere", link.display());
        }
        for subfolder in std::mem::take(&mut entries).into_iter().filter(is_read) {
            let name = subfolder.display();
            let inner = visible_entries(&subfolder).with_context(|| name.to_string())?;
            let found = safetensors(&inner);
            if found.is_empty() {
                candle_fsdp::warn!("{name} has no .safetensors files of its own, and is left out");
            }
            files.extend(found);
            entries.extend(inner);
        }
    }
    // Links may lead in a circle, or back to what is read.
    let mut seen =
        BTreeSet::from_iter(files.iter().filter_map(|path| path.parent()?.canonicalize().ok()));
    let mut too_deep = Vec::new();
    while let Some(path) = entries.pop() {
        if is_read(&path) && seen.insert(path.canonicalize()?) {
            let inner = visible_entries(&path).unwrap_or_default();
            too_deep.extend(safetensors(&inner).into_iter().filter(|path| is_a_clip(path)));
            entries.extend(inner);
        }
    }
    ensure!(files.len() + too_deep.len() > 0, "it has no .safetensors files, videos or images");
    too_deep.sort();
    Ok((files, too_deep))
}

/// Whether [`clips`] would find any.
pub fn holds_clips(folder: &Path, others: &[PathBuf]) -> bool {
    let entries = visible_entries(folder).unwrap_or_default();
    let mut files = safetensors(&entries);
    if files.is_empty() {
        let subfolders = entries.iter().filter(|path| is_subfolder(path, others));
        files.extend(
            subfolders.flat_map(|path| safetensors(&visible_entries(path).unwrap_or_default())),
        );
    }
    files.iter().any(|path| is_a_clip(path))
}

/// Whether `path` is a folder that is not among the `others`.
pub fn is_subfolder(path: &Path, others: &[PathBuf]) -> bool {
    let is_another = |real: &PathBuf| {
        others.iter().any(|other| other.canonicalize().is_ok_and(|other| other == *real))
    };
    path.is_dir() && path.canonicalize().is_ok_and(|real| !is_another(&real))
}

fn is_a_clip(path: &Path) -> bool {
    Header::read(path)
        .is_ok_and(|file| file.contents.info("latents").is_some() || musubi::has_latents(&file))
}

fn safetensors(paths: &[PathBuf]) -> Vec<PathBuf> {
    let is_safetensors = |path: &&PathBuf| {
        path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("safetensors"))
    };
    paths.iter().filter(is_safetensors).cloned().collect()
}
