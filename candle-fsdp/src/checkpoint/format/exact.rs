//! JSON whose floats come back to the last bit, which `serde_json`'s own parser does not promise.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

const FLOAT: &str = "$f64";

pub fn to_exact(value: &impl Serialize) -> serde_json::Result<Value> {
    let as_text = |value: &Value| {
        let float = value.as_f64().filter(|_| value.is_f64())?;
        Some(json!({ FLOAT: format!("{float:?}") }))
    };
    Ok(replace(serde_json::to_value(value)?, &as_text))
}

pub fn from_exact<T: DeserializeOwned>(value: &Value) -> serde_json::Result<T> {
    let as_number = |value: &Value| Some(value.get(FLOAT)?.as_str()?.parse::<f64>().ok()?.into());
    serde_json::from_value(replace(value.clone(), &as_number))
}

fn replace(value: Value, with: &impl Fn(&Value) -> Option<Value>) -> Value {
    match (with(&value), value) {
        (Some(new), _) => new,
        (None, Value::Array(items)) => items.into_iter().map(|item| replace(item, with)).collect(),
        (None, Value::Object(fields)) => {
            fields.into_iter().map(|(key, field)| (key, replace(field, with))).collect()
        }
        (None, other) => other,
    }
}
