//! The name, dtype, shape and location of each stored tensor. Every rank has this catalog, which
//! holds no data.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use candle_core::Tensor;
use candle_core::pickle::PthTensors;
use parking_lot::Mutex;
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::{Deserialize, Serialize};

use super::file_names::{PICKLES, WEIGHTS, is_pickle};
use super::wrappers::Lookup;
use super::{ModelFiles, Renaming, pickle};
use crate::comm::Group;
use crate::error::{Error, Result};
use crate::memory::to_bytes;

/// The safetensors format's limit on the bytes of a header.
const HEADER_LIMIT: u64 = 100_000_000;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Catalog {
    /// What messages call these tensors' source.
    pub name: String,
    pub entries: BTreeMap<String, Entry>,
    /// The `__metadata__` of the safetensors headers.
    pub metadata: BTreeMap<String, String>,
    /// The size of the stored vocabulary and that of the model's, if the model's is larger.
    #[serde(skip)]
    growth: Option<[usize; 2]>,
    /// The files. They are not `PathBuf`s, which can be sent to other ranks only if they are UTF-8.
    paths: Vec<OsString>,
    #[serde(skip)]
    pub(super) lookup: Lookup,
    /// The tensors that are in no file. Only rank 0 has them.
    #[serde(skip)]
    in_memory: HashMap<String, Tensor>,
    /// The pickles that have been opened so far, by their index in `paths`.
    #[serde(skip)]
    pickles: Mutex<HashMap<usize, PthTensors>>,
    #[serde(skip)]
    bytes_read: AtomicU64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Entry {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub(super) location: Location,
    /// The scale of a weight in fp8.
    pub(super) scale: Option<Box<Entry>>,
}

impl Entry {
    fn new(dtype: Dtype, shape: &[usize], location: Location) -> Self {
        Self { dtype, shape: shape.into(), location, scale: None }
    }

    pub(super) fn len(&self) -> usize {
        self.shape.iter().product()
    }
}

/// Where a tensor's data is. Sorting by location reads each safetensors file from front to back.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Location {
    Safetensors { file: usize, offset: u64 },
    Pickle { file: usize, key: String },
    Memory { key: String },
}

