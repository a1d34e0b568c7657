//! The folder of a run: which checkpoints it has, and adding and removing them.

use std::fs::{File, TryLockError};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::disk::{SCRATCH, Scratch, discard, names_in, rename, sync_folder};
use super::format::{MANIFEST, is_own_file};
use crate::{Error, Result};

const DAMAGED: &str = ".damaged";

pub(super) fn path_of(folder: &Path, step: u64) -> PathBuf {
    folder.join(name_of(step))
}

fn name_of(step: u64) -> String {
    format!("step-{step:08}")
}

fn step_of(name: &str) -> Option<u64> {
    name.strip_prefix("step-")?.parse().ok().filter(|step| name_of(*step) == name)
}

/// The steps that have been published, newest first.
pub(super) fn steps(folder: &Path) -> Result<Vec<u64>> {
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
    let name = format!("{}{DAMAGED}", name_of(step));
    let (mut aside, mut tries) = (folder.join(&name), 1);
    while aside.symlink_metadata().is_ok() {
        tries += 1;
        aside = folder.join(format!("{name}-{tries}"));
    }
    rename(&path_of(folder, step), &aside)
}

/// Gives a whole checkpoint its name and, once that is durable, removes all but the last `keep`.
pub(super) fn publish(
    folder: &Path,
    whole: &Path,
    step: u64,
    keep: Option<NonZeroUsize>,
) -> Result<()> {
    rename(whole, &path_of(folder, step))?;
    sync_folder(folder)?;
    let Some(keep) = keep else { return Ok(()) };
    let older =
        steps(folder)?.into_iter().filter(|old| *old <= step).map(|old| path_of(folder, old));
    for path in older.filter(|path| path.join(MANIFEST).is_file()).skip(keep.get()) {
        if let Err(cause) = remove(folder, &path) {
            tracing::warn!("an old checkpoint stays: {cause}");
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
    // It loses its name first, so that a kill cannot leave half of it under that name.
    let bin = Scratch::new(folder)?;
    rename(checkpoint, &bin.0.join("old"))
}

/// Keeps other jobs out of a folder, for as long as this process lives.
pub(super) struct Lock(File);

impl Lock {
    /// `None` if another holds it for longer than `patience`.
    pub fn within(patience: Duration, folder: &Path) -> Result<Option<Self>> {
        let (file, start) = (File::open(folder).map_err(Error::io(folder))?, Instant::now());
        // Any other error means a file system that has no locks for folders.
        while let Err(TryLockError::WouldBlock) = file.try_lock() {
            if start.elapsed() >= patience {
                return Ok(None);
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(Some(Self(file)))
    }

    /// Removes what killed jobs left unfinished. Without the lock, it could be a save in flight.
    pub fn discard_leftovers(&self, folder: &Path) -> Result<()> {
        let names = names_in(folder).map_err(Error::io(folder))?;
        let leftovers = names.iter().filter(|name| name.starts_with(SCRATCH));
        leftovers.for_each(|name| discard(&folder.join(name)));
        Ok(())
    }
}

/// Closing the file is not enough while a child that is being started shares it.
impl Drop for Lock {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}
