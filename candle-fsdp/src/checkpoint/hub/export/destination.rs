//! The folder of an export, and what in it must not be harmed.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use soft_canonicalize::soft_canonicalize;

use crate::checkpoint::format::{MANIFEST, Reader};
use crate::checkpoint::fs::names_in;
use crate::checkpoint::state::ModelAssets;
use crate::error::{Error, Result};
use crate::load::file_names::{PIPELINE, is_model_file, is_weights_file};
use crate::load::{Variant, read_header};

/// The entry, in the header of every exported file of tensors, by which an earlier export is known.
pub(super) const MARK: (&str, &str) = ("exported_by", "candle-fsdp");

/// A folder to export in, and what becomes of what it holds. Any path converts into one.
///
/// By default an earlier export is replaced, or set aside if it has another config. A folder with weights
/// that no export wrote is refused.
#[derive(Clone, Debug)]
pub struct Destination {
    pub(super) folder: PathBuf,
    pub(super) overwrite: bool,
    pub(super) keep_earlier: bool,
    inputs: Vec<PathBuf>,
}

impl<P: Into<PathBuf>> From<P> for Destination {
    fn from(folder: P) -> Self {
        Self { folder: folder.into(), overwrite: false, keep_earlier: false, inputs: Vec::new() }
    }
}

impl Destination {
    /// Treats weights that no export wrote as an earlier export. The original model is still refused.
    pub fn overwrite(self, overwrite: bool) -> Self {
        Self { overwrite, ..self }
    }

    /// Adds `.old` to the names of an earlier export's files, unless its weights equal the new ones.
    pub fn keep_earlier(self, keep_earlier: bool) -> Self {
        Self { keep_earlier, ..self }
    }

    /// Files that the program reads. The folder is refused if a save could replace or rename one.
    pub fn spare(mut self, inputs: impl IntoIterator<Item = PathBuf>) -> Self {
        self.inputs.extend(inputs);
        self
    }

    /// Whether a save could write at `path`. The answer does not cover the index of weights that
    /// have a name of their own.
    pub fn may_write(&self, path: &Path) -> bool {
        let real = soft_canonicalize(path).unwrap_or_default();
        let name = real.file_name().unwrap_or_default().to_string_lossy();
        real.parent().is_some_and(|parent| self.is(parent))
            && (is_model_file(&name, None) || name.ends_with(".safetensors"))
    }

    /// Whether this is `folder`, by whatever path. The folder need not exist yet.
    pub(super) fn is(&self, folder: &Path) -> bool {
        matches!([&*self.folder, folder].map(soft_canonicalize), [Ok(own), Ok(other)] if own == other)
    }

    pub(super) fn check_is_not(&self, original: Option<&Path>) -> Result<()> {
        match original.is_some_and(|original| self.is(original)) {
            true => Err(Error::Invalid(format!(
                "saving in {} would overwrite the original model",
                self.folder.display()
            ))),
            false => Ok(()),
        }
    }

    /// On rank 0: refuses a folder in which a save would harm the original model, an input or
    /// another model.
    pub(super) fn check(&self, original: &ModelAssets) -> Result<()> {
        self.check_is_not(original.folder.as_deref())?;
        let folder = &soft_canonicalize(&self.folder).unwrap_or(self.folder.clone());
        let refuse =
            |what: &str| Err(Error::Invalid(format!("{} is {what}", self.folder.display())));
        if folder.join(PIPELINE).is_file() {
            return refuse(
                "a diffusers pipeline, and a model saved there would hide the one in its transformer/",
            );
        }
        if folder.join(MANIFEST).is_file() && Reader::open(folder).is_ok() {
            return refuse("a checkpoint; a model needs a folder of its own");
        }
        Variant::check_folder(original.naming.variant.as_ref(), &self.folder)?;
        let (own, mut names) = (original.custom_file_name(), names_in(folder).unwrap_or_default());
        names.retain(|name| is_model_file(name, own) && !folder.join(name).is_dir());
        names.sort();
        // All inputs are checked first, so that no message advises overwriting one.
        names.iter().try_for_each(|name| self.check_is_no_input(&folder.join(name), original))?;
        names.retain(|name| is_weights_file(name, own) && !name.ends_with(".json"));
        names.iter().try_for_each(|name| self.check_is_an_export(&folder.join(name), original))
    }

    /// Compares inodes, since links of any kind, and chains of them, all end at one.
    fn check_is_no_input(&self, path: &Path, original: &ModelAssets) -> Result<()> {
        let inode = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
        let is_it = |input: &&PathBuf| inode(input).is_some_and(|input| Some(input) == inode(path));
        let what = match (original.paths.iter().find(is_it), self.inputs.iter().find(is_it)) {
            (Some(_), _) => "the original model".into(),
            (_, Some(input)) => format!("the input {}", input.display()),
            _ => return Ok(()),
        };
        Err(Error::Invalid(format!(
            "saving would overwrite {}, which is {what}: choose another folder",
            path.display()
        )))
    }

    fn check_is_an_export(&self, path: &Path, original: &ModelAssets) -> Result<()> {
        let header = read_header(path).ok().and_then(|(_, header)| header.metadata().clone());
        let (marks, path) = (header.unwrap_or_default(), path.display());
        if let Some(Variant { name, marks: own, .. }) = &original.naming.variant
            && let Some((key, other)) =
                marks.iter().find(|(key, other)| own.get(*key).is_some_and(|own| own != *other))
        {
            return Err(Error::Invalid(format!(
                "saving would overwrite {path}, whose `{key}` is {other}, and this is {name}: choose another folder"
            )));
        }
        if self.overwrite || marks.get(MARK.0).is_some_and(|mark| mark == MARK.1) {
            return Ok(());
        }
        let cause = format!(
            "saving would overwrite {path}, which is not an earlier export: choose another folder, or ask for `overwrite`"
        );
        Err(Error::argument("overwrite", cause))
    }
}
