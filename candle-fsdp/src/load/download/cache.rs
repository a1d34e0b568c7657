//! One model in the cache that Python's `huggingface_hub` keeps too.
//!
//! `refs/<revision>` names a commit. `snapshots/<commit>/<name>` is a link to `blobs/<etag>`, and
//! `.no_exist/<commit>/<name>` says that the commit has no such file.

use std::fs::{File, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tempfile::NamedTempFile;

pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn commit_of(&self, revision: &str) -> Option<String> {
        let text = std::fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        if revision != commit && self.commit_of(revision).as_deref() != Some(commit) {
            let path = self.folder.join("refs").join(revision);
            let mut file = temporary_beside(&path)?;
            file.write_all(commit.as_bytes())?;
            file.persist(path)?;
        }
        Ok(())
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn is_absent(&self, commit: &str, name: &str) -> bool {
        self.absence(commit, name).exists()
    }

    pub fn set_absent(&self, commit: &str, name: &str) -> io::Result<()> {
        let path = self.absence(commit, name);
        Ok(temporary_beside(&path)?.persist(path).map(drop)?)
    }

    fn absence(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(name)
    }

    /// Returns the path of a file of `size` bytes, which `download` writes unless the cache has it.
    /// A blob of another size is what a failed download left, such as an error page, and is
    /// replaced.
    pub fn get_or_download(
        &self,
        (commit, name): (&str, &str),
        (etag, size): (&str, u64),
        download: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> io::Result<PathBuf> {
        let (link, blob) = (self.snapshot(commit).join(name), self.folder.join("blobs").join(etag));
        let is_whole = |path: &Path| path.metadata().is_ok_and(|file| file.len() == size);
        self.remove_abandoned();
        if is_whole(&link) {
            return Ok(link);
        }
        let _lock = self.lock(etag, name)?;
        // The job that held the lock may have moved its blob to the link's place, as below.
        if !is_whole(&blob) && !is_whole(&link) {
            // The bad blob goes first, so that it is not used offline if this download fails too.
            let _ = std::fs::remove_file(&blob);
            // The temporary name is unique, since locks may do nothing on a network file system.
            let mut file = temporary_beside(&blob)?;
            download(file.as_file_mut())?;
            file.as_file().sync_all()?;
            file.persist(&blob)?;
        }
        if !is_whole(&link) {
            std::fs::create_dir_all(link.parent().unwrap_or(&link))?;
            let _ = std::fs::remove_file(&link);
            let target = format!("{}blobs/{etag}", "../".repeat(2 + name.matches('/').count()));
            // Some file systems have no links, and Python then moves the blob too.
            if std::os::unix::fs::symlink(target, &link).is_err() && !is_whole(&link) {
                std::fs::rename(&blob, &link)?;
            }
        }
        Ok(link)
    }

    /// Removes what killed downloads have left, which can be gigabytes. A live one is written to far more often.
    fn remove_abandoned(&self) {
        const HOUR: Duration = Duration::from_secs(3600);
        for entry in self.folder.join("blobs").read_dir().into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
            if name.starts_with(".tmp") && name.ends_with(".incomplete") && age() > Some(HOUR) {
                let _ = std::fs::remove_file(entry.path());
            }
        }
    }

    /// Locks a blob, after waiting for any other job that is downloading it.
    fn lock(&self, etag: &str, name: &str) -> io::Result<File> {
        std::fs::create_dir_all(&self.locks)?;
        let path = self.locks.join(format!("{etag}.lock"));
        let file = File::options().append(true).create(true).open(path)?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            crate::warn!("another job is downloading {name}, so this one waits for it");
            file.lock()?;
        }
        Ok(file)
    }
}

pub(super) fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// A new file that can be renamed to `path`. Its mode follows the umask, as a cache may be shared.
fn temporary_beside(path: &Path) -> io::Result<NamedTempFile> {
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder)?;
    let mode = Permissions::from_mode(0o666);
    tempfile::Builder::new().suffix(".incomplete").permissions(mode).tempfile_in(folder)
}
