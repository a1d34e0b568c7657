//! A file that rank 0 makes once, and that every rank then reads from its own host.
//!
//! A cached file is its payload followed by a seal: the payload's length and CRC. It is written under another
//! name and then renamed, so a kill leaves no file that passes for a whole one.

use std::fs::{DirBuilder, File, TryLockError};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use candle_fsdp::{Group, say, warn};
use tempfile::TempPath;

/// How many bytes are checked or sent at a time.
const BLOCK: u64 = 1 << 20;

/// The length of a payload, and its CRC.
type Seal = [u64; 2];

pub struct Cached {
    file: File,
    seal: Seal,
}

impl Cached {
    /// The file of this `name` in the cache, which rank 0 makes with `write` unless it is there. Without a name
    /// the file is not kept. `folder` is the user's choice of a cache. Every rank must call it.
    pub fn open(
        ranks: &Group,
        folder: Option<&Path>,
        name: Option<&str>,
        write: impl FnOnce(&mut dyn Write) -> Result<()>,
    ) -> Result<Self> {
        let usual = || Some(dirs::cache_dir()?.join("candle-fsdp/data"));
        let path = name.and_then(|name| Some(folder.map(Into::into).or_else(usual)?.join(name)));
        let mut own = None;
        let seal = ranks.share(|| {
            anyhow::Ok(own.insert(Self::find_or_write(path.as_deref(), folder, write)?).seal)
        })?;
        let find = || Self::at(path.as_ref()?).ok().filter(|found| found.seal == seal);

        // Of the ranks that do not see rank 0's file, the one that gets a cache's lock fills that cache.
        own = own.or_else(find);
        let lock = path.as_ref().filter(|_| own.is_none()).map(|path| Lock::take(path, false));
        let draft = lock.and_then(|lock| Draft::beside(lock.ok()??).ok());
        own = Self::send(ranks, seal, own, draft)?.or_else(find);

        // A rank that has no cache to use keeps a copy of its own.
        let draft = own.is_none().then(Draft::unnamed).transpose()?;
        Self::send(ranks, seal, own, draft)?.context("a rank did not get the cached data")
    }

    /// The length of the payload.
    pub fn len(&self) -> u64 {
        self.seal[0]
    }

    pub fn read_at<T: bytemuck::Pod>(&self, offset: u64, count: usize) -> io::Result<Vec<T>> {
        let mut values = vec![T::zeroed(); count];
        self.file.read_exact_at(bytemuck::cast_slice_mut(&mut values), offset)?;
        Ok(values)
    }

    fn at(path: &Path) -> Result<Self> {
        let (file, mut seal) = (File::open(path)?, Seal::default());
        let len = file.metadata()?.len().saturating_sub(size_of::<Seal>() as u64);
        file.read_exact_at(bytemuck::bytes_of_mut(&mut seal), len)?;
        ensure!(seal[0] == len, "it is cut short");
        Ok(Self { file, seal })
    }

    fn block(&self, start: u64) -> io::Result<Vec<u8>> {
        self.read_at(start, BLOCK.min(self.len() - start) as usize)
    }

    fn is_intact(&self) -> bool {
        let mut hasher = crc32fast::Hasher::new();
        let add = |start| self.block(start).map(|block| hasher.update(&block));
        let read = (0..self.len()).step_by(BLOCK as usize).try_for_each(add);
        read.is_ok() && u64::from(hasher.finalize()) == self.seal[1]
    }

    fn find_or_write(
        path: Option<&Path>,
        given: Option<&Path>,
        write: impl FnOnce(&mut dyn Write) -> Result<()>,
    ) -> Result<Self> {
        let find = || Self::at(path?).ok().filter(Self::is_intact);
        if let Some(found) = find() {
            return Ok(found);
        }
        let lock = path.map(|path| Lock::take(path, true)).transpose().map(Option::flatten);
        // Another job may have written the file while this one waited for the lock.
        if let Some(found) = find() {
            return Ok(found);
        }
        let mut draft = match (lock.and_then(|lock| lock.map(Draft::beside).transpose()), given) {
            (Ok(Some(draft)), _) => {
                path.inspect(|path| say(format_args!("caching the data in {}", path.display())));
                draft
            }
            (Ok(None), _) => Draft::unnamed()?,
            (Err(cause), Some(folder)) => {
                return Err(cause)
                    .with_context(|| format!("cannot write in --cache-dir {}", folder.display()));
            }
            (Err(cause), None) => {
                warn!("the data is not cached for later runs: {cause}. Give a --cache-dir");
                Draft::unnamed()?
            }
        };
        write(&mut draft)?;
        Ok(draft.finish()?)
    }

