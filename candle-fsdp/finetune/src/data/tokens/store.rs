//! The layout of a cached file of tokens: the rows, their index, a summary as JSON, and the summary's length.

use std::collections::BTreeSet;
use std::io::Write;

use anyhow::{Context, Result};
use candle_fsdp::nn::loss::IGNORED;
use serde::{Deserialize, Serialize};

use crate::data::cache::Cached;
use crate::data::text::{Format, Row};

/// It is part of each cached file's name. Raise it when the layout changes, or the tokens that some data gets.
pub const VERSION: u32 = 1;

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

/// All that a run needs to know of the data besides its rows.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Summary {
    rows: usize,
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
    pub index: Vec<Entry>,
    pub summary: Summary,
    /// The CRCs of the ids and of the labels.
    hashers: [crc32fast::Hasher; 2],
}

impl<'a> Writer<'a> {
    /// Without `has_labels`, each label must be its own id or be ignored.
    pub fn new(to: &'a mut dyn Write, has_labels: bool) -> Self {
        let summary = Summary { has_labels, ..Summary::default() };
        Self { to, index: Vec::new(), summary, hashers: Default::default() }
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
        self.index.push(Entry {
            start: self.index.last().map_or(0, |last| last.start + u64::from(last.tokens)),
            tokens: ids.len().try_into()?,
            counted: row.counted().try_into()?,
            is_cut: is_cut.into(),
            continues: continues.into(),
        });
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        let [mut ids, labels] = self.hashers;
        ids.combine(&labels);
        let summary = Summary { rows: self.index.len(), checksum: ids.finalize(), ..self.summary };
        let json = serde_json::to_vec(&summary)?;
        self.to.write_all(bytemuck::cast_slice(&self.index))?;
        self.to.write_all(&json)?;
        Ok(self.to.write_all(&(json.len() as u64).to_ne_bytes())?)
    }
}

/// Reads rows from the file as they are needed. The ranks of a host so share one copy, in the page cache.
pub struct Store {
    file: Cached,
    pub summary: Summary,
}

impl Store {
    /// Also returns the index.
    pub fn open(file: Cached) -> Result<(Self, Vec<Entry>)> {
        let before =
            |end: u64, len: u64| end.checked_sub(len).context("the cached file is damaged");
        let end = before(file.len(), size_of::<u64>() as u64)?;
        let len = file.read_at::<u64>(end, 1)?[0];
        let start = before(end, len)?;
        let summary: Summary = serde_json::from_slice(&file.read_at(start, len as usize)?)?;
        let start = before(start, (summary.rows * size_of::<Entry>()) as u64)?;
        let index = file.read_at(start, summary.rows)?;
        Ok((Self { file, summary }, index))
    }

    /// Each id of the row, with its label.
    pub fn read(&self, row: Entry) -> std::io::Result<Vec<(i64, i64)>> {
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
