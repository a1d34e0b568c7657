//! Saying how two sets of settings differ.

use serde_json::{Map, Value};

/// A phrase for each setting that differs, with nested ones under dotted names.
pub(super) fn differences(old: &Map<String, Value>, new: &Map<String, Value>) -> Vec<String> {
    let show = |value: &Value| if value.is_null() { "unset".into() } else { value.to_string() };
    let mut found = Vec::new();
    for key in old.keys().chain(new.keys().filter(|key| !old.contains_key(*key))) {
        match [old, new].map(|side| side.get(key).unwrap_or(&Value::Null)) {
            [Value::Object(old), Value::Object(new)] => {
                found.extend(differences(old, new).iter().map(|inner| format!("{key}.{inner}")));
            }
            [old, new] if old == new => {}
            // One writer's 10000 is another's 10000.0.
            [old, new] if old.is_f64() != new.is_f64() && old.as_f64() == new.as_f64() => {}
            [old, new] => found.push(format!("{key} was {} and is {}", show(old), show(new))),
        }
    }
    found
}
