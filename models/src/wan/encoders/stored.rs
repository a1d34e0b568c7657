//! An encoder's files, which often have no config, so that its sizes come from their shapes.

use std::collections::BTreeMap;

use candle_fsdp::{Error, ModelFiles, Renaming, Result};
use serde_json::Value;

/// The name and the shape of a tensor that an encoder needs.
pub(super) type Wanted = (String, Vec<usize>);

pub(super) struct Stored {
    pub files: ModelFiles,
    /// What the files should be, as messages call it.
    kind: &'static str,
    names: Renaming,
    /// The shape of each tensor, by the encoder's name for it.
    shapes: BTreeMap<String, Vec<usize>>,
}

impl Stored {
    /// Each of `layouts` is a table of names, and the first under which the files have `landmark` is theirs.
    pub fn open(
        files: ModelFiles,
        kind: &'static str,
        landmark: &str,
        layouts: impl IntoIterator<Item = Renaming>,
    ) -> Result<Self> {
        let mut stored = Self { files, kind, names: Renaming::default(), shapes: BTreeMap::new() };
        let shapes = stored.files.shapes()?.ok_or_else(|| stored.refuse("it has no weights"))?;
        let mut layouts = layouts.into_iter();
        let names = layouts.find(|names| shapes.contains_key(&names.in_files(landmark)));
        let names = names.ok_or_else(|| stored.refuse(format!("it has no `{landmark}`")))?;
        let renamed =
            shapes.into_iter().filter_map(|(name, shape)| Some((names.in_model(&name)?, shape)));
        stored.shapes = renamed.collect();
        Ok(Self { files: stored.files.renamed(names.clone()), names, ..stored })
    }

    /// The config, if its `model_type` is this one. The config beside a single file may be another model's.
    pub fn config(&self, model_type: &str) -> Result<Value> {
        let config: Value =
            if self.files.has_config() { self.files.config()? } else { Value::Null };
        Ok(if config["model_type"] == model_type { config } else { Value::Null })
    }

    pub fn has(&self, name: &str) -> bool {
        self.shapes.contains_key(name)
    }

    pub fn shape<const N: usize>(&self, name: &str) -> Result<[usize; N]> {
        let shape = self.shapes.get(name).filter(|shape| !shape.contains(&0));
        shape.and_then(|shape| shape[..].try_into().ok()).ok_or_else(|| {
            self.refuse(format!("it has no `{}` of {N} dimensions", self.names.in_files(name)))
        })
    }

    /// One more than the highest number that follows `prefix` in a name.
    pub fn layers(&self, prefix: &str) -> usize {
        let number = |name: &String| name.strip_prefix(prefix)?.split('.').next()?.parse().ok();
        self.shapes.keys().filter_map(number).max().map_or(0, |last: u16| usize::from(last) + 1)
    }

    /// Fails on the first tensor that is missing or has another shape, before any is read.
    pub fn check(&self, wanted: impl IntoIterator<Item = Wanted>) -> Result<()> {
        for (name, shape) in wanted {
            let in_files = self.names.in_files(&name);
            match self.shapes.get(&name) {
                Some(found) if *found == shape => {}
                Some(found) => {
                    return Err(self.refuse(format!("`{in_files}` is {found:?}, not {shape:?}")));
                }
                None => return Err(self.refuse(format!("it has no `{in_files}`"))),
            }
        }
        Ok(())
    }

    pub fn refuse(&self, cause: impl std::fmt::Display) -> Error {
        Error::Load(format!("cannot use {} as {}: {cause}", self.files.source(), self.kind))
    }
}
