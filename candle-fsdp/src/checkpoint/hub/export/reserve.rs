//! Holding disk space for a save that is still to come.

use std::fs::File;
use std::path::Path;

use rustix::fs::{FallocateFlags, fallocate, statvfs};
use rustix::io::Errno;

use super::files::Part;
use super::plan::Plan;
use crate::error::{Error, Result};

/// Makes nameless files in `folder` that take the space that `plan` needs. Closing them gives it
/// back, as a kill does.
pub(super) fn hold_space(folder: &Path, plan: &Plan) -> Result<Vec<File>> {
    let parts = plan.sets.iter().flat_map(Part::all);
    let sizes = parts.map(|part| Ok(part.header()?.len() as u64 + part.bytes()));
    let small = plan.small_files.iter().map(|(_, bytes)| Ok(bytes.len() as u64));
    let sizes = sizes.chain(small).collect::<Result<Vec<_>>>()?;
    let needed = sizes.iter().sum();
    let too_small = |cause: String| {
        let (folder, needed) = (folder.display(), readable(needed));
        Error::Checkpoint(format!(
            "{folder} has no room for the {needed} that will be saved there: {cause}"
        ))
    };
    let disk = statvfs(folder).map_err(|cause| Error::io(folder)(cause.into()))?;
    let free = disk.f_bavail.saturating_mul(disk.f_frsize);
    // A file system that does not know its size reports 0 blocks.
    if disk.f_blocks > 0 && free < needed {
        return Err(too_small(format!("{} are free", readable(free))));
    }
    let limit = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
    if let Some(limit) = limit.filter(|limit| sizes.iter().any(|size| size > limit)) {
        return Err(too_small(format!(
            "this process may write no file of over {}",
            readable(limit)
        )));
    }
    // One file holds all the space, unless the limit on a file's size needs several.
    let most = limit.unwrap_or(u64::MAX).max(1);
    let hold = |start: u64| {
        let file = tempfile::tempfile_in(folder).map_err(Error::io(folder))?;
        match fallocate(&file, FallocateFlags::empty(), 0, most.min(needed - start)) {
            Err(cause @ (Errno::NOSPC | Errno::DQUOT)) => Err(too_small(cause.to_string())),
            // Where room cannot be held, the check above must do.
            _ => Ok(file),
        }
    };
    (0..needed).step_by(most as usize).map(hold).collect()
}

/// Writes a size as in "1.50 GiB".
fn readable(bytes: u64) -> String {
    let power = bytes.checked_ilog(1024).unwrap_or(0) as usize;
    let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power];
    let decimals = if power == 0 { 0 } else { 2 };
    format!("{:.decimals$} {unit}", bytes as f64 / (1u64 << (10 * power)) as f64)
}
