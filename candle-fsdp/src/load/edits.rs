//! Changing a model's config and the size of its vocabulary, without touching its files.

use serde_json::Value;

use super::ModelFiles;
use super::file_names::CONFIG;
use crate::error::Result;

/// Where a config states the size of its vocabulary. A model that also has a vision tower uses the first.
pub(crate) const VOCABULARY: [&str; 2] = ["/text_config/vocab_size", "/vocab_size"];

impl ModelFiles {
    /// Changes the model's `config.json`, as when it gets another head. [`config`](Self::config) then gives
    /// the new one, and so do exports like these files and checkpoints with this origin. The stored file
    /// stays as it is. Every rank must make the same change.
    pub fn edit_config(mut self, edit: impl FnOnce(&mut Value)) -> Result<Self> {
        let mut config = Value::Object(self.config()?);
        edit(&mut config);
        if !config.is_object() {
            return Err(self.invalid(CONFIG, "it must stay a JSON object when it is edited"));
        }
        (self.config, self.is_config_edited) = (Ok(format!("{config:#}\n")), true);
        Ok(self)
    }

    /// Raises the config's `vocab_size` to `size`, if it is less, as transformers' `resize_token_embeddings`
    /// does. A model that asks for that many rows of a stored embedding or head then gets the stored rows,
    /// followed by copies of their mean.
    pub fn grow_vocabulary(mut self, size: usize) -> Result<Self> {
        let lacking =
            || self.invalid(CONFIG, "it states no `vocab_size`, so no token can be added");
        let own = self.vocabulary().ok_or_else(lacking)?;
        if size <= own {
            return Ok(self);
        }
        self.growth = Some([self.growth.map_or(own, |[stored, _]| stored), size]);
        self.edit_config(|config| {
            for place in VOCABULARY {
                config.pointer_mut(place).into_iter().for_each(|own| *own = size.into());
            }
        })
    }

    /// The config's `vocab_size`, if it states one.
    pub(crate) fn vocabulary(&self) -> Option<usize> {
        let config = self.config::<Value>().ok()?;
        let size = VOCABULARY.iter().find_map(|place| config.pointer(place)?.as_u64())?;
        (size > 0).then_some(size as usize)
    }
}
