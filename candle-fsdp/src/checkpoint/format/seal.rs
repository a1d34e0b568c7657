//! JSON files whose first line holds the checksum of the rest.

use std::path::Path;

use serde::Serialize;
use serde_json::Value;

use crate::error::{Error, Result};

fn first_line(crc32: u32) -> String {
    format!("{{\"crc32\": {crc32},\n")
}

/// Writes a struct as such a file, with a line for each field and for each entry of a field that is
/// a map.
pub(super) fn seal(fields: &impl Serialize) -> Result<Vec<u8>> {
    let fields = serde_json::to_value(fields).map_err(candle_core::Error::wrap)?;
    let rest = format!("{}\n}}\n", lines(&fields, 1));
    Ok((first_line(crc32fast::hash(rest.as_bytes())) + &rest).into_bytes())
}

fn lines(object: &Value, depth: usize) -> String {
    let (indent, fields) = (" ".repeat(depth), object.as_object().into_iter().flatten());
    let line = |(key, value): (&String, &Value)| {
        let key = Value::from(key.as_str());
        match value.as_object().is_some_and(|map| map.values().any(Value::is_object)) {
            true => format!("{indent}{key}: {{\n{}\n{indent}}}", lines(value, depth + 1)),
            false => format!("{indent}{key}: {value}"),
        }
    };
    fields.map(line).collect::<Vec<_>>().join(",\n")
}

/// Reads a file and checks it. Returns its checksum and all its bytes.
pub(super) fn read(path: &Path) -> Result<(u32, Vec<u8>)> {
    const LIMIT: u64 = 1 << 30;
    let damaged = |cause| Error::Checkpoint(format!("{} {cause}", path.display()));
    if path.metadata().map_err(Error::io(path))?.len() > LIMIT {
        return Err(damaged("is larger than the limit of 1 GiB"));
    }
    let bytes = std::fs::read(path).map_err(Error::io(path))?;
    let end_of_line = bytes.iter().position(|byte| *byte == b'\n').map_or(0, |at| at + 1);
    let crc32 = crc32fast::hash(&bytes[end_of_line..]);
    if bytes[..end_of_line] != *first_line(crc32).as_bytes() {
        return Err(damaged("does not match its checksum"));
    }
    Ok((crc32, bytes))
}
