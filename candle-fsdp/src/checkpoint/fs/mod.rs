//! Files and folders that survive a crash.

mod lock;
mod scratch;
mod shared;

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

pub(super) use self::lock::{LOCK_TIMEOUT, Lock, LockAttempt};
pub(super) use self::scratch::{Scratch, discard, scratch_name};
pub(super) use self::shared::check_shared;
use crate::error::{Error, Result};

pub(super) fn write_synced(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = |mut file: File| file.write_all(bytes).and_then(|()| file.sync_all());
    File::create(path).and_then(write).map_err(Error::io(path))
}

/// Makes the names in a folder durable.
pub(super) fn sync_folder(folder: &Path) -> Result<()> {
    File::open(folder).and_then(|folder| folder.sync_all()).map_err(Error::io(folder))
}

pub(super) fn rename(from: &Path, to: &Path) -> Result<()> {
    std::fs::rename(from, to).map_err(Error::io(to))
}

/// Adds `suffix` to the names of `paths`, and a number too if any of the new names is taken.
/// Returns what it added.
pub(super) fn rename_aside(paths: &[PathBuf], suffix: &str) -> Result<String> {
    let with = |path: &PathBuf, ending: &str| {
        let mut name = path.clone();
        name.as_mut_os_string().push(ending);
        name
    };
    let (mut ending, mut tries) = (suffix.to_owned(), 1);
    while paths.iter().any(|path| with(path, &ending).symlink_metadata().is_ok()) {
        tries += 1;
        ending = format!("{suffix}-{tries}");
    }
    paths.iter().try_for_each(|path| rename(path, &with(path, &ending)))?;
    Ok(ending)
}

pub(super) fn names_in(folder: &Path) -> std::io::Result<Vec<String>> {
    folder.read_dir()?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
}

/// Makes a folder if it is not there. `holds` names its contents in messages, as in "a model".
pub(super) fn make_folder(folder: &Path, holds: &str) -> Result<()> {
    if folder.as_os_str().is_empty() {
        return Err(Error::Invalid(format!("{holds} needs a folder, but its name is empty")));
    }
    if let Some(file) = folder.ancestors().find(|path| path.is_file()) {
        return Err(Error::Invalid(format!(
            "{} is a file, but {holds} is saved in a folder",
            file.display()
        )));
    }
    std::fs::create_dir_all(folder).map_err(Error::io(folder))
}
