//! Where each tensor of a checkpoint lies, from the safetensors headers alone.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use candle_core::DType;
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::{Deserialize, Serialize};

use super::ModelFiles;
use crate::{Error, Result};

/// The names of the weights in transformers and in diffusers.
pub(super) const WEIGHTS: [&str; 2] = ["model.safetensors", "diffusion_pytorch_model.safetensors"];
/// The format's own limit.
const HEADER_LIMIT: u64 = 100_000_000;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Catalog {
    paths: Vec<PathBuf>,
    pub entries: BTreeMap<String, Entry>,
    #[serde(skip)]
    bytes_read: AtomicU64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    file: usize,
    offset: u64,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Catalog {
    /// Rank 0 fetches the weights and reads their headers; every rank gets the result.
    pub fn of(files: &ModelFiles) -> Result<Self> {
        files.group.share(|| {
            for name in WEIGHTS {
                if let Some(path) = files.fetch(name)? {
                    let mut catalog = Self::default();
                    return catalog.add_file(&path, |_| true).map(|()| catalog);
                }
                let name = format!("{name}.index.json");
                if let Some(index) = files.read_here(&name)? {
                    return Self::from_index(
                        files,
                        &name,
                        serde_json::from_slice(&index)
                            .map_err(|cause| files.invalid(&name, cause))?,
                    );
                }
            }
            Err(files.lacks(&format!("{}, whole or indexed", WEIGHTS.join(" or "))))
        })
    }

    fn from_index(
        files: &ModelFiles,
        index_name: &str,
        Index { weight_map }: Index,
    ) -> Result<Self> {
        let mut catalog = Self::default();
        for file in weight_map.values().collect::<BTreeSet<_>>() {
            let path = files
                .fetch(file)?
                .ok_or_else(|| files.lacks(&format!("{file}, which {index_name} names")))?;
            catalog.add_file(&path, |tensor| {
                weight_map.get(tensor).is_none_or(|listed| listed == file)
            })?;
        }
        match weight_map.iter().find(|(tensor, _)| !catalog.entries.contains_key(*tensor)) {
            Some((tensor, file)) => Err(files.invalid(
                index_name,
                format!("it says that `{tensor}` is in {file}, but it is not"),
            )),
            None => Ok(catalog),
        }
    }

    fn add_file(&mut self, path: &Path, belongs_here: impl Fn(&str) -> bool) -> Result<()> {
        let (start, header) = read_header(path)?;
        for (name, info) in header.tensors().into_iter().filter(|(name, _)| belongs_here(name)) {
            let offset = start + info.data_offsets.0 as u64;
            self.entries.insert(
                name,
                Entry {
                    dtype: info.dtype,
                    shape: info.shape.clone(),
                    file: self.paths.len(),
                    offset,
                },
            );
        }
        self.paths.push(std::path::absolute(path).map_err(Error::io(path))?);
        Ok(())
    }

    /// Reads `elements` of a tensor into the front of `out`. It is not mapped: a mapping would count
    /// against the process's memory, and kill it if the file shrank.
    pub fn read(&self, entry: &Entry, elements: Range<usize>, out: &mut [u8]) -> Result<()> {
        let (path, size) = (&self.paths[entry.file], entry.dtype.bitsize() / 8);
        let (out, offset) =
            (&mut out[..elements.len() * size], entry.offset + (elements.start * size) as u64);
        File::open(path)
            .and_then(|file| file.read_exact_at(out, offset))
            .map_err(Error::io(path))?;
        self.bytes_read.fetch_add(out.len() as u64, Ordering::Relaxed);
        Ok(())
    }

    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.load(Ordering::Relaxed)
    }
}

impl Entry {
    pub fn candle_dtype(&self) -> candle_core::Result<DType> {
        self.dtype.try_into()
    }

    /// Its place among all the tensors of all the files.
    pub fn position(&self) -> (usize, u64) {
        (self.file, self.offset)
    }
}

/// Returns where the data starts, too.
fn read_header(path: &Path) -> Result<(u64, Metadata)> {
    let invalid = |cause: String| {
        Error::Load(format!("{} is not a whole safetensors file: {cause}", path.display()))
    };
    let mut file = File::open(path).map_err(Error::io(path))?;
    let (file_len, mut header_len) = (file.metadata().map_err(Error::io(path))?.len(), [0; 8]);
    file.read_exact(&mut header_len).map_err(|cause| invalid(cause.to_string()))?;
    let header_len = u64::from_le_bytes(header_len);
    if header_len > HEADER_LIMIT.min(file_len - 8) {
        return Err(invalid(format!(
            "it has {file_len} bytes, and does not start with a header that fits in them"
        )));
    }
    let header: Metadata = serde_json::from_reader(std::io::BufReader::new(file.take(header_len)))
        .map_err(|cause| invalid(cause.to_string()))?;
    let expected = (8 + header_len).saturating_add(header.data_len() as u64);
    if expected != file_len {
        return Err(invalid(format!(
            "it has {file_len} bytes, but its header describes {expected}"
        )));
    }
    Ok((8 + header_len, header))
}
