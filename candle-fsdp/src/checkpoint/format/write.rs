//! Writing one rank's part, and the manifest once all parts are there.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::{BufWriter, ErrorKind, Write};
use std::path::Path;

use candle_core::{DType, Tensor};
use serde_json::Value;

use super::runs::Run;
use super::{
    Index, MANIFEST, Manifest, Piece, Runs, data_name, index_name, safetensors_header, seal,
    with_bytes,
};
use crate::checkpoint::fs::{names_in, sync_folder, write_synced};
use crate::error::{Error, Result};
use crate::memory::HostCopy;
use crate::shard::Region;

/// The bytes under one checksum. A reader checks whole blocks, so it reads at most this much too
/// many at each end of what it needs.
const BLOCK_BYTES: usize = 256 << 10;

/// A shard, or a whole tensor, that this rank is to write.
pub(crate) struct OutgoingTensor {
    pub key: String,
    pub dtype: DType,
    pub region: Region,
    pub data: TensorData,
}

/// The values that are to be written.
pub(crate) enum TensorData {
    /// The tensor itself, which cannot change because training waits for the save.
    Live(Tensor),
    Copied(HostCopy),
}

impl TensorData {
    pub fn with_bytes<T>(&mut self, look: impl FnOnce(&[u8]) -> T) -> Result<T> {
        match self {
            Self::Live(tensor) => with_bytes(tensor, look),
            Self::Copied(copy) => Ok(look(copy.bytes()?)),
        }
    }
}

/// Writes and syncs a rank's tensors, and then its index. The index gets its name last, which says
/// that the part is complete.
pub(crate) fn write_part(
    folder: &Path,
    rank: usize,
    tensors: &mut [OutgoingTensor],
    values: BTreeMap<String, Value>,
) -> Result<()> {
    let len = |tensor: &OutgoingTensor| tensor.region.runs().map(|(_, run)| run.len()).sum();
    let infos =
        tensors.iter().map(|tensor| (tensor.key.clone(), tensor.dtype.into(), vec![len(tensor)]));
    let header = safetensors_header(infos, [])?;
    let mut index = Index {
        bytes: header.len() as u64,
        header_crc32: crc32fast::hash(&header),
        block_bytes: BLOCK_BYTES,
        values,
        pieces: BTreeMap::new(),
    };

    let path = folder.join(data_name(rank));
    let mut file = BufWriter::new(File::create_new(&path).map_err(Error::io(&path))?);
    file.write_all(&header).map_err(Error::io(&path))?;
    for tensor in tensors {
        let (size, region) = (tensor.dtype.size_in_bytes(), &tensor.region);
        let crc32 =
            tensor.data.with_bytes(|bytes| write_runs(&mut file, bytes, size, region.runs()))?;
        let piece = Piece {
            offset: index.bytes,
            runs: Runs::of(region.runs().map(|(_, run)| run)),
            crc32: crc32.map_err(Error::io(&path))?,
        };
        index.bytes += (len(tensor) * size) as u64;
        index.pieces.insert(tensor.key.clone(), piece);
    }
    file.flush().and_then(|()| file.get_ref().sync_all()).map_err(Error::io(&path))?;

    let path = folder.join(index_name(rank));
    let unfinished = path.with_extension("partial");
    write_synced(&unfinished, &seal::seal(&index)?)?;
    std::fs::rename(unfinished, &path).map_err(Error::io(path))
}

/// Writes the `runs` of `shard` end to end, and returns the checksum of each block.
fn write_runs(
    file: &mut impl Write,
    shard: &[u8],
    size: usize,
    runs: impl Iterator<Item = Run>,
) -> std::io::Result<Vec<u32>> {
    let (mut sums, mut sum, mut room) = (Vec::new(), crc32fast::Hasher::new(), BLOCK_BYTES);
    for (offset, run) in runs {
        let mut rest = &shard[offset * size..][..run.len() * size];
        while !rest.is_empty() {
            let now;
            (now, rest) = rest.split_at(room.min(rest.len()));
            sum.update(now);
            file.write_all(now)?;
            room -= now.len();
            if room == 0 {
                sums.push(std::mem::take(&mut sum).finalize());
                room = BLOCK_BYTES;
            }
        }
    }
    sums.extend((room < BLOCK_BYTES).then(|| sum.finalize()));
    Ok(sums)
}

/// Writes the manifest if every part is complete, and no other rank has got there first. Of all the
/// ranks that try, only one gets `true`, and that rank must then move the folder.
pub(crate) fn claim(folder: &Path, manifest: &Manifest) -> Result<bool> {
    let names: HashSet<String> = match names_in(folder) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(false),
        names => names.map_err(Error::io(folder))?.into_iter().collect(),
    };
    if !(0..manifest.ranks).all(|rank| names.contains(&index_name(rank))) {
        return Ok(false);
    }
    let path = folder.join(MANIFEST);
    let mut file = match File::create_new(&path) {
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::AlreadyExists) => {
            return Ok(false);
        }
        file => file.map_err(Error::io(&path))?,
    };
    let checksum = |rank| Ok(seal::read(&folder.join(index_name(rank)))?.0);
    let parts = (0..manifest.ranks).map(checksum).collect::<Result<_>>()?;
    let bytes = seal::seal(&Manifest { parts, ..manifest.clone() })?;
    file.write_all(&bytes).and_then(|()| file.sync_all()).map_err(Error::io(path))?;
    sync_folder(folder).map(|()| true)
}