/// A way to read the bytes of one entry.
pub(super) enum EntryData<'a> {
    /// The file is not mapped: a mapping would count against the process's memory, and kill the
    /// process if the file shrank.
    InFile {
        path: &'a Path,
        offset: u64,
        bytes_read: &'a AtomicU64,
    },
    Whole(Vec<u8>),
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Catalog {
    /// A model's weights, under the model's names.
    pub fn of(files: &ModelFiles) -> Result<Self> {
        let (catalog, names) = (Self::before_renaming(files)?, &files.naming.weights);
        let catalog = Self { growth: files.growth, ..catalog };
        if *names == Renaming::default() {
            return catalog.with_scales(&files.group);
        }
        let name = format!("{}, once renamed,", catalog.name);
        Self { name, ..catalog.renamed(|name| Ok(names.in_model(name)))? }.with_scales(&files.group)
    }

    /// Every tensor of a model's files, before any renaming.
    pub fn before_renaming(files: &ModelFiles) -> Result<Self> {
        let catalog = Self::of_first(files, &Self::file_names(files))?;
        if files.naming.weights.mentions_wrappers() { Ok(catalog) } else { catalog.unwrapped() }
    }

    /// Strips what PyTorch's wrappers add to names. A model or a prefix that has those parts still
    /// finds its tensors.
    pub fn unwrapped(self) -> Result<Self> {
        let lookup = Lookup::unwrapping(self.entries.keys());
        let renamed = self.renamed(|name| Ok(Some(lookup.unwrapped(name))))?;
        Ok(Self { lookup, ..renamed })
    }

    /// The key of the entry that a model calls `name`.
    pub fn key(&self, name: &str) -> Option<String> {
        self.lookup.key(name, &self.entries)
    }

    /// Whether an entry can fill a tensor of this shape. It may lack the rows of tokens that were added.
    pub fn fits(&self, entry: &Entry, shape: &[usize]) -> bool {
        match (&entry.shape[..], shape) {
            ([stored, rest @ ..], [rows, same @ ..]) if self.growth == Some([*stored, *rows]) => {
                rest == same
            }
            (stored, _) => stored == shape,
        }
    }

    /// The file and the offset of an entry's bytes, if it is in a safetensors file.
    pub fn file_offset(&self, entry: &Entry) -> Option<(&Path, u64)> {
        let Location::Safetensors { file, offset } = entry.location else { return None };
        Some((self.paths[file].as_ref(), offset))
    }

    /// The names to look for a model's weights under: the one that the user gave, or else the usual
    /// ones.
    pub fn file_names(files: &ModelFiles) -> Vec<&str> {
        files.naming.file.as_deref().map_or([WEIGHTS, PICKLES].concat(), |file| vec![file])
    }

    /// [`Self::find_first`] for files that must be there.
    pub fn of_first(files: &ModelFiles, names: &[&str]) -> Result<Self> {
        let lacking = || files.lacks(&format!("{}, whole or indexed", names.join(" or ")));
        files.group.share(|| Self::read_first(files, names)?.ok_or_else(lacking))
    }

    /// Catalogs the first of `names` that exists, as one file or with an index. Rank 0 fetches it
    /// and reads its headers; every rank gets the result.
    pub fn find_first(files: &ModelFiles, names: &[&str]) -> Result<Option<Self>> {
        files.group.share(|| Self::read_first(files, names))
    }

    fn read_first(files: &ModelFiles, names: &[&str]) -> Result<Option<Self>> {
        let mut catalog = Self { name: files.source.to_string(), ..Self::default() };
        for name in names {
            let is_pickle = is_pickle(name);
            if let Some(path) = files.fetch(name)? {
                return catalog.add_file(&path, is_pickle, |_| true).map(|()| Some(catalog));
            }
            let name = format!("{name}.index.json");
            if let Some(index) = files.read_on_rank_0(&name)? {
                let index = files.parse(&name, &index)?;
                return catalog.add_indexed(files, &name, index, is_pickle).map(|()| Some(catalog));
            }
        }
        Ok(None)
    }

    /// The tensors that `make` returns on rank 0. No other rank calls it.
    pub fn in_memory(
        name: &str,
        group: &Group,
        make: impl FnOnce() -> Result<HashMap<String, Tensor>>,
    ) -> Result<Self> {
        let mut in_memory = HashMap::new();
        let entries = group.share(|| {
            in_memory = make()?;
            let entry = |(key, tensor): (&String, &Tensor)| {
                let location = Location::Memory { key: key.clone() };
                (key.clone(), Entry::new(tensor.dtype().into(), tensor.dims(), location))
            };
            Result::Ok(in_memory.iter().map(entry).collect())
        })?;
        Ok(Self { name: name.into(), entries, in_memory, ..Self::default() })
    }

    /// Keeps the tensors whose names start with `prefix`, and strips it.
    pub fn under(self, prefix: &str) -> Result<Self> {
        let prefix = &self.lookup.unwrapped(prefix);
        if prefix.is_empty() {
            return Ok(self);
        }
        let example =
            self.entries.keys().next().map_or(String::new(), |name| format!("; one is `{name}`"));
        let strip =
            |(name, entry): (String, Entry)| Some((name.strip_prefix(prefix)?.to_owned(), entry));
        let entries: BTreeMap<_, _> = self.entries.into_iter().filter_map(strip).collect();
        if entries.is_empty() {
            return Err(Error::Load(format!(
                "no name in {} starts with the prefix `{prefix}`{example}",
                self.name
            )));
        }
        Ok(Self { name: format!("{}, under `{prefix}`,", self.name), entries, ..self })
    }

    /// Renames the tensors, and drops those for which `rename` gives `None`.
    pub fn renamed(self, rename: impl Fn(&str) -> Result<Option<String>>) -> Result<Self> {
        let mut entries = BTreeMap::new();
        for (old, entry) in self.entries {
            let Some(new) = rename(&old)? else { continue };
            if entries.insert(new.clone(), entry).is_some() {
                return Err(Error::Load(format!(
                    "{} has `{new}` under two names; one is `{old}`",
                    self.name
                )));
            }
        }
        Ok(Self { entries, ..self })
    }

    fn add_indexed(
        &mut self,
        files: &ModelFiles,
        index_name: &str,
        Index { weight_map }: Index,
        is_pickle: bool,
    ) -> Result<()> {
        for file in weight_map.values().collect::<BTreeSet<_>>() {
            let path = files
                .fetch(file)?
                .ok_or_else(|| files.lacks(&format!("{file}, which {index_name} names")))?;
            self.add_file(&path, is_pickle, |tensor| {
                weight_map.get(tensor).is_none_or(|listed| listed == file)
            })?;
        }
        // candle lists no bool or int32 tensor of a pickle, so a pickle's index cannot be checked
        // here. If the model needs such a tensor, it is reported as missing later.
        match weight_map
            .iter()
            .find(|(tensor, _)| !is_pickle && !self.entries.contains_key(*tensor))
        {
            Some((tensor, file)) => Err(files.invalid(
                index_name,
                format!("it says that `{tensor}` is in {file}, but it is not"),
            )),
            None => Ok(()),
        }
    }

    fn add_file(
        &mut self,
        path: &Path,
        is_pickle: bool,
        belongs_here: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let file = self.paths.len();
        let mut add = |name: String, dtype, shape: &[usize], location| {
            if belongs_here(&name) {
                self.entries.insert(name, Entry::new(dtype, shape, location));
            }
        };
        if is_pickle {
            for info in pickle::list(path)? {
                let location = Location::Pickle { file, key: info.name.clone() };
                add(info.name, info.dtype.into(), info.layout.dims(), location);
            }
        } else {
            let (start, header) = read_header(path)?;
            self.metadata.extend(header.metadata().clone().unwrap_or_default());
            for (name, info) in header.tensors() {
                let offset = start + info.data_offsets.0 as u64;
                add(name, info.dtype, &info.shape, Location::Safetensors { file, offset });
            }
        }
        self.paths.push(std::path::absolute(path).map_err(Error::io(path))?.into());
        Ok(())
    }

    pub(super) fn open(&self, entry: &Entry) -> Result<EntryData<'_>> {
        Ok(match &entry.location {
            &Location::Safetensors { file, offset } => EntryData::InFile {
                path: self.paths[file].as_ref(),
                offset,
                bytes_read: &self.bytes_read,
            },
            Location::Pickle { file, key } => {
                let (path, pickles) = (Path::new(&self.paths[*file]), &mut *self.pickles.lock());
                if !pickles.contains_key(file) {
                    pickles.insert(*file, pickle::open(path)?);
                }
                if let Some(offset) = pickle::offset(path, &pickles[file], key) {
                    return Ok(EntryData::InFile { path, offset, bytes_read: &self.bytes_read });
                }
                let bytes = pickle::read(path, &pickles[file], key)?;
                self.bytes_read.fetch_add(bytes.len() as u64, Ordering::Relaxed);
                EntryData::Whole(bytes)
            }
            Location::Memory { key } => EntryData::Whole(to_bytes(
                self.in_memory.get(key).ok_or(candle_core::Error::UnwrapNone)?,
            )?),
        })
    }

    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.load(Ordering::Relaxed)
    }
}

impl EntryData<'_> {
    /// Fills `out` from byte `start` on.
    pub fn read(&self, start: usize, out: &mut [u8]) -> Result<()> {
        match self {
            Self::InFile { path, offset, bytes_read } => {
                File::open(path)
                    .and_then(|file| file.read_exact_at(out, offset + start as u64))
                    .map_err(Error::io(path))?;
                bytes_read.fetch_add(out.len() as u64, Ordering::Relaxed);
            }
            Self::Whole(bytes) => match bytes.get(start..start + out.len()) {
                Some(bytes) => out.copy_from_slice(bytes),
                None => {
                    return Err(Error::Load("a file of weights changed while it was read".into()));
                }
            },
        }
        Ok(())
    }
}

/// Reads the header of a safetensors file, and checks it against the file's size. Returns the
/// offset of the data too.
pub fn read_header(path: &Path) -> Result<(u64, Metadata)> {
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
