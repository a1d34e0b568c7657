//! The files of a language model's data: which they are, and reading them a part at a time.

mod find;
mod json;
mod parquet;

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Error, Result, bail, ensure};
use serde_json::{Map, Value};

pub use self::find::find;
use crate::text_file::Chunks;

/// The most bytes in a row, besides the text of a document.
pub const ROW_LIMIT: usize = 32 << 20;

pub type Object = Map<String, Value>;

/// Tables have a null for what a row lacks.
pub fn without_nulls(mut object: Object) -> Object {
    object.retain(|_, value| !value.is_null());
    object
}

/// One row of a table.
pub struct Record {
    /// Its line in a JSON file or its row in a Parquet file, from 1.
    pub number: usize,
    /// About how large its columns are.
    pub bytes: usize,
    pub columns: Object,
    /// A text that was too long to hold. Its column has an empty string.
    pub long_text: Option<json::LongString>,
    /// Why it could not be read, if its columns are not to be used.
    pub fault: Option<Error>,
}

pub fn check_size(bytes: usize, place: &str) -> Result<()> {
    ensure!(
        bytes <= ROW_LIMIT,
        "{place} is larger than {} MiB, which only the `text` of a document may be",
        ROW_LIMIT >> 20
    );
    Ok(())
}

#[derive(Clone, Copy, PartialEq, Hash)]
pub enum Kind {
    Text,
    Json,
    Parquet,
    /// Rows that are tokenised already.
    Safetensors,
}

#[derive(Clone, Copy, Hash)]
pub enum Compression {
    Gzip,
    Zstd,
}

#[derive(Clone)]
pub struct DataFile {
    pub path: PathBuf,
    pub kind: Kind,
    pub compression: Option<Compression>,
}

impl DataFile {
    /// Tells the kind of a file from its name.
    pub fn new(path: &Path) -> Result<Self> {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let (name, compression) = match name.rsplit_once('.') {
            Some((inner, "gz" | "gzip")) => (inner, Some(Compression::Gzip)),
            Some((inner, "zst" | "zstd")) => (inner, Some(Compression::Zstd)),
            _ => (&*name, None),
        };
        let kind = match name.rsplit_once('.').map(|(_, extension)| extension) {
            Some("txt") => Kind::Text,
            Some("jsonl" | "ndjson" | "json") => Kind::Json,
            // pandas users write `.parquet.gzip` for a Parquet file whose pages are compressed.
            Some("parquet") => Kind::Parquet,
            Some("safetensors") if compression.is_none() => Kind::Safetensors,
            _ => bail!(
                "a language model trains on a .txt, .jsonl or .json file, which may also end in .gz or .zst, or on \
                 a .parquet or .safetensors file, not on {}",
                path.display()
            ),
        };
        Ok(Self { path: path.into(), kind, compression })
    }

    /// How a message names the record of this `number`.
    pub fn place(&self, number: usize) -> String {
        format!("{} {number}", if self.kind == Kind::Parquet { "row" } else { "line" })
    }

    fn chunks(&self) -> Result<Chunks<Box<dyn Read>>> {
        let file = File::open(&self.path)?;
        Ok(Chunks::new(match self.compression {
            None => Box::new(file),
            Some(Compression::Gzip) => {
                Box::new(flate2::bufread::MultiGzDecoder::new(BufReader::new(file)))
            }
            Some(Compression::Zstd) => {
                let mut decoder = zstd::Decoder::new(file)?;
                // Large dumps are made with `zstd --long=31`.
                decoder.window_log_max(31)?;
                Box::new(decoder)
            }
        }))
    }

    /// The text of a `.txt`, without the blank lines before it and the white space after it.
    pub fn text(&self) -> Result<impl Iterator<Item = Result<String>>> {
        // White space is held back until something follows it.
        let (mut blank, mut has_begun) = (String::new(), false);
        Ok(self.chunks()?.map(move |chunk| {
            let chunk = chunk?;
            let (body, end) = chunk.split_at(chunk.trim_end().len());
            if body.is_empty() {
                blank.push_str(end);
                return Ok(String::new());
            }
            let mut text = std::mem::replace(&mut blank, end.into()) + body;
            if !std::mem::replace(&mut has_begun, true) {
                let leading = &text[..text.len() - text.trim_start().len()];
                text.drain(..leading.rfind('\n').map_or(0, |end| end + 1));
            }
            Ok(text)
        }))
    }

    /// Calls `each` with the rows of a table, in order. `text` is the column of documents. A column that `is_read`
    /// turns down may come as null.
    pub fn records(
        &self,
        text: &str,
        is_read: impl Fn(&str) -> bool,
        each: impl FnMut(Record) -> Result<()>,
    ) -> Result<()> {
        match self.kind {
            Kind::Parquet => parquet::read(&self.path, is_read, each),
            _ => json::read(self.chunks()?, text, each),
        }
    }
}
