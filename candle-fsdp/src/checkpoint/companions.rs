//! What a model needs beside its weights.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use serde_json::{Map, Value};

use crate::load::CONFIG;
use crate::{ModelFiles, Result};

pub(super) const NAMES: [&str; 9] = [
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
];

/// A model's config and tokenizer, on every rank.
#[derive(Clone, Default)]
pub struct Companions {
    /// The model's Hub id or folder.
    pub source: String,
    /// The canonical path of its config's folder, on rank 0's disk.
    pub folder: Option<PathBuf>,
    /// The text of a JSON object.
    pub config: Option<String>,
    pub files: BTreeMap<String, Arc<[u8]>>,
}

impl Companions {
    pub fn of(model: &ModelFiles) -> Result<Self> {
        model.config::<Map<String, Value>>()?;
        let text = String::from_utf8_lossy(&model.read(CONFIG)?).replace('\u{feff}', "");
        // As an `OsString`, which can be sent even if it is not UTF-8.
        let folder = model.group.share(|| {
            let folder = model.fetch(CONFIG)?.and_then(|path| path.parent()?.canonicalize().ok());
            Result::Ok(folder.map(PathBuf::into_os_string))
        })?;
        let mut found = Self {
            source: model.source.to_string(),
            folder: folder.map(Into::into),
            config: Some(text),
            files: BTreeMap::new(),
        };
        if found.is_of_diffusers() {
            return Ok(found);
        }
        let names: Vec<String> = model.group.share(|| -> Result<_> {
            let mut names = Vec::new();
            for name in NAMES {
                names.extend(model.fetch(name)?.map(|_| name.to_owned()));
            }
            if model.is_offline() && !names.iter().any(|name| name.starts_with("tokenizer")) {
                tracing::warn!("{}, so none will be saved", model.lacks("tokenizer"));
            }
            Ok(names)
        })?;
        for name in names {
            found.files.insert(name.clone(), model.read(&name)?.into());
        }
        Ok(found)
    }

    pub fn parsed_config(&self) -> Option<Map<String, Value>> {
        serde_json::from_str(self.config.as_ref()?).ok()
    }

    pub fn is_of_diffusers(&self) -> bool {
        self.parsed_config().is_some_and(|config| config.contains_key("_class_name"))
    }
}

impl std::fmt::Debug for Companions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Companions").field(&self.source).field(&self.files.keys()).finish()
    }
}
