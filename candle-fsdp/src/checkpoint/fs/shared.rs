//! Checking that all ranks share a folder.

use std::path::Path;

use super::{Scratch, write_synced};
use crate::comm::Group;
use crate::error::{Error, Result};

/// Fails, on every rank, unless each can write in the very folder that rank 0 sees at this path.
pub(crate) fn check_shared(folder: &Path, group: &Group) -> Result<()> {
    let mut probe = None;
    let name: String = group.share(|| -> Result<_> {
        let Scratch(path) = probe.insert(Scratch::new(folder)?);
        Ok(path.file_name().unwrap_or_default().to_string_lossy().into())
    })?;
    let own = folder.join(name).join(group.rank().to_string());
    let cause = write_synced(&own, b"probe").err().map(|error| match error {
        Error::Io { cause, .. } if cause.kind() == std::io::ErrorKind::NotFound => format!(
            "{} is not on a disk that all ranks share: rank {} does not see what rank 0 wrote there",
            folder.display(),
            group.rank()
        ),
        other => format!("{} cannot be written: {other}", folder.display()),
    });
    group
        .first_failure("the check for a shared disk", cause.map(Error::Checkpoint))?
        .map_or(Ok(()), Err)
}
