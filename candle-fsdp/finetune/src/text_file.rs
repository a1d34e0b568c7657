//! Reading the files that people type.

use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::Value;

/// The most characters of a file that a message quotes.
const QUOTED: usize = 80;

pub fn read(path: &Path) -> Result<String> {
    decode(std::fs::read(path)?)
}

/// Decodes UTF-8, or the UTF-16 that a byte-order mark announces. The result has no mark, and `\n` for each line end.
pub fn decode(bytes: Vec<u8>) -> Result<String> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    let line = || line_at(text.as_bytes(), text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0));
    ensure!(!is_malformed, "line {} is not {}; save the file as UTF-8", line(), encoding.name());
    Ok(with_unix_line_ends(text.trim_start_matches('\u{feff}')))
}

/// Parses a JSON file. A missing file gives null.
pub fn json(file: Option<Vec<u8>>) -> Result<Value> {
    file.map_or(Ok(Value::Null), |bytes| Ok(serde_json::from_str(&decode(bytes)?)?))
}

pub fn with_unix_line_ends(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

/// The number of the line that holds `offset`, counted from 1.
pub fn line_at(text: &[u8], offset: usize) -> usize {
    1 + text[..offset].iter().filter(|byte| **byte == b'\n').count()
}

/// The start of `text` on one line, for a message.
pub fn quoted(text: &str) -> String {
    let shown = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    let more = text.chars().nth(QUOTED).map(|_| "…".into());
    format!("`{}`", String::from_iter(text.chars().take(QUOTED).map(shown).chain(more)))
}
