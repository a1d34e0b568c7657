//! Reading any elements of any tensor of a checkpoint, and checking all that is read.

use std::cell::Cell;
use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Tensor};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::runs::overlaps;
use super::{
    FORMAT, Index, MANIFEST, Manifest, Piece, Runs, TensorInfo, WeightInfo, data_name, index_name,
    seal,
};
use crate::error::{Error, Result};
use crate::shard::Region;

/// A checkpoint whose manifest and indices are intact and fit each other, and whose files have their sizes.
#[derive(Serialize, Deserialize)]
pub(crate) struct Reader {
    /// The folder is not sent with the rest, since each rank may have another path to it.
    #[serde(skip)]
    pub folder: PathBuf,
    pub manifest: Manifest,
    pub indices: Vec<Index>,
    #[serde(skip)]
    pub bytes_read: Cell<u64>,
}

/// Why a checkpoint cannot be read. A resume passes over only a damaged one.
#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
pub(crate) enum Unreadable {
    #[error("{0}")]
    Damaged(String),
    /// The checkpoint has a later format, and may well be intact.
    #[error("{0}")]
    TooNew(String),
    /// The fault is with permissions, limits or the disk's connection, so the checkpoint may be intact.
    #[error("{0}")]
    Inaccessible(String),
}

impl From<Error> for Unreadable {
    fn from(error: Error) -> Self {
        match &error {
            Error::Io { cause, .. }
                if !matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::UnexpectedEof) =>
            {
                Self::Inaccessible(error.to_string())
            }
            _ => Self::Damaged(error.to_string()),
        }
    }
}

impl From<Unreadable> for Error {
    fn from(cause: Unreadable) -> Self {
        Self::Checkpoint(cause.to_string())
    }
}

fn damaged(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::Checkpoint(format!("{}: {cause}", path.display()))
}

fn parse<T: DeserializeOwned>(path: &Path, bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|cause| damaged(path, cause))
}

impl Reader {
    pub fn open(folder: &Path) -> std::result::Result<Self, Unreadable> {
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }

        let path = folder.join(MANIFEST);
        let (_, bytes) = seal::read(&path)?;
        let Version { format } = parse(&path, &bytes)?;
        if format != FORMAT {
            return Err(Unreadable::TooNew(format!(
                "{} has format {format}, and this release of candle-fsdp reads only format {FORMAT}",
                folder.display()
            )));
        }
        let manifest: Manifest = parse(&path, &bytes)?;
        let parts = manifest.parts.iter().enumerate();
        let indices = parts.map(|(rank, crc32)| open_part(folder, rank, *crc32));
        let indices = indices.collect::<Result<Vec<_>>>()?;
        if indices.is_empty() || indices.len() != manifest.ranks {
            return Err(damaged(&path, "it does not list a part for each rank").into());
        }
        let reader = Self { folder: folder.into(), manifest, indices, bytes_read: Cell::new(0) };
        match reader.first_inconsistent() {
            Some(key) => Err(damaged(&path, format!("the parts do not make up `{key}`")).into()),
            None => Ok(reader),
        }
    }

    /// The key of the first tensor or weight on which the manifest and the indices disagree.
    fn first_inconsistent(&self) -> Option<String> {
        let Manifest { tensors, networks, .. } = &self.manifest;
        let tensor = tensors.iter().find(|(key, info)| self.check(key, info).is_none());
        let mut weights = networks.iter().flat_map(|(network, info)| {
            info.weights.iter().map(move |(name, weight)| (format!("{network}/{name}"), weight))
        });
        let weight = weights.find(|(key, weight)| check_weight(weight, tensors.get(key)).is_none());
        tensor.map(|(key, _)| key.clone()).or(weight.map(|(key, _)| key))
    }

    /// `Some` if every piece lies within its tensor and its file, and each copy has enough elements.
    fn check(&self, key: &str, info: &TensorInfo) -> Option<()> {
        let size = DType::try_from(info.dtype).ok()?.size_in_bytes();
        let len = checked_len(&info.shape)?;
        let held_by = |index: &Index| {
            let Some(piece) = index.pieces.get(key) else { return Some(0) };
            let held = Runs::checked_len(&piece.runs, len)?;
            let bytes = held.checked_mul(size)?;
            let fits = piece.offset.checked_add(bytes as u64)? <= index.bytes;
            (fits && piece.crc32.len() == bytes.div_ceil(index.block_bytes)).then_some(held)
        };
        let held = self.indices.iter().map(held_by).collect::<Option<Vec<_>>>()?;
        let is_whole = match &info.part_of_rank[..] {
            [] => held.iter().sum::<usize>() == len,
            parts => parts.iter().all(|part| held.get(*part) == Some(&len)),
        };
        (is_whole && size > 0).then_some(())
    }

    pub fn info(&self, key: &str) -> Result<(DType, &TensorInfo)> {
        let info = self.manifest.tensors.get(key);
        let info = info.ok_or_else(|| damaged(&self.folder, format!("it has no `{key}`")))?;
        Ok((info.dtype.try_into()?, info))
    }

    /// Fills the elements of a shard that `region` names. `rank` picks among copies that differ.
    pub fn read(&self, key: &str, rank: usize, region: &Region, shard: &mut [u8]) -> Result<()> {
        let (dtype, TensorInfo { part_of_rank, .. }) = self.info(key)?;
        let copy = rank.checked_rem(part_of_rank.len()).map(|rank| part_of_rank[rank]);
        let (size, mut filled) = (dtype.size_in_bytes(), 0);
        for part in copy.map_or(0..self.indices.len(), |part| part..part + 1) {
            let Some(piece) = self.indices[part].pieces.get(key) else { continue };
            let mut blocks = Blocks::new(self, part, key, piece, size);
            for (held, at) in overlaps(Runs::expand(&piece.runs), region.runs()) {
                blocks.copy(held.start * size, &mut shard[at * size..][..held.len() * size])?;
                filled += held.len();
            }
        }
        match filled == region.runs().map(|(_, run)| run.len()).sum::<usize>() {
            true => Ok(()),
            false => Err(damaged(&self.folder, format!("the parts do not make up `{key}`"))),
        }
    }

    /// Reads a full tensor. If the ranks' copies differed, it is rank 0's.
    pub fn whole(&self, key: &str) -> Result<Tensor> {
        let (dtype, TensorInfo { shape, .. }) = self.info(key)?;
        let len = shape.iter().product();
        let mut bytes = vec![0; len * dtype.size_in_bytes()];
        self.read(key, 0, &Region::whole(len), &mut bytes)?;
        Ok(Tensor::from_raw_buffer(&bytes, dtype, shape, &Device::Cpu)?)
    }

    /// Checks every byte of every part.
    pub fn verify(&self) -> Result<()> {
        for (part, index) in self.indices.iter().enumerate() {
            for (key, piece) in &index.pieces {
                let mut blocks =
                    Blocks::new(self, part, key, piece, self.info(key)?.0.size_in_bytes());
                (0..piece.crc32.len()).try_for_each(|block| blocks.get(block).map(drop))?;
            }
        }
        Ok(())
    }
}

