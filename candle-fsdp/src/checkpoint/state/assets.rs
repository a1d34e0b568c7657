//! What a model needs beside its weights, which checkpoints and exports carry along.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use safetensors::Dtype;
use serde_json::{Map, Value};

use crate::error::{Error, Result};
use crate::load::file_names::{
    CONFIG, TEMPLATE, TEMPLATES, TOKENIZER_FILES, is_other_template, is_pickle, is_tokenizer_file,
};
use crate::load::{Catalog, ModelFiles, Naming};

/// The other chat templates that transformers names. The Hub is asked for these, as it is not listed.
const USUAL_TEMPLATES: [&str; 2] = ["tool_use.jinja", "rag.jinja"];

/// A model's config and tokenizer, on every rank.
#[derive(Clone, Default)]
pub struct ModelAssets {
    /// The model's Hub id or folder.
    pub source: String,
    /// The canonical path of the model's folder, on rank 0's disk.
    pub folder: Option<PathBuf>,
    /// The paths of the model's files. Only rank 0 has them.
    pub paths: Vec<PathBuf>,
    /// The text of `config.json`, which is a JSON object.
    pub config: Option<String>,
    /// The tokenizer's files, by name.
    pub files: BTreeMap<String, Arc<[u8]>>,
    /// The names of the `files` that the program put in the place of the model's own, and that of the
    /// config if it edited that.
    pub replaced: Vec<String>,
    pub other_models: Vec<ForeignTensor>,
    pub(crate) naming: Naming,
}

/// A tensor of another model in the same file, such as a repack's VAE. An export copies it.
#[derive(Clone)]
pub struct ForeignTensor {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// The file stays open, so that the export does not depend on what becomes of its path. A rank
    /// that cannot open it has `None`.
    pub file: Option<Arc<File>>,
    pub offset: u64,
}

/// The tensors in the model's files that lack its prefix.
pub(crate) fn other_models(model: &ModelFiles) -> Result<Vec<ForeignTensor>> {
    let names = &model.naming.weights;
    if !names.has_prefix() {
        return Ok(Vec::new());
    }
    let catalog = Catalog::before_renaming(model)?;
    let (mut open, mut others) = (BTreeMap::new(), Vec::new());
    for (name, entry) in &catalog.entries {
        let is_own = names.in_model(name).is_some();
        if let Some((path, offset)) = catalog.file_offset(entry).filter(|_| !is_own) {
            let file =
                open.entry(path).or_insert_with(|| File::open(path).ok().map(Arc::new)).clone();
            others.push(ForeignTensor {
                name: name.clone(),
                dtype: entry.dtype,
                shape: entry.shape.clone(),
                file,
                offset,
            });
        }
    }
    Ok(others)
}

impl ModelAssets {
    pub fn of(model: &ModelFiles) -> Result<Self> {
        let read_config = || {
            model.config::<Map<String, Value>>()?;
            model.config_text().map(String::from)
        };
        if let Some(name) = model.replaced.keys().find(|name| !is_tokenizer_file(name)) {
            return Err(Error::Invalid(format!(
                "`{name}` is none of the files of a tokenizer, so it cannot be replaced"
            )));
        }
        let mut found = Self {
            source: model.source.to_string(),
            folder: folder_of(model)?,
            paths: model.paths(),
            config: model.has_config().then(read_config).transpose()?,
            files: model.replaced.clone(),
            replaced: model.replaced.keys().cloned().collect(),
            other_models: other_models(model)?,
            naming: model.naming.clone(),
        };
        found.replaced.extend(model.is_config_edited.then(|| CONFIG.into()));
        if found.config.is_none() || found.is_diffusers_model() {
            return Ok(found);
        }
        let names: Vec<String> = model.group.share(|| -> Result<_> {
            let mut names = Vec::new();
            let mut templates = model.names_in(TEMPLATES);
            templates.extend(USUAL_TEMPLATES.map(String::from));
            let templates = templates.iter().map(|name| format!("{TEMPLATES}/{name}"));
            for name in TOKENIZER_FILES
                .map(String::from)
                .into_iter()
                .chain(templates)
                .filter(|name| is_tokenizer_file(name))
                .filter(|name| !(is_other_template(name) && model.replaced.contains_key(TEMPLATE)))
            {
                names.extend(model.fetch(&name)?.map(|_| name));
            }
            if model.is_offline() && !names.iter().any(|name| name.starts_with("tokenizer")) {
                crate::warn!("{}, so none will be saved", model.lacks("tokenizer"));
            }
            Ok(names)
        })?;
        for name in names {
            found.files.insert(name.clone(), model.read(&name)?.into());
        }
        Ok(found)
    }

    /// The name that the weights are exported under, if they came as one safetensors file.
    pub fn custom_file_name(&self) -> Option<&str> {
        self.naming.file.as_deref()?.rsplit('/').next().filter(|name| !is_pickle(name))
    }

    /// Takes over the files that `run` put in the place of its model's.
    pub fn take_replacements(&mut self, run: &Self) {
        if run.replaced.iter().any(|name| name == CONFIG) {
            self.config = run.config.clone();
        }
        for (name, bytes) in run.files.iter().filter(|(name, _)| run.replaced.contains(name)) {
            self.files.retain(|own, _| name != TEMPLATE || !is_other_template(own));
            self.files.insert(name.clone(), bytes.clone());
            self.replaced.push(name.clone());
        }
    }

    /// The model's id on the Hub, if its folder is in the Hub's cache.
    pub fn hub_id(&self) -> Option<String> {
        let snapshots =
            self.folder.as_ref()?.ancestors().find(|path| path.ends_with("snapshots"))?;
        let repository = snapshots.parent()?.file_name()?.to_str()?;
        Some(repository.strip_prefix("models--")?.replace("--", "/"))
    }

    pub fn parsed_config(&self) -> Option<Map<String, Value>> {
        serde_json::from_str(self.config.as_ref()?).ok()
    }

    pub fn is_diffusers_model(&self) -> bool {
        self.naming.comfyui.is_some()
            || self.parsed_config().is_some_and(|config| config.contains_key("_class_name"))
    }
}

/// The canonical folder of a model's config or, if it has none or is one file, of its weights. It
/// is an error if that file is missing.
fn folder_of(model: &ModelFiles) -> Result<Option<PathBuf>> {
    let names = match model.has_config() && model.naming.file.is_none() {
        true => vec![CONFIG],
        false => Catalog::file_names(model),
    };
    // The path is sent as an `OsString`, which need not be UTF-8.
    let real = |path: &Path| path.canonicalize().ok().map(PathBuf::into_os_string);
    let place = model.group.share(|| {
        for name in names.iter().flat_map(|name| [name.to_string(), format!("{name}.index.json")]) {
            if let Some(path) = model.fetch(&name)? {
                return Ok(path.parent().and_then(real));
            }
        }
        Err(model.lacks(model.naming.file.as_deref().unwrap_or(CONFIG)))
    })?;
    Ok(place.map(PathBuf::from))
}

impl std::fmt::Debug for ModelAssets {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("ModelAssets").field(&self.source).field(&self.files.keys()).finish()
    }
}
