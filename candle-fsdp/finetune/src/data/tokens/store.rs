//! The layout of a cached file of tokens: the rows, their index, a summary as JSON, and the summary's length.

use std::collections::BTreeSet;
use std::io::{self, BufWriter, Seek, Write};

use anyhow::{Context, Result};
use candle_fsdp::nn::loss::IGNORED;
use serde::{Deserialize, Serialize};
use tempfile::SpooledTempFile;

use crate::data::cache::Cached;
use crate::data::text::{Format, Row};

/// It is part of each cached file's name. Raise it when the layout changes, or the tokens that some data gets.
pub const VERSION: u32 = 3;

/// How many entries of the index are in memory at a time.
const ENTRIES: usize = 1 << 12;

/// What the index says of a row.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, packed)]
pub struct Entry {
    /// How many tokens come before the row.
    start: u64,
    pub tokens: u32,
    /// How many of its tokens count in the loss.
    pub counted: u32,
    /// 1 if `--seq-len` has cut it.
    pub is_cut: u8,
    /// 1 if it is of the same conversation as the row before it.
    pub continues: u8,
}

/// The sums over some rows.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Totals {
    pub rows: usize,
    /// The rows that do not continue the conversation of the row before them.
    pub first_rows: usize,
    pub tokens: u64,
    pub counted: u64,
    pub cut: u64,
    /// The tokens of the longest row.
    pub longest: usize,
}

impl Totals {
    pub fn add(&mut self, row: Entry) {
        self.rows += 1;
        self.first_rows += usize::from(row.continues == 0);
        self.tokens += u64::from(row.tokens);
        self.counted += u64::from(row.counted);
        self.cut += u64::from(row.is_cut);
        self.longest = self.longest.max(row.tokens as usize);
    }
}

/// All that a run needs to know of the data besides its rows.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Summary {
    pub totals: Totals,
    /// Whether each id is followed by its label. Otherwise a label is the id, or is ignored if the id's bits are inverted.
    has_labels: bool,
    /// The CRC of all ids and then all labels, as `i64` and with the rows' padding. Checkpoints store it.
    pub checksum: u32,
    pub formats: BTreeSet<Format>,
    pub has_conversations: bool,
    /// Whether the model names no end token.
    pub lacks_end: bool,
    /// The special tokens that end the answers of the conversations.
    pub turn_ends: BTreeSet<u32>,
    /// The added tokens in the conversations that are special, or that the template spells out.
    pub template_tokens: BTreeSet<u32>,
    /// Each with the number of its file. Every run repeats them.
    pub warnings: Vec<(usize, String)>,
}

pub struct Writer<'a> {
    to: &'a mut dyn Write,
    /// The index follows the rows in the file, so it waits here until they are written.
    index: BufWriter<SpooledTempFile>,
    pub summary: Summary,
    /// The CRCs of the ids and of the labels.
    hashers: [crc32fast::Hasher; 2],
}

impl<'a> Writer<'a> {
    /// Without `has_labels`, each label must be its own id or be ignored.
    pub fn new(to: &'a mut dyn Write, has_labels: bool) -> Self {
        let summary = Summary { has_labels, ..Summary::default() };
        let index = BufWriter::new(SpooledTempFile::new(ENTRIES * size_of::<Entry>()));
        Self { to, index, summary, hashers: Default::default() }
    }

    /// The row's ids must be known to the model, and so fit in 31 bits.
    pub fn add(&mut self, row: &Row, is_cut: bool, continues: bool) -> Result<()> {
        for (hasher, values) in self.hashers.iter_mut().zip([&row.ids, &row.labels]) {
            let bytes = Vec::from_iter(values.iter().map(|value| value.to_le_bytes()));
            hasher.update(bytes.as_flattened());
        }
        let (ids, labels) = (&row.ids[row.tokens.clone()], &row.labels[row.tokens.clone()]);
        let pairs = ids.iter().zip(labels).map(|(id, label)| [*id as i32, *label as i32]);
        let words = match self.summary.has_labels {
            true => Vec::from_iter(pairs.flatten()),
            false => Vec::from_iter(pairs.map(|[id, label]| if label == id { id } else { !id })),
        };
        self.to.write_all(bytemuck::cast_slice(&words))?;
        let entry = Entry {
            start: self.summary.totals.tokens,
            tokens: ids.len().try_into()?,
            counted: row.counted().try_into()?,
            is_cut: is_cut.into(),
            continues: continues.into(),
        };
        self.summary.totals.add(entry);
        self.index.write_all(bytemuck::bytes_of(&entry)).with_context(cannot_keep_index)
    }

    pub fn finish(self) -> Result<()> {
        let [mut ids, labels] = self.hashers;
        ids.combine(&labels);
        let summary = Summary { checksum: ids.finalize(), ..self.summary };
        let json = serde_json::to_vec(&summary)?;
        let mut index = self.index.into_inner().with_context(cannot_keep_index)?;
        index.rewind()?;
        io::copy(&mut index, self.to)?;
        self.to.write_all(&json)?;
        Ok(self.to.write_all(&(json.len() as u64).to_ne_bytes())?)
    }
}

fn cannot_keep_index() -> String {
    format!("cannot write a temporary file in {}; set TMPDIR", std::env::temp_dir().display())
}

/// Reads rows and their index from the file as they are needed. The ranks of a host so share one copy, in the page cache.
pub struct Store {
    file: Cached,
    /// Where the index starts in the file.
    index: u64,
    pub summary: Summary,
}

impl Store {
    pub fn open(file: Cached) -> Result<Self> {
        let before =
            |end: u64, len: u64| end.checked_sub(len).context("the cached file is damaged");
        let end = before(file.len(), size_of::<u64>() as u64)?;
        let len = file.read_at::<u64>(end, 1)?[0];
        let start = before(end, len)?;
        let summary: Summary = serde_json::from_slice(&file.read_at(start, len as usize)?)?;
        let index = before(start, (summary.totals.rows * size_of::<Entry>()) as u64)?;
        Ok(Self { file, index, summary })
    }

    pub fn entry(&self, row: usize) -> io::Result<Entry> {
        Ok(self.entries(row, 1)?[0])
    }

    /// Shows `visit` the entry of each row, in order.
    pub fn scan(&self, mut visit: impl FnMut(Entry)) -> io::Result<()> {
        let rows = self.summary.totals.rows;
        for first in (0..rows).step_by(ENTRIES) {
            self.entries(first, ENTRIES.min(rows - first))?.into_iter().for_each(&mut visit);
        }
        Ok(())
    }

    fn entries(&self, first: usize, count: usize) -> io::Result<Vec<Entry>> {
        self.file.read_at(self.index + (first * size_of::<Entry>()) as u64, count)
    }

    /// Each id of the row, with its label.
    pub fn read(&self, row: Entry) -> io::Result<Vec<(i64, i64)>> {
        let width = 1 + usize::from(self.summary.has_labels);
        let offset = row.start * (width * size_of::<i32>()) as u64;
        let words: Vec<i32> = self.file.read_at(offset, row.tokens as usize * width)?;
        let token = |words: &[i32]| match *words {
            [id, label] => (id.into(), label.into()),
            _ if words[0] < 0 => ((!words[0]).into(), IGNORED),
            _ => (words[0].into(), words[0].into()),
        };
        Ok(words.chunks(width).map(token).collect())
    }
}
