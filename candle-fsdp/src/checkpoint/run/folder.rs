//! The folder of a run: which checkpoints it has, and adding and removing them.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use crate::checkpoint::format::{Best, MANIFEST, is_own_file};
use crate::checkpoint::fs::{Scratch, names_in, rename, rename_aside, sync_folder};
use crate::error::{Error, Result};

const DAMAGED: &str = ".damaged";

pub(crate) fn path_of(folder: &Path, step: u64) -> PathBuf {
    folder.join(name_of(step))
}

fn name_of(step: u64) -> String {
    format!("step-{step:08}")
}

fn step_of(name: &str) -> Option<u64> {
    name.strip_prefix("step-")?.parse().ok().filter(|step| name_of(*step) == name)
}

/// The steps that have been published, newest first.
pub(crate) fn steps(folder: &Path) -> Result<Vec<u64>> {
    let names = names_in(folder).map_err(Error::io(folder))?;
    let mut steps: Vec<u64> = names.iter().filter_map(|name| step_of(name)).collect();
    steps.sort_unstable_by(|a, b| b.cmp(a));
    Ok(steps)
}

/// Whether a checkpoint was ever found damaged here.
pub(super) fn has_set_aside(folder: &Path) -> Result<bool> {
    let names = names_in(folder).map_err(Error::io(folder))?;
    Ok(names
        .iter()
        .any(|name| name.split_once(DAMAGED).is_some_and(|(was, _)| step_of(was).is_some())))
}

/// Renames a damaged checkpoint, so that its step can be saved again and it does not count as kept.
pub(super) fn set_aside(folder: &Path, step: u64) -> Result<()> {
    rename_aside(&[path_of(folder, step)], DAMAGED).map(drop)
}

/// Which checkpoints a run keeps.
#[derive(Clone, Copy, Default)]
pub(super) struct Kept {
    /// How many of the latest, unless that is all.
    pub last: Option<NonZeroUsize>,
    /// One more, however old it is.
    pub best: Option<Best>,
}

/// Renames a complete checkpoint to the name of its step, and prunes.
pub(super) fn publish(folder: &Path, whole: &Path, step: u64, kept: Kept) -> Result<()> {
    rename(whole, &path_of(folder, step))?;
    prune(folder, step, kept)
}

/// Makes the name of `step` durable, and then removes the checkpoints up to that step that are not `kept`.
pub(super) fn prune(folder: &Path, step: u64, kept: Kept) -> Result<()> {
    sync_folder(folder)?;
    let Some(last) = kept.last else { return Ok(()) };
    let older =
        steps(folder)?.into_iter().filter(|old| *old <= step).map(|old| path_of(folder, old));
    let best = kept.best.map(|best| path_of(folder, best.step));
    let older = older.filter(|path| path.join(MANIFEST).is_file()).skip(last.get());
    for path in older.filter(|path| Some(path) != best.as_ref()) {
        if let Err(cause) = remove(folder, &path) {
            crate::warn!("an old checkpoint stays: {cause}");
        }
    }
    Ok(())
}

fn remove(folder: &Path, checkpoint: &Path) -> Result<()> {
    let names = names_in(checkpoint).map_err(Error::io(checkpoint))?;
    if checkpoint.is_symlink() || !names.iter().all(|name| is_own_file(name)) {
        return Err(Error::Checkpoint(format!(
            "{} is a link, or holds files that are not a checkpoint's",
            checkpoint.display()
        )));
    }
    // The checkpoint is moved before it is removed, so that a kill cannot leave half of it under
    // its name.
    let bin = Scratch::new(folder)?;
    rename(checkpoint, &bin.0.join("old"))
}
