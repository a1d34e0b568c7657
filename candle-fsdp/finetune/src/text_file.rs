//! Reading the files that people type.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use encoding_rs::{Decoder, DecoderResult};
use serde_json::Value;
use toml::Spanned;
use toml::de::DeTable;

/// The most characters of a file that a message quotes.
const QUOTED: usize = 80;

/// The bytes that are decoded at a time.
const CHUNK: usize = 64 << 10;

pub fn read(path: &Path) -> Result<String> {
    decode(std::fs::read(path)?)
}

pub fn decode(bytes: Vec<u8>) -> Result<String> {
    Chunks::new(&bytes[..]).collect()
}

/// Decodes UTF-8, or the UTF-16 that a byte-order mark announces, a part at a time. The text has no mark, and
/// `\n` for each line end.
pub struct Chunks<R> {
    reader: R,
    decoder: Decoder,
    /// The line that the text has reached, and its last character before line ends were changed.
    line: usize,
    last: Option<char>,
    is_done: bool,
}

impl<R: Read> Chunks<R> {
    pub fn new(reader: R) -> Self {
        let decoder = encoding_rs::UTF_8.new_decoder();
        Self { reader, decoder, line: 1, last: None, is_done: false }
    }

    fn read(&mut self) -> Result<String> {
        let mut bytes = Vec::with_capacity(CHUNK);
        self.is_done = self.reader.by_ref().take(CHUNK as u64).read_to_end(&mut bytes)? < CHUNK;
        let room = self.decoder.max_utf8_buffer_length_without_replacement(bytes.len());
        let mut decoded = String::with_capacity(room.context("a chunk is too large")?);
        let (outcome, _) =
            self.decoder.decode_to_string_without_replacement(&bytes, &mut decoded, self.is_done);
        let text = with_unix_line_ends(match self.last {
            None => decoded.trim_start_matches('\u{feff}'),
            // The two characters of a line end may lie in two chunks.
            Some('\r') => decoded.strip_prefix('\n').unwrap_or(&decoded),
            Some(_) => &decoded,
        });
        self.last = decoded.chars().next_back();
        self.line += text.matches('\n').count();
        let (line, encoding) = (self.line, self.decoder.encoding().name());
        ensure!(
            outcome == DecoderResult::InputEmpty,
            "line {line} is not {encoding}; save the file as UTF-8"
        );
        Ok(text)
    }
}

impl<R: Read> Iterator for Chunks<R> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Result<String>> {
        (!self.is_done).then(|| self.read().inspect_err(|_| self.is_done = true))
    }
}

/// Parses a JSON file. A missing file gives null.
pub fn json(file: Option<Vec<u8>>) -> Result<Value> {
    file.map_or(Ok(Value::Null), |bytes| Ok(serde_json::from_str(&decode(bytes)?)?))
}

/// Parses a TOML file, keeping where each key is.
pub fn toml(text: &str) -> Result<Spanned<DeTable<'_>>> {
    DeTable::parse(text).map_err(|error| {
        let line = line_at(text.as_bytes(), error.span().map_or(0, |span| span.start));
        let shown = quoted(text.lines().nth(line - 1).unwrap_or_default());
        anyhow!("line {line}: {}, in {shown}", error.message().trim_end())
    })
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
