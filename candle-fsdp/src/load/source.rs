//! Where a model's files are.

use std::path::{Component, Path, PathBuf};

use super::download::Repository;
use super::file_names::{EXTENSION, is_pickle, unsplit_name};
use crate::error::{Error, Result};

/// A model on the Hugging Face Hub, in a folder or in one file. Only rank 0 ever looks there.
///
/// The Hub is reached with the variables of Python's `huggingface_hub`, such as `HF_TOKEN`,
/// `HF_HOME` and `HF_HUB_OFFLINE`, and the cache is shared with it. That needs the default feature
/// `hub`.
#[derive(Clone)]
pub struct Source {
    kind: Kind,
    name: PathBuf,
    revision: Option<String>,
    token: Option<String>,
    pub(super) subfolder: Option<String>,
    file: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Hub,
    Folder,
    Either,
}

impl Source {
    /// A folder if rank 0 has one of this name, and a Hub id if not, as `from_pretrained` decides. The
    /// path of a `.safetensors` or `.pth` file means that [`file`](Self::file) of its folder.
    pub fn new(id_or_folder: impl Into<PathBuf>) -> Self {
        Self {
            kind: Kind::Either,
            name: id_or_folder.into(),
            revision: None,
            token: None,
            subfolder: None,
            file: None,
        }
    }

    /// A Hub id such as `HuggingFaceTB/SmolLM2-135M`.
    pub(super) fn hub(id: &str) -> Self {
        Self { kind: Kind::Hub, ..Self::new(id) }
    }

    /// A folder on rank 0's disk.
    pub(super) fn folder(path: impl Into<PathBuf>) -> Self {
        Self { kind: Kind::Folder, ..Self::new(path) }
    }

    /// A branch, tag or commit of a Hub model; `main` by default.
    pub fn revision(self, revision: impl Into<String>) -> Self {
        Self { revision: Some(revision.into()), ..self }
    }

    /// The folder within the model that has the config and weights. By default that is the top, or
    /// `transformer` in a diffusers pipeline. An empty name always means the top.
    pub fn subfolder(self, subfolder: impl Into<String>) -> Self {
        Self { subfolder: Some(subfolder.into()), ..self }
    }

    /// Adds the folder `name` to the subfolder.
    pub fn join(self, name: &str) -> Self {
        let joined = self.within(name);
        self.subfolder(joined)
    }

    /// The `.safetensors` or `.pth` file that has the weights, if its name is none of the usual ones. Exports
    /// get the name of a `.safetensors` too. A `config.json` beside it is still read if there is one.
    pub fn file(self, name: impl Into<String>) -> Self {
        Self { file: Some(name.into()), ..self }
    }

    /// An access token for the Hub, in place of the one that `HF_TOKEN` or `hf auth login` gives.
    pub fn token(self, token: impl Into<String>) -> Self {
        Self { token: Some(token.into()), ..self }
    }

    /// Moves any folders in the file's name into the subfolder.
    pub(super) fn in_folder_of_file(self) -> Self {
        let file = self.file.clone().unwrap_or_default();
        match file.rsplit_once('/') {
            Some((folder, name)) => self.join(folder).file(name),
            None => self,
        }
    }

    /// The path from the model's top to a file of the subfolder.
    pub(super) fn within(&self, name: &str) -> String {
        let joined = |folder: &String| format!("{}/{name}", folder.trim_end_matches('/'));
        self.subfolder.as_ref().filter(|folder| !folder.is_empty()).map_or(name.into(), joined)
    }

    /// Finds the model. Returns the name of the weights' file too, if the user gave one.
    pub(super) fn open(&self) -> Result<(Store, Option<String>)> {
        let name = self.name.display();
        let (store, file) = match self.kind != Kind::Hub && self.name.is_file() {
            true if self.revision.is_some() || self.subfolder.is_some() || self.file.is_some() => {
                return Err(Error::Load(format!(
                    "{name} is a file, so it has no revision, subfolder or file to choose"
                )));
            }
            true => {
                let mut folder = std::path::absolute(&self.name).map_err(Error::io(&self.name))?;
                let file = folder.file_name().map(|file| file.to_string_lossy().into());
                folder.pop();
                (Store::Folder(folder), file)
            }
            false => (self.open_folder()?, self.file.clone()),
        };
        let why_not = |file: &String| match file.ends_with(EXTENSION) || is_pickle(file) {
            false => {
                Some("weights in one file must be .safetensors, or PyTorch's .pth, .pt or .bin")
            }
            true => unsplit_name(file).map(|_| "it is one of several: give their folder"),
        };
        match file.as_ref().and_then(why_not) {
            Some(cause) => Err(Error::Load(format!("{self} is a file, and {cause}"))),
            None => Ok((store, file)),
        }
    }

