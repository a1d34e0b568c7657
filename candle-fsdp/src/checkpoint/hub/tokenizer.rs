//! The tokenizer that lies beside an adapter, and the tokens that it adds to its base's.

use serde::Deserialize;
use serde_json::Value;

use super::{Adapters, peft};
use crate::error::Result;
use crate::load::ModelFiles;
use crate::load::file_names::{TEMPLATE, TOKENIZER_FILES};

const TOKENIZER_CONFIG: &str = "tokenizer_config.json";

/// As much of a `tokenizer.json` as says which tokens were added.
#[derive(Deserialize)]
struct Tokenizer {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
}

#[derive(Deserialize)]
struct AddedToken {
    id: usize,
}

impl Adapters {
    /// The `base` model's files as these adapters were trained with them: with the tokenizer, chat template and
    /// settings for generation that lie beside the adapters, and a vocabulary that has their new tokens.
    pub fn apply_to(&self, mut base: ModelFiles) -> Result<ModelFiles> {
        let is_diffusion =
            base.config::<Value>().map_or(true, |config| config.get("_class_name").is_some());
        if is_diffusion || base.naming.comfyui.is_some() {
            return Ok(base);
        }
        let tables = self.catalog.entries.iter().filter(|(name, _)| peft::is_table(name));
        let mut size = tables.filter_map(|(_, entry)| entry.shape.first().copied()).max();
        for name in TOKENIZER_FILES {
            let Some(bytes) = self.files.read_if_present(name)? else { continue };
            if base.read_if_present(name)?.as_ref() == Some(&bytes) {
                continue;
            }
            base = base.replace_file(name, &bytes);
            if name == "tokenizer.json" {
                // A token that is past the vocabulary and has no trained row was never the model's.
                let has_row =
                    |id: &usize| self.lora.tokens_by_layer.iter().any(|(_, ids)| ids.contains(id));
                let added = self.files.parse::<Tokenizer>(name, &bytes)?.added_tokens;
                size = size
                    .max(added.iter().map(|token| token.id).filter(has_row).max().map(|id| id + 1));
            }
        }
        if let Some(size) = size.filter(|size| base.vocabulary().is_some_and(|own| own < *size)) {
            base = base.grow_vocabulary(size)?;
        }
        // Older tokenizers keep their template in their config, and the base's own file would hide that.
        let config = self.files.read_if_present(TOKENIZER_CONFIG)?;
        let config: Option<Value> =
            config.map(|json| self.files.parse(TOKENIZER_CONFIG, &json)).transpose()?;
        if let Some(template) = config.as_ref().and_then(|config| config["chat_template"].as_str())
            && self.files.read_if_present(TEMPLATE)?.is_none()
            && base.read_if_present(TEMPLATE)?.is_some()
        {
            base = base.replace_file(TEMPLATE, template.as_bytes());
        }
        Ok(base)
    }
}