fn checked_len(shape: &[usize]) -> Option<usize> {
    shape.iter().try_fold(1usize, |len, dim| len.checked_mul(*dim))
}

/// `Some` if the weight is stored in its shape or has a digest, and its file tensors lie within it.
fn check_weight(weight: &WeightInfo, stored: Option<&TensorInfo>) -> Option<()> {
    let len = checked_len(&weight.shape)?;
    for part in &weight.file_tensors {
        part.start.checked_add(checked_len(&part.shape)?).filter(|end| *end <= len)?;
    }
    stored.map_or(weight.digest.is_some(), |stored| stored.shape == weight.shape).then_some(())
}

fn open_part(folder: &Path, rank: usize, crc32: u32) -> Result<Index> {
    let path = folder.join(index_name(rank));
    let (found, bytes) = seal::read(&path)?;
    let index: Index = parse(&path, &bytes)?;
    if found != crc32 || index.block_bytes == 0 {
        return Err(damaged(&path, "it is not the one that the manifest lists"));
    }
    let path = folder.join(data_name(rank));
    let len = path.metadata().map_err(Error::io(&path))?.len();
    if len != index.bytes {
        return Err(damaged(&path, format!("it has {len} bytes, not {}", index.bytes)));
    }
    let header_len = index.pieces.values().map(|piece| piece.offset).fold(len, u64::min);
    let mut header = vec![0; header_len as usize];
    let read = File::open(&path).and_then(|file| file.read_exact_at(&mut header, 0));
    match read.map(|()| crc32fast::hash(&header)).map_err(Error::io(&path))? == index.header_crc32 {
        true => Ok(index),
        false => Err(damaged(&path, "its header does not match its checksum")),
    }
}

/// Reads one piece a block at a time, and checks each. Reads ascend, so only the last block is kept.
struct Blocks<'a> {
    reader: &'a Reader,
    part: usize,
    key: &'a str,
    piece: &'a Piece,
    bytes: usize,
    file: Option<File>,
    held: Option<usize>,
    buffer: Vec<u8>,
}

impl<'a> Blocks<'a> {
    fn new(reader: &'a Reader, part: usize, key: &'a str, piece: &'a Piece, size: usize) -> Self {
        let bytes = Runs::checked_len(&piece.runs, usize::MAX).unwrap_or(0) * size;
        Self { reader, part, key, piece, bytes, file: None, held: None, buffer: Vec::new() }
    }

    fn block_bytes(&self) -> usize {
        self.reader.indices[self.part].block_bytes
    }

    fn copy(&mut self, mut start: usize, mut out: &mut [u8]) -> Result<()> {
        let block_bytes = self.block_bytes();
        while !out.is_empty() {
            let rest = &self.get(start / block_bytes)?[start % block_bytes..];
            let now;
            (now, out) = out.split_at_mut(rest.len().min(out.len()));
            now.copy_from_slice(&rest[..now.len()]);
            start += now.len();
        }
        Ok(())
    }

    fn get(&mut self, block: usize) -> Result<&[u8]> {
        if self.held != Some(block) {
            let start = block * self.block_bytes();
            let path = self.reader.folder.join(data_name(self.part));
            let end = self.bytes.min(start.saturating_add(self.block_bytes()));
            self.fetch(&path, start..end).map_err(Error::io(&path))?;
            if crc32fast::hash(&self.buffer) != self.piece.crc32[block] {
                return Err(damaged(&path, format!("`{}` does not match its checksum", self.key)));
            }
            self.held = Some(block);
        }
        Ok(&self.buffer)
    }

    fn fetch(&mut self, path: &Path, range: Range<usize>) -> std::io::Result<()> {
        let file = self.file.take().map_or_else(|| File::open(path), Ok)?;
        self.buffer.resize(range.len(), 0);
        self.reader.bytes_read.update(|read| read + range.len() as u64);
        self.file
            .insert(file)
            .read_exact_at(&mut self.buffer, self.piece.offset + range.start as u64)
    }
}
