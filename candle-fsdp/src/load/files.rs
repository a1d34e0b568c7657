//! A model's files, as every rank sees them through rank 0.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_core::DType;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::file_names::{CONFIG, PIPELINE, is_model_file};
use super::source::Store;
use super::{Catalog, Naming, Renaming, Source, Variant, decode_text};
use crate::comm::Group;
use crate::error::{Error, Result};

/// The most bytes in a config or a tokenizer's file, which every rank holds in memory.
const SMALL_FILE_LIMIT: u64 = 256 << 20;

/// The files of a model. Rank 0 alone fetches and reads them; the other ranks get what they need
/// from it, and need neither the network nor the disk.
///
/// Every rank must make the same calls. If rank 0 meets an error, all return it.
#[derive(Clone)]
pub struct ModelFiles {
    pub(crate) source: Source,
    pub(crate) group: Group,
    pub(crate) naming: Naming,
    /// Small files that stand in for the model's own.
    pub(crate) replaced: BTreeMap<String, Arc<[u8]>>,
    /// Whether `config` is no longer the stored one.
    pub(crate) is_config_edited: bool,
    /// The size of the stored vocabulary, and the size that it has been grown to.
    pub(super) growth: Option<[usize; 2]>,
    is_on_hub: bool,
    /// Only rank 0 opens the source.
    store: Option<Arc<Store>>,
    /// The text of `config.json` or, if there is none, the error message for whoever asks for it.
    pub(super) config: std::result::Result<String, String>,
}

impl ModelFiles {
    /// Finds the model and reads its `config.json`, if it has one. No weights are fetched yet.
    pub fn open(source: Source, group: &Group) -> Result<Self> {
        let mut files = Self {
            source: source.in_folder_of_file(),
            group: group.clone(),
            naming: Naming::default(),
            replaced: BTreeMap::new(),
            is_config_edited: false,
            growth: None,
            is_on_hub: false,
            store: None,
            config: Ok(String::new()),
        };
        let found = group.share(|| -> Result<_> {
            let (store, file) = files.source.open()?;
            let is_on_hub = matches!(store, Store::Hub(_));
            files.store = Some(Arc::new(store));
            let mut config = files.read_on_rank_0(CONFIG)?;
            if config.is_none()
                && file.is_none()
                && files.source.subfolder.is_none()
                && files.fetch(PIPELINE)?.is_some()
            {
                files.source.subfolder = Some("transformer".into());
                config = files.read_on_rank_0(CONFIG)?;
            }
            let text = config.map(|bytes| files.decode(CONFIG, &bytes).map(String::from));
            Ok((
                files.source.subfolder.clone(),
                file,
                is_on_hub,
                text.transpose()?.ok_or_else(|| files.lacks(CONFIG).to_string()),
            ))
        })?;
        (files.source.subfolder, files.naming.file, files.is_on_hub, files.config) = found;
        Ok(files)
    }

    /// Says that the weights have other names in these files than in the model. Loading translates
    /// them. An export like these files, or a converted checkpoint with this origin, gets the
    /// files' names back.
    pub fn renamed(mut self, names: Renaming) -> Self {
        self.naming.weights = names;
        self
    }

    /// Says that this is a diffusion model, and what ComfyUI calls its layers. Adapters are then saved
    /// under those names too, and [`crate::checkpoint::Adapters`] reads them.
    #[doc(hidden)]
    pub fn comfyui_names(mut self, names: Renaming) -> Self {
        self.naming.comfyui = Some(names);
        self
    }

    /// Gives the model these `bytes` in the place of one of its tokenizer's files, its `chat_template.jinja`
    /// or its `generation_config.json`. Exports and checkpoints carry them, and so do adapters.
    pub fn replace_file(mut self, name: &str, bytes: &[u8]) -> Self {
        self.replaced.insert(name.into(), bytes.into());
        self
    }

