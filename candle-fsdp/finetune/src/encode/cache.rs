//! A folder of files that are named after all that decides their contents.
//!
//! A changed input therefore asks for another file. A file gets its name only when it is whole, so a kill loses
//! only what was in work, and several jobs can share the folder without a lock.

use std::collections::HashMap;
use std::fs::{DirBuilder, Permissions};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_fsdp::Group;
use serde_json::Value;
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

/// Raise this when the same inputs come to give other files.
const VERSION: u32 = 1;

pub struct Cache {
    pub folder: PathBuf,
}

pub fn hex(digest: &[u8]) -> String {
    digest[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Cache {
    /// Makes the folder, and checks that every rank sees the same one.
    pub fn open(folder: PathBuf, ranks: &Group) -> Result<Self> {
        let mut token = None;
        let (folder, name) = ranks.share(|| {
            let mut make = || {
                // The data can be read back from the cache, so the cache is private.
                DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
                std::io::Result::Ok(token.insert(NamedTempFile::new_in(&folder)?).path().to_owned())
            };
            let name = make().with_context(|| format!("cannot write in {}", folder.display()))?;
            anyhow::Ok((folder, name))
        })?;
        let cache = Self { folder };
        cache.refresh();
        ensure!(
            !ranks.any(!cache.folder.join(name.file_name().unwrap_or_default()).exists())?,
            "not every rank sees {}: encoded clips need a --cache-dir or an output on a disk that all hosts share",
            cache.folder.display()
        );
        Ok(cache)
    }

    /// Makes a network file system notice what other hosts have written.
    pub fn refresh(&self) {
        self.folder.read_dir().ok();
    }

    /// The path of the file that `inputs` decide.
    pub fn path(&self, inputs: Value, extension: &str) -> PathBuf {
        let digest = Sha256::digest(format!("{VERSION} {inputs}"));
        self.folder.join(format!("{}.{extension}", hex(&digest)))
    }
}

pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || {
        let usual = Permissions::from_mode(0o666);
        let mut draft =
            tempfile::Builder::new().permissions(usual).tempfile_in(path.with_file_name(""))?;
        draft.write_all(bytes)?;
        draft.as_file().sync_all()?;
        draft.persist(path).map(drop).map_err(|failure| failure.error)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Saves tensors as musubi-tuner does: in bf16, with that in their names.
pub fn save(path: &Path, tensors: Vec<(String, Tensor)>, caption: Option<&str>) -> Result<()> {
    let mut stored = Vec::new();
    for (name, tensor) in tensors {
        stored.push((
            format!("{name}_bfloat16"),
            tensor.to_device(&Device::Cpu)?.to_dtype(DType::BF16)?,
        ));
    }
    let metadata = [("architecture", "wan"), ("format_version", "1.0.1")].into_iter();
    let metadata = metadata.chain(caption.map(|caption| ("caption1", caption)));
    let metadata = HashMap::from_iter(metadata.map(|(key, value)| (key.into(), value.into())));
    write(path, &safetensors::serialize(stored, Some(metadata))?)
}