    fn open_folder(&self) -> Result<Store> {
        let name = self.name.to_string_lossy();
        if self.kind != Kind::Hub && self.name.is_dir() {
            return match &self.revision {
                Some(revision) => Err(Error::Load(format!(
                    "{name} is a folder, so it has no revision `{revision}`"
                ))),
                None => Ok(Store::Folder(self.name.clone())),
            };
        }
        match (self.kind, is_hub_id(&name)) {
            (Kind::Either | Kind::Folder, _)
                if name.ends_with(EXTENSION) || name.ends_with(".pth") =>
            {
                Err(Error::Load(format!("there is no file {name}")))
            }
            (Kind::Hub | Kind::Either, true) => {
                Repository::open(&name, self.revision.clone(), self.token.clone())
                    .map(|hub| Store::Hub(hub.into()))
            }
            (Kind::Hub, false) => {
                Err(Error::Load(format!("`{name}` is not a Hub id, which looks like `owner/name`")))
            }
            _ => Err(Error::Load(format!("there is no folder {name}"))),
        }
    }
}

/// Leaves the token out.
impl std::fmt::Debug for Source {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { name, revision, subfolder, file, .. } = self;
        f.debug_struct("Source")
            .field("name", name)
            .field("revision", revision)
            .field("subfolder", subfolder)
            .field("file", file)
            .finish()
    }
}

impl std::fmt::Display for Source {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}", self.name.display())?;
        let mut parts = self.subfolder.iter().chain(&self.file).filter(|part| !part.is_empty());
        parts.try_for_each(|part| write!(f, "/{part}"))
    }
}

fn is_hub_id(name: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split('/').count() <= 2 && name.split('/').all(is_part)
}

/// An opened [`Source`].
pub(super) enum Store {
    Folder(PathBuf),
    Hub(Box<Repository>),
}

impl Store {
    /// The local path of a file of the model, fetched if need be; `None` if it has no such file.
    pub fn fetch(&self, name: &str) -> Result<Option<PathBuf>> {
        if !Path::new(name).components().all(|part| matches!(part, Component::Normal(_))) {
            return Err(Error::Load(format!("`{name}` points outside the model's folder")));
        }
        match self {
            Self::Folder(folder) => Ok(Some(folder.join(name)).filter(|path| path.is_file())),
            Self::Hub(repository) => repository.fetch(name),
        }
    }

    /// Looks for `name` in the folder above `subfolder` or, without one, above the model's folder.
    /// Returns its path, and the name of the folder that it is beside.
    pub fn fetch_beside(
        &self,
        subfolder: Option<&str>,
        name: &str,
    ) -> Result<Option<(PathBuf, String)>> {
        let folder = match (self, subfolder) {
            (_, Some(subfolder)) => PathBuf::from(subfolder),
            (Self::Folder(folder), None) => {
                std::path::absolute(folder).map_err(Error::io(folder))?
            }
            (Self::Hub(_), None) => return Ok(None),
        };
        let beside = folder.with_file_name(name);
        let path = match subfolder {
            Some(_) => self.fetch(&beside.to_string_lossy())?,
            None => Some(beside).filter(|path| path.is_file()),
        };
        Ok(path.zip(folder.file_name().map(|own| own.to_string_lossy().into())))
    }

    /// Whether a file that is missing may only be missing from the cache.
    pub fn is_offline(&self) -> bool {
        matches!(self, Self::Hub(repository) if repository.offline().is_some())
    }

    /// Why a file may be missing, other than that the model lacks it.
    pub fn missing_file_hint(&self) -> String {
        let Self::Hub(repository) = self else { return String::new() };
        match repository.offline() {
            Some(cause) => format!(" in the local cache, and {cause}"),
            None => " on the Hub (check the id and the revision; it is not a local folder either)"
                .into(),
        }
    }

    /// The model's top folder on this disk. For the Hub, that folder has only what has been fetched.
    pub fn folder(&self) -> Option<PathBuf> {
        match self {
            Self::Folder(folder) => Some(folder.clone()),
            Self::Hub(repository) => repository.snapshot(),
        }
    }
}
