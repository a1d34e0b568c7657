//! Saying how two sets of settings differ.

use serde_json::{Map, Value};

/// A setting that differs from the checkpoint's.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Change {
    /// The setting's name. Nested settings have dotted names.
    pub name: String,
    /// The value in the checkpoint, or `None` if its run had no such setting.
    pub was: Option<Value>,
    /// The value in this run, or `None` if it has no such setting.
    pub is: Option<Value>,
}

impl std::fmt::Display for Change {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [was, is] = [&self.was, &self.is].map(|side| {
            side.as_ref().filter(|value| !value.is_null()).map_or("unset".into(), Value::to_string)
        });
        write!(f, "{} was {was} and is {is}", self.name)
    }
}

pub(crate) fn changes(old: &Map<String, Value>, new: &Map<String, Value>) -> Vec<Change> {
    let mut found = Vec::new();
    for key in old.keys().chain(new.keys().filter(|key| !old.contains_key(*key))) {
        let [was, is] = [old, new].map(|side| side.get(key));
        match [was, is].map(|side| side.unwrap_or(&Value::Null)) {
            [Value::Object(old), Value::Object(new)] => {
                let within =
                    |inner: Change| Change { name: format!("{key}.{}", inner.name), ..inner };
                found.extend(changes(old, new).into_iter().map(within));
            }
            [old, new] if old == new => {}
            // One writer's 10000 is another's 10000.0.
            [old, new] if old.is_f64() != new.is_f64() && old.as_f64() == new.as_f64() => {}
            _ => found.push(Change { name: key.clone(), was: was.cloned(), is: is.cloned() }),
        }
    }
    found
}

/// How two texts of `config.json` differ in what the model computes.
pub(crate) fn config_changes(old: &str, new: &str) -> Vec<Change> {
    // These keys only say how the files were written.
    let of_files =
        ["_name_or_path", "_diffusers_version", "transformers_version", "dtype", "torch_dtype"];
    let [old, new] = [old, new].map(|json| {
        let mut config: Map<String, Value> = serde_json::from_str(json).unwrap_or_default();
        config.retain(|key, _| !of_files.contains(&key.as_str()));
        config
    });
    changes(&old, &new)
}
