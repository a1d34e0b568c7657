//! Locks that say who is writing in a folder, and end with their process.
//!
//! Each lock is on a file that is open for writing, as NFS requires. The lock's last holder removes
//! that file.

use std::fs::{File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::names_in;
use super::scratch::{SCRATCH_PREFIX, discard};
use crate::error::{Error, Result};

const JOB_LOCK: &str = ".candle-fsdp-lock";
const EXPORT_LOCK: &str = ".candle-fsdp-export-lock";
const OUTPUT_LOCK: &str = ".candle-fsdp-output-lock";
/// How long to wait for a lock, which is time for the ranks of a job that was just killed to end.
pub(crate) const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Lock {
    file: File,
    path: PathBuf,
}

pub(crate) enum LockAttempt {
    Taken(Lock),
    Busy,
    /// The file system has no locks.
    Unsupported(std::io::Error),
}

impl Lock {
    /// Keeps other jobs out of `folder`, and removes what killed ones left unfinished.
    pub fn for_job(folder: &Path, timeout: Duration) -> Result<LockAttempt> {
        let attempt = Self::acquire(timeout, &folder.join(JOB_LOCK), File::try_lock)?;
        match &attempt {
            LockAttempt::Taken(_) => discard_leftovers(folder)?,
            LockAttempt::Busy => {}
            LockAttempt::Unsupported(cause) => crate::warn!(
                "{} cannot be locked, so other jobs are not kept out and unfinished saves are not removed: {cause}",
                folder.display()
            ),
        }
        Ok(attempt)
    }

    /// Keeps the exports of other jobs out of `folder`. This process's exports share the lock.
    /// Returns `None` if the file system has no locks.
    pub fn for_output(folder: &Path) -> Result<Option<Arc<Self>>> {
        static HELD: Mutex<Vec<Weak<Lock>>> = Mutex::new(Vec::new());
        let (path, mut held) = (folder.join(OUTPUT_LOCK), HELD.lock());
        held.retain(|lock| lock.strong_count() > 0);
        if let Some(lock) =
            held.iter().filter_map(Weak::upgrade).find(|lock| is_at(&lock.file, &path))
        {
            return Ok(Some(lock));
        }
        match Self::acquire(LOCK_TIMEOUT, &path, File::try_lock)? {
            LockAttempt::Taken(lock) => {
                Ok(Some(Arc::new(lock)).inspect(|lock| held.push(Arc::downgrade(lock))))
            }
            LockAttempt::Unsupported(_) => Ok(None),
            LockAttempt::Busy => Err(Error::Checkpoint(format!(
                "another job is going to save its result in {}",
                folder.display()
            ))),
        }
    }

    /// Keeps an export's scratch folder from being removed as a leftover. Any number of ranks can
    /// hold this lock.
    ///
    /// A failure is not returned, since only one rank might see it. A folder that cannot be written
    /// fails the save anyway.
    pub fn for_export(folder: &Path) -> Option<Self> {
        // The lock is only ever busy while leftovers are removed, so the wait needs no limit.
        match Self::acquire(Duration::MAX, &folder.join(EXPORT_LOCK), File::try_lock_shared) {
            Ok(LockAttempt::Taken(lock)) => Some(lock),
            _ => None,
        }
    }

    fn acquire(
        timeout: Duration,
        path: &Path,
        try_lock: fn(&File) -> std::result::Result<(), TryLockError>,
    ) -> Result<LockAttempt> {
        let start = Instant::now();
        loop {
            let file = File::options().read(true).append(true).create(true).open(path);
            let file = file.map_err(Error::io(path))?;
            match try_lock(&file) {
                Ok(()) if is_at(&file, path) => {
                    return Ok(LockAttempt::Taken(Self { file, path: path.into() }));
                }
                Err(TryLockError::Error(cause)) => return Ok(LockAttempt::Unsupported(cause)),
                _ if start.elapsed() >= timeout => return Ok(LockAttempt::Busy),
                _ => std::thread::sleep(Duration::from_millis(20)),
            }
        }
    }
}

/// Whether `path` still names the open `file`. The lock's last holder may have removed it since it
/// was opened.
fn is_at(file: &File, path: &Path) -> bool {
    matches!((file.metadata(), path.metadata()), (Ok(open), Ok(named)) if (open.dev(), open.ino()) == (named.dev(), named.ino()))
}

/// Removes the scratch folders, unless an export is in flight. The caller holds the job's lock, so
/// no checkpoint is.
fn discard_leftovers(folder: &Path) -> Result<()> {
    let no_export = Lock::acquire(Duration::ZERO, &folder.join(EXPORT_LOCK), File::try_lock)?;
    if let LockAttempt::Taken(_) = &no_export {
        let names = names_in(folder).map_err(Error::io(folder))?;
        let leftovers = names.iter().filter(|name| name.starts_with(SCRATCH_PREFIX));
        leftovers.for_each(|name| discard(&folder.join(name)));
    }
    Ok(())
}

/// Unlocks explicitly: closing the file is not enough while a child process that is being started
/// shares it.
impl Drop for Lock {
    fn drop(&mut self) {
        let _ = self.file.unlock();
        if self.file.try_lock().is_ok() && is_at(&self.file, &self.path) {
            let _ = std::fs::remove_file(&self.path);
        }
        let _ = self.file.unlock();
    }
}