    /// Says which of several look-alike models these files hold.
    #[doc(hidden)]
    pub fn variant(mut self, variant: Option<Variant>) -> Self {
        self.naming.variant = variant;
        self
    }

    /// The `__metadata__` in the headers of the weights' files. To read it, the files are
    /// downloaded in full.
    #[doc(hidden)]
    pub fn metadata(&self) -> Result<BTreeMap<String, String>> {
        Ok(Catalog::find_first(self, &Catalog::file_names(self))?.unwrap_or_default().metadata)
    }

    /// On rank 0, the paths of the model's weights, config, tokenizer and adapters, so that a
    /// program can avoid overwriting them. For a model on the Hub, only the files in the cache are
    /// listed.
    pub fn paths(&self) -> Vec<PathBuf> {
        let is_own = |name: &String| is_model_file(name, self.naming.file.as_deref());
        let names = self.names_in("").into_iter().filter(is_own);
        let names = names.chain([format!("../{PIPELINE}")]);
        names
            .filter_map(|name| Some(self.folder()?.join(name)))
            .filter(|path| path.is_file())
            .collect()
    }

    /// On rank 0: the names in a folder beside the config, as far as they are on this disk.
    pub(crate) fn names_in(&self, folder: &str) -> Vec<String> {
        let entries = self.folder().and_then(|own| own.join(folder).read_dir().ok());
        entries
            .into_iter()
            .flatten()
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
            .collect()
    }

    fn folder(&self) -> Option<PathBuf> {
        Some(self.store.as_ref()?.folder()?.join(self.source.within("")))
    }

    /// Whether reading a file may mean downloading it.
    #[doc(hidden)]
    pub fn is_on_hub(&self) -> bool {
        self.is_on_hub
    }

    /// Whether the source named the file of the weights.
    #[doc(hidden)]
    pub fn is_one_file(&self) -> bool {
        self.naming.file.is_some()
    }

    /// Where the files are, for messages.
    pub fn source(&self) -> &Source {
        &self.source
    }

    /// Whether there is such a file beside the config. One that is on the Hub is downloaded.
    #[doc(hidden)]
    pub fn has(&self, name: &str) -> Result<bool> {
        self.group.share(|| self.fetch(name).map(|path| path.is_some()))
    }

    /// Whether the model has a `config.json`.
    pub fn has_config(&self) -> bool {
        self.config.is_ok()
    }

    /// The `model_index.json` of the diffusers pipeline that lists the model's folder, if one does.
    #[doc(hidden)]
    pub fn pipeline_config(&self) -> Result<Option<Map<String, Value>>> {
        self.group.share(|| -> Result<_> {
            let beside =
                |store: &Arc<Store>| store.fetch_beside(self.source.subfolder.as_deref(), PIPELINE);
            let Some((path, folder)) = self.store.as_ref().map_or(Ok(None), beside)? else {
                return Ok(None);
            };
            let bytes = self.read_small(PIPELINE, &path)?;
            let config: Map<_, _> = self.parse(PIPELINE, &bytes)?;
            Ok(config.contains_key(&folder).then_some(config))
        })
    }

    /// The shape of each tensor, by its name in the files without any wrapper's part; `None` if
    /// there are no weights. Rank 0 reads only the files' headers, but must download the files in
    /// full.
    pub fn shapes(&self) -> Result<Option<BTreeMap<String, Vec<usize>>>> {
        let catalog = Catalog::find_first(self, &Catalog::file_names(self))?;
        let catalog =
            catalog.map(|catalog| catalog.unwrapped()?.with_scales(&self.group)).transpose()?;
        let shapes = |catalog: Catalog| {
            catalog.entries.into_iter().map(|(name, entry)| (name, entry.shape)).collect()
        };
        Ok(catalog.map(shapes))
    }

