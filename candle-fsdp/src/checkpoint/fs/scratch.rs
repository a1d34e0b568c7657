//! Hidden folders that hold a save until it is complete.

use std::path::{Path, PathBuf};

use crate::error::{Error, Result};

/// The start of the name of each folder that holds unfinished work, and that may go once its job has.
pub(super) const SCRATCH: &str = ".candle-fsdp-partial-";

/// A name for unfinished work. `nonce` is random, so that no other job or save has used it.
pub(crate) fn scratch_name(nonce: u64) -> String {
    format!("{SCRATCH}{nonce:016x}")
}

/// Removes unfinished work. What stays harms nothing, and the next job tries again.
pub(crate) fn discard(scratch: &Path) {
    if let Err(cause) = std::fs::remove_dir_all(scratch)
        && cause.kind() != std::io::ErrorKind::NotFound
    {
        crate::warn!("cannot remove {}: {cause}", scratch.display());
    }
}

/// A new folder for unfinished work, which goes when this is dropped.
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
