//! Giving the files of a cache the names of musubi-tuner's, in the folder around it.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::cache;
use crate::data::clips::EncodedClip;

/// The hidden folder of the cache, within the output.
pub const CACHE: &str = ".wan-encode";
/// The names that were given, in the cache.
const NAMES: &str = "names.json";
/// The path of the folder that was encoded, in the cache.
const SOURCE: &str = "source.txt";
const TEXT_SUFFIX: &str = "_wan_te.safetensors";
/// The most bytes that Linux allows in a name.
const NAME_LIMIT: usize = 255;

fn given_names(output: &Path) -> BTreeSet<String> {
    let json = std::fs::read(output.join(CACHE).join(NAMES)).unwrap_or_default();
    serde_json::from_slice(&json).unwrap_or_default()
}

fn is_safetensors(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("safetensors"))
}

/// Makes the folder, which must hold no clips but those of an earlier run on `input`.
pub fn prepare(input: &Path, output: &Path) -> Result<()> {
    let entries = std::fs::create_dir_all(output).and_then(|()| output.read_dir());
    let given = given_names(output);
    // A folder that is gone may have been moved to `input`.
    let source = std::fs::read(output.join(CACHE).join(SOURCE)).map(OsString::from_vec);
    if let Ok(source) = source.and_then(std::fs::canonicalize) {
        ensure!(
            source == input.canonicalize()?,
            "{} has the clips of {}, which these would replace: encode into another folder, and give finetune both",
            output.display(),
            source.display()
        );
    }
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
pub fn publish(input: &Path, output: &Path, clips: &[EncodedClip]) -> Result<()> {
    let (links, earlier, cache) = (links(clips), given_names(output), output.join(CACHE));
    cache::write(&cache.join(SOURCE), input.canonicalize()?.as_os_str().as_encoded_bytes())?;
    // Every name is on record before its file exists, so that a run which is killed here can be run again.
    let all = BTreeSet::from_iter(earlier.iter().chain(links.keys()));
    cache::write(&cache.join(NAMES), &serde_json::to_vec(&all)?)?;
    // Texts go first and come last. Clips without theirs are refused, so a half-done folder never passes for a whole one.
    let is_text = |name: &str| name.ends_with(TEXT_SUFFIX);
    let names =
        output.read_dir()?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    let (mut old, mut new) =
        (Vec::from_iter(names.filter(|name| earlier.contains(name))), Vec::from_iter(&links));
    old.sort_by_key(|name| !is_text(name));
    new.sort_by_key(|(name, _)| is_text(name));
    for path in old.iter().map(|name| output.join(name)) {
        std::fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
    }
    for (name, file) in new {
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

fn stem(clip: &EncodedClip) -> &str {
    clip.source.file_stem().and_then(|stem| stem.to_str()).unwrap_or_default()
}

/// The file of the cache that each name stands for.
fn links(clips: &[EncodedClip]) -> BTreeMap<String, &PathBuf> {
    let texts = clips.iter().map(|clip| (format!("{}{TEXT_SUFFIX}", stem(clip)), &clip.text));
    clips.iter().map(|clip| (clip.name.clone(), &clip.latents)).chain(texts).collect()
}

/// Refuses clips that cannot all have their names in one folder.
pub fn check_names(clips: &[EncodedClip]) -> Result<()> {
    let mut owners = BTreeMap::new();
    for clip in clips {
        let own = clip.source.display();
        ensure!(
            clip.name.len() <= NAME_LIMIT,
            "the clip of {own} would get too long a name: shorten that"
        );
        // A clip's text is looked for under its name without the size, and then under its stem.
        let without_size = clip.name.rsplitn(3, '_').nth(2).unwrap_or_default();
        for name in [stem(clip), without_size] {
            if let Some(other) =
                owners.insert(name, &clip.source).filter(|other| **other != clip.source)
            {
                bail!(
                    "the clips of {} and {own} would get the same names: rename one",
                    other.display()
                );
            }
        }
    }
    Ok(())
}
