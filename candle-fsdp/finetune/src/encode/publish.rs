//! Giving the files of a cache the names of musubi-tuner's, in the folder around it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::cache;
use crate::data::clips::EncodedClip;

/// The hidden folder of the cache, within the output.
pub const CACHE: &str = ".wan-encode";
/// The names that were given, in the cache.
const NAMES: &str = "names.json";

fn given_names(output: &Path) -> BTreeSet<String> {
    let json = std::fs::read(output.join(CACHE).join(NAMES)).unwrap_or_default();
    serde_json::from_slice(&json).unwrap_or_default()
}

fn is_safetensors(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("safetensors"))
}

/// Makes the folder, which must hold no clips but those of an earlier run.
pub fn prepare(output: &Path) -> Result<()> {
    let entries = std::fs::create_dir_all(output).and_then(|()| output.read_dir());
    let given = given_names(output);
    for entry in entries.with_context(|| format!("cannot write in {}", output.display()))? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        ensure!(
            !is_safetensors(name.as_ref()) || name.starts_with('.') || given.contains(&name),
            "{} has encoded files already, such as {name}, which would be trained on too",
            output.display()
        );
    }
    Ok(())
}

/// Links the `clips` into `output`, and removes what an earlier run made of files that have changed or gone.
pub fn publish(output: &Path, clips: &[EncodedClip]) -> Result<()> {
    let (links, earlier, cache) = (links(clips)?, given_names(output), output.join(CACHE));
    // Every name is on record before its file exists, so that a run which is killed here can be run again.
    let all = BTreeSet::from_iter(earlier.iter().chain(links.keys()));
    cache::write(&cache.join(NAMES), &serde_json::to_vec(&all)?)?;
    for entry in output.read_dir()? {
        let entry = entry?;
        if earlier.contains(&*entry.file_name().to_string_lossy()) {
            std::fs::remove_file(entry.path())
                .with_context(|| format!("cannot remove {}", entry.path().display()))?;
        }
    }
    for (name, file) in &links {
        let path = output.join(name);
        // Not every file system has links.
        std::fs::hard_link(file, &path).or_else(|_| cache::write(&path, &std::fs::read(file)?))?;
    }
    cache::write(&cache.join(NAMES), &serde_json::to_vec(&Vec::from_iter(links.keys()))?)?;
    let used = BTreeSet::from_iter(links.values().map(|file| file.file_name()));
    for path in cache.read_dir()?.flatten().map(|entry| entry.path()) {
        if is_safetensors(&path) && !used.contains(&path.file_name()) {
            std::fs::remove_file(path).ok();
        }
    }
    Ok(())
}

/// The file of the cache that each name stands for.
fn links(clips: &[EncodedClip]) -> Result<BTreeMap<String, &PathBuf>> {
    let (mut links, mut owners) = (BTreeMap::new(), BTreeMap::new());
    for clip in clips {
        let stem = clip.source.file_stem().unwrap_or_default().to_string_lossy();
        // A clip's text is looked for under its name without the size, and then under its stem.
        let without_size = clip.name.rsplitn(3, '_').nth(2).unwrap_or_default();
        for name in [&*stem, without_size] {
            if let Some(other) =
                owners.insert(name.to_owned(), &clip.source).filter(|other| **other != clip.source)
            {
                bail!(
                    "the clips of {} and {} would get the same names: rename one",
                    other.display(),
                    clip.source.display()
                );
            }
        }
        links.insert(clip.name.clone(), &clip.latents);
        links.insert(format!("{stem}_wan_te.safetensors"), &clip.text);
    }
    Ok(links)
}