    /// Copies rank 0's file into the drafts of the ranks that have one. When it returns, those copies are whole.
    fn send(
        ranks: &Group,
        seal: Seal,
        own: Option<Self>,
        mut draft: Option<Draft>,
    ) -> Result<Option<Self>> {
        if !ranks.any(draft.is_some())? {
            return Ok(own);
        }
        for start in (0..seal[0]).step_by(BLOCK as usize) {
            let block = own.as_ref().filter(|_| ranks.rank() == 0).map(|own| own.block(start));
            let block = block.transpose()?.map(|block| Tensor::new(block, &Device::Cpu));
            let block = ranks.broadcast(block.transpose()?.as_ref(), 0)?;
            if let Some(draft) = &mut draft {
                draft.write_all(&block.to_vec1()?)?;
            }
        }
        let copy = draft.map(Draft::finish).transpose()?;
        ranks.barrier()?;
        Ok(own.or(copy))
    }
}

/// Keeps two jobs from doing the same work. The cache is right without it, as on a file system that has no locks.
struct Lock {
    _file: File,
    /// The cached file that it guards.
    target: PathBuf,
    is_held: bool,
}

impl Lock {
    /// Returns `None` if another process has the lock and this one is not to `wait`.
    fn take(target: &Path, wait: bool) -> io::Result<Option<Self>> {
        // The data can be read back from the cache, so the cache is private.
        DirBuilder::new().recursive(true).mode(0o700).create(target.parent().unwrap_or(target))?;
        let file = File::options().create(true).append(true).open(target.with_extension("lock"))?;
        let is_held = match file.try_lock() {
            Err(TryLockError::WouldBlock) if wait => {
                say(format_args!("waiting for another job to write {}", target.display()));
                file.lock().is_ok()
            }
            Err(TryLockError::WouldBlock) => return Ok(None),
            taken => taken.is_ok(),
        };
        Ok(Some(Self { _file: file, target: target.into(), is_held }))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        std::fs::remove_file(self.target.with_extension("lock")).ok();
    }
}

/// A cached file that is being written.
struct Draft {
    file: BufWriter<File>,
    /// Its name so far, and the lock on the name that it is to get.
    names: Option<(TempPath, Lock)>,
    hasher: crc32fast::Hasher,
    len: u64,
}

impl Draft {
    fn unnamed() -> Result<Self> {
        let file = tempfile::tempfile().context("cannot make a temporary file for the data")?;
        Ok(Self::new(file, None))
    }

    /// A draft of the file that `lock` guards. It removes the drafts that killed jobs have left of that file.
    fn beside(lock: Lock) -> io::Result<Self> {
        let (folder, name) = (lock.target.parent(), lock.target.file_name().unwrap_or_default());
        let (folder, prefix) =
            (folder.unwrap_or(&lock.target), format!("{}.partial-", name.display()));
        for entry in folder.read_dir()?.flatten() {
            if lock.is_held && entry.file_name().to_string_lossy().starts_with(&prefix) {
                std::fs::remove_file(entry.path()).ok();
            }
        }
        let (file, path) =
            tempfile::Builder::new().prefix(&prefix).tempfile_in(folder)?.into_parts();
        Ok(Self::new(file, Some((path, lock))))
    }

    fn new(file: File, names: Option<(TempPath, Lock)>) -> Self {
        let file = BufWriter::with_capacity(BLOCK as usize, file);
        Self { file, names, hasher: crc32fast::Hasher::new(), len: 0 }
    }

    fn finish(mut self) -> io::Result<Cached> {
        let seal = [self.len, self.hasher.clone().finalize().into()];
        self.write_all(bytemuck::bytes_of(&seal))?;
        self.flush()?;
        let file = self.file.into_inner()?;
        if let Some((path, lock)) = self.names {
            file.sync_all()?;
            // The open file serves this run even if it cannot get its name.
            if let Err(cause) = path.persist(&lock.target) {
                warn!("cannot keep {}: {}", lock.target.display(), cause.error);
            }
        }
        Ok(Cached { file, seal })
    }

    fn cannot_write(&self, cause: io::Error) -> io::Error {
        let path = self.names.as_ref().map_or_else(std::env::temp_dir, |(path, _)| path.into());
        let advice = "give a --cache-dir that has room";
        io::Error::new(cause.kind(), format!("cannot write {}: {cause}; {advice}", path.display()))
    }
}

impl Write for Draft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write_all(bytes).map_err(|cause| self.cannot_write(cause))?;
        self.hasher.update(bytes);
        self.len += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush().map_err(|cause| self.cannot_write(cause))
    }
}