    /// The dtype that most of the weights' elements are stored in, for [`crate::train::Rehearsal::stored_dtype`].
    /// Either kind of fp8 is `F8E4M3`. Every rank must call it.
    pub fn dtype(&self) -> Result<DType> {
        let mut counts = HashMap::<DType, usize>::new();
        for entry in Catalog::of(self)?.entries.values() {
            let dtype = entry.code().map_or(entry.dtype.try_into().ok(), |_| Some(DType::F8E4M3));
            *counts.entry(dtype.filter(DType::is_float).unwrap_or(DType::F32)).or_default() +=
                entry.len();
        }
        let most = counts.into_iter().max_by_key(|(dtype, count)| (*count, dtype.as_str()));
        Ok(most.map_or(DType::F32, |(dtype, _)| dtype))
    }

    /// The model's `config.json`.
    pub fn config<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_str(self.config_text()?).map_err(|cause| self.invalid(CONFIG, cause))
    }

    pub(crate) fn config_text(&self) -> Result<&str> {
        self.config.as_deref().map_err(|missing| Error::Load(missing.clone()))
    }

    /// Parses `json`, which is the contents of the file `name`.
    pub(crate) fn parse<T: DeserializeOwned>(&self, name: &str, json: &[u8]) -> Result<T> {
        serde_json::from_str(self.decode(name, json)?).map_err(|cause| self.invalid(name, cause))
    }

    fn decode<'a>(&self, name: &str, bytes: &'a [u8]) -> Result<&'a str> {
        decode_text(bytes).map_err(|cause| self.invalid(name, cause))
    }

    /// Reads a small file beside the config, such as `tokenizer.json`.
    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        match self.read_if_present(name)? {
            Some(bytes) => Ok(bytes),
            // Only rank 0 knows where it looked.
            None => self.group.share(|| Err(self.lacks(name))),
        }
    }

    /// [`read`](Self::read), for a file that a model may lack.
    pub fn read_if_present(&self, name: &str) -> Result<Option<Vec<u8>>> {
        if let Some(bytes) = self.replaced.get(name) {
            return Ok(Some(bytes.to_vec()));
        }
        if name == CONFIG && self.is_config_edited {
            return Ok(Some(self.config_text()?.into()));
        }
        let mut bytes = None;
        let is_present = self.group.share(|| {
            bytes = self.read_on_rank_0(name)?;
            Result::Ok(bytes.is_some())
        })?;
        let send = || self.group.broadcast_unsized(name, 0, false, bytes.unwrap_or_default());
        is_present.then(send).transpose()
    }

    /// On rank 0: the local path of a file beside the config, if the model has it.
    pub(crate) fn fetch(&self, name: &str) -> Result<Option<PathBuf>> {
        let Some(store) = &self.store else { return Ok(None) };
        store.fetch(&self.source.within(name))
    }

    /// On rank 0: the bytes of a small file beside the config, if the model has it. No other rank
    /// takes part.
    pub(crate) fn read_on_rank_0(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.fetch(name)?.map(|path| self.read_small(name, &path)).transpose()
    }

    fn read_small(&self, name: &str, path: &Path) -> Result<Vec<u8>> {
        if path.metadata().map_err(Error::io(path))?.len() > SMALL_FILE_LIMIT {
            return Err(self.invalid(
                name,
                format!("it is larger than the limit of {} MiB", SMALL_FILE_LIMIT >> 20),
            ));
        }
        std::fs::read(path).map_err(Error::io(path))
    }

    pub(crate) fn is_offline(&self) -> bool {
        self.store.as_ref().is_some_and(|store| store.is_offline())
    }

    /// The error for a missing file. Only rank 0 can add where it looked.
    pub(crate) fn lacks(&self, what: &str) -> Error {
        let hint = self.store.as_ref().map(|store| store.missing_file_hint()).unwrap_or_default();
        Error::Load(format!("{} has no {what}{hint}", self.source))
    }

    pub(crate) fn invalid(&self, name: &str, cause: impl std::fmt::Display) -> Error {
        Error::Load(format!("{name} of {}: {cause}", self.source))
    }
}

impl std::fmt::Debug for ModelFiles {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("ModelFiles").field(&self.source).finish()
    }
}
