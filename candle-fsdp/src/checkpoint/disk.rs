//! Files and folders that survive a crash.

use std::collections::HashMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::comm::Group;
use crate::error::{Error, Result};

/// The start of the name of each folder that holds unfinished work, and that may go once its job has.
pub(super) const SCRATCH: &str = ".candle-fsdp-partial-";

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

/// Adds `suffix` to some names, and then a number if any of those is taken. Returns what it added.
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

/// A name for unfinished work. `nonce` is random, so that no other job or save has used it.
pub(super) fn scratch_name(nonce: u64) -> String {
    format!("{SCRATCH}{nonce:016x}")
}

/// Removes unfinished work. What stays harms nothing, and the next job tries again.
pub(super) fn discard(scratch: &Path) {
    if let Err(cause) = std::fs::remove_dir_all(scratch)
        && cause.kind() != std::io::ErrorKind::NotFound
    {
        crate::warn!("cannot remove {}: {cause}", scratch.display());
    }
}

/// Makes a folder if it is not there. `holds` is for the message.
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

/// A new folder for unfinished work, which goes when this is dropped.
pub(super) struct Scratch(pub PathBuf);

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

/// Fails, on every rank, unless each can write in the very folder that rank 0 sees at this path.
pub(super) fn check_shared(folder: &Path, group: &Group) -> Result<()> {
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

/// The start of a safetensors file whose tensors follow in this order.
pub(super) fn safetensors_header(
    tensors: impl Iterator<Item = (String, Dtype, Vec<usize>)>,
    metadata: impl IntoIterator<Item = (String, String)>,
) -> candle_core::Result<Vec<u8>> {
    let mut end = 0;
    let infos = tensors.map(|(name, dtype, shape)| {
        let start = end;
        end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
        (name, TensorInfo { dtype, shape, data_offsets: (start, end) })
    });
    let metadata: HashMap<_, _> =
        [("format".into(), "pt".into())].into_iter().chain(metadata).collect();
    let header = Metadata::new(Some(metadata), infos.collect())?;
    let mut header = serde_json::to_value(header).map_err(candle_core::Error::wrap)?;
    // A hash map's order would give equal exports different bytes.
    header["__metadata__"].sort_all_objects();
    let mut json = header.to_string().into_bytes();
    json.resize(json.len().next_multiple_of(8), b' ');
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}
