//! Locks that say who is writing in a folder, and end with their process.
//!
//! Each is on a file that is open for writing, as NFS requires. Its last holder removes that file.

use std::fs::{File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::names_in;
use super::scratch::{SCRATCH, discard};
use crate::error::{Error, Result};

const OF_A_JOB: &str = ".candle-fsdp-lock";
const OF_EXPORTS: &str = ".candle-fsdp-export-lock";
const OF_A_RESULT: &str = ".candle-fsdp-output-lock";
/// Time for the ranks of a job that was just killed to end.
pub(crate) const PATIENCE: Duration = Duration::from_secs(2);

pub(crate) struct Lock {
    file: File,
    path: PathBuf,
}

pub(crate) enum Attempt {
    Taken(Lock),
    Busy,
    /// The file system has no locks.
    Unsupported(std::io::Error),
}

impl Lock {
    /// Keeps other jobs out of `folder`, and removes what killed ones left unfinished.
    pub fn for_job(folder: &Path, patience: Duration) -> Result<Attempt> {
        let attempt = Self::within(patience, &folder.join(OF_A_JOB), File::try_lock)?;
        match &attempt {
            Attempt::Taken(_) => discard_leftovers(folder)?,
            Attempt::Busy => {}
            Attempt::Unsupported(cause) => crate::warn!(
                "{} cannot be locked, so other jobs are not kept out and unfinished saves are not removed: {cause}",
                folder.display()
            ),
        }
        Ok(attempt)
    }

    /// Keeps the exports of other jobs out of `folder`. Those of this process share the lock. It is `None`
    /// if the file system has no locks.
    pub fn for_result(folder: &Path) -> Result<Option<Arc<Self>>> {
        static HELD: Mutex<Vec<Weak<Lock>>> = Mutex::new(Vec::new());
        let (path, mut held) = (folder.join(OF_A_RESULT), HELD.lock());
        held.retain(|lock| lock.strong_count() > 0);
        if let Some(lock) =
            held.iter().filter_map(Weak::upgrade).find(|lock| is_at(&lock.file, &path))
        {
            return Ok(Some(lock));
        }
        match Self::within(PATIENCE, &path, File::try_lock)? {
            Attempt::Taken(lock) => {
                Ok(Some(Arc::new(lock)).inspect(|lock| held.push(Arc::downgrade(lock))))
            }
            Attempt::Unsupported(_) => Ok(None),
            Attempt::Busy => Err(Error::Checkpoint(format!(
                "another job is going to save its result in {}",
                folder.display()
            ))),
        }
    }

    /// Keeps an export's unfinished work from being taken for a leftover. Any number can hold it.
    ///
    /// It gives no error, which only one rank might see: a folder that cannot be written fails the save.
    pub fn for_export(folder: &Path) -> Option<Self> {
        // It is only ever busy while leftovers are removed.
        match Self::within(Duration::MAX, &folder.join(OF_EXPORTS), File::try_lock_shared) {
            Ok(Attempt::Taken(lock)) => Some(lock),
            _ => None,
        }
    }

    fn within(
        patience: Duration,
        path: &Path,
        try_lock: fn(&File) -> std::result::Result<(), TryLockError>,
    ) -> Result<Attempt> {
        let start = Instant::now();
        loop {
            let file = File::options().read(true).append(true).create(true).open(path);
            let file = file.map_err(Error::io(path))?;
            match try_lock(&file) {
                Ok(()) if is_at(&file, path) => {
                    return Ok(Attempt::Taken(Self { file, path: path.into() }));
                }
                Err(TryLockError::Error(cause)) => return Ok(Attempt::Unsupported(cause)),
                _ if start.elapsed() >= patience => return Ok(Attempt::Busy),
                _ => std::thread::sleep(Duration::from_millis(20)),
            }
        }
    }
}

/// The last holder may have removed the file since it was opened.
fn is_at(file: &File, path: &Path) -> bool {
    matches!((file.metadata(), path.metadata()), (Ok(open), Ok(named)) if (open.dev(), open.ino()) == (named.dev(), named.ino()))
}

/// The caller holds the job's lock, so no checkpoint is in flight.
fn discard_leftovers(folder: &Path) -> Result<()> {
    let no_export = Lock::within(Duration::ZERO, &folder.join(OF_EXPORTS), File::try_lock)?;
    if let Attempt::Taken(_) = &no_export {
        let names = names_in(folder).map_err(Error::io(folder))?;
        let leftovers = names.iter().filter(|name| name.starts_with(SCRATCH));
        leftovers.for_each(|name| discard(&folder.join(name)));
    }
    Ok(())
}

/// Closing the file is not enough while a child that is being started shares it.
impl Drop for Lock {
    fn drop(&mut self) {
        let _ = self.file.unlock();
        if self.file.try_lock().is_ok() && is_at(&self.file, &self.path) {
            let _ = std::fs::remove_file(&self.path);
        }
        let _ = self.file.unlock();
    }
}
