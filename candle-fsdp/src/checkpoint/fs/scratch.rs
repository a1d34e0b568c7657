//! Hidden folders that hold a save until it is complete.

use std::path::{Path, PathBuf};

use crate::error::{Error, Result};

/// The start of every scratch folder's name. Such a folder may be removed once its job has ended.
pub(super) const SCRATCH_PREFIX: &str = ".candle-fsdp-partial-";

/// A name for a scratch folder. `nonce` is random, so that no other job or save has used it.
pub(crate) fn scratch_name(nonce: u64) -> String {
    format!("{SCRATCH_PREFIX}{nonce:016x}")
}

/// Removes a scratch folder. A failure is only a warning: the folder harms nothing, and the next
/// job tries again.
pub(crate) fn discard(scratch: &Path) {
    if let Err(cause) = std::fs::remove_dir_all(scratch)
        && cause.kind() != std::io::ErrorKind::NotFound
    {
        crate::warn!("cannot remove {}: {cause}", scratch.display());
    }
}

/// A new scratch folder, which is removed when this is dropped.
pub(crate) struct Scratch(pub PathBuf);

impl Scratch {
    pub fn new(parent: &Path) -> Result<Self> {
        let path = parent.join(scratch_name(rand::random()));
        std::fs::create_dir(&path).map_err(Error::io(parent)).map(|()| Self(path))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        discard(&self.0);
    }
}
