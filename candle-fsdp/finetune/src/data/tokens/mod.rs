//! The data set of a language model: rows of token ids.

mod ready;

use std::collections::BTreeSet;
use std::iter::repeat;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use candle_core::{Device, Tensor};
use candle_fsdp::data::{Dataset, Draw};
use candle_fsdp::nn::loss::IGNORED;
use candle_fsdp_models::llama::LlamaConfig;

use super::source::DataSource;
use super::text::{Row, TemplateFiles, Text, Vocabulary, VocabularyFiles, pack};
use crate::text_file::quoted;

/// The tokens in a row of packed text, unless `--seq-len` says.
pub fn default_seq_len(config: &LlamaConfig) -> usize {
    config.max_position_embeddings().clamp(2, 512)
}

/// Rows of any lengths, one after another.
pub struct Tokens {
    ids: Vec<i64>,
    labels: Vec<i64>,
    /// Where each row lies in `ids` and `labels`, without its padding, and how many of its labels count.
    rows: Vec<(Range<usize>, usize)>,
    /// The special tokens that end the answers of its conversations.
    pub turn_ends: Vec<u32>,
}

/// A micro-batch. `ids` and `labels` are `[rows, tokens]`, and each row is padded after its length.
pub struct Rows {
    pub ids: Tensor,
    pub labels: Tensor,
    pub lengths: Vec<usize>,
}

fn cannot_train_on(paths: &[PathBuf]) -> String {
    format!(
        "cannot train on {}",
        Vec::from_iter(paths.iter().map(|path| path.display().to_string())).join(" and ")
    )
}

/// Reads a text file. Returns `None` for a safetensors file, whose rows are tokenised already.
fn read_text(path: &Path) -> Result<Option<Text>> {
    match &*path.extension().unwrap_or_default().to_string_lossy().to_lowercase() {
        "safetensors" => Ok(None),
        kind @ ("txt" | "jsonl" | "ndjson" | "json") => Text::read(path, kind != "txt")
            .map(Some)
            .with_context(|| cannot_train_on(&[path.into()])),
        _ => bail!(
            "a language model trains on a .txt, .jsonl, .json or .safetensors file, not on {}",
            path.display()
        ),
    }
}

/// The files, each with its text. Consecutive files of documents are joined, and so packed together.
fn read_texts(paths: &[PathBuf]) -> Result<Vec<(Vec<PathBuf>, Option<Text>)>> {
    let mut all: Vec<(Vec<PathBuf>, _)> = Vec::new();
    for path in paths {
        match (all.last_mut(), read_text(path)?) {
            (Some((paths, Some(Text::Documents(earlier)))), Some(Text::Documents(more))) => {
                paths.push(path.clone());
                earlier.extend(more);
            }
            (_, text) => all.push((vec![path.clone()], text)),
        }
    }
    Ok(all)
}

impl Tokens {
    /// Rank 0 reads the data, and the other ranks get it from there.
    pub fn open(source: &DataSource, config: &LlamaConfig) -> Result<Self> {
        let (args, files, world) = (&source.args.data, source.model(), source.world());
        let mut texts = Vec::new();
        let (has_text, has_chat) = world.share(|| {
            texts = read_texts(source.paths())?;
            let mut kinds = texts.iter().flat_map(|(_, text)| text);
            anyhow::Ok((
                kinds.clone().count() > 0,
                kinds.any(|text| matches!(text, Text::Conversations(_))),
            ))
        })?;
        let (first, is_given) =
            (source.paths()[0].display(), source.args.text.chat_template.is_some());
        // --seq-len and --chat-template may be meant for the training data alone.
        if !source.is_validation() {
            ensure!(
                has_text || args.seq_len.is_none(),
                "--seq-len packs text, but {first} has its rows already"
            );
            ensure!(
                has_chat || !is_given,
                "--chat-template renders conversations, but {first} has none"
            );
        }
        let vocabulary = has_text.then(|| VocabularyFiles::open(files)).transpose()?;
        let templates = vocabulary
            .as_ref()
            .filter(|_| has_chat)
            .map(|own| TemplateFiles::open(files, own, is_given));
        let templates = templates.transpose()?;

        let (seq_len, limit) =
            (args.seq_len.map(|len| len as usize), config.max_position_embeddings());
        let (mut ids, mut labels) = (Vec::new(), Vec::new());
        let (rows, turn_ends) = world.share(|| {
            let vocabulary = vocabulary.map(VocabularyFiles::load).transpose()?;
            let (mut places, mut turn_ends) = (Vec::new(), BTreeSet::new());
            for (paths, text) in texts {
                let rows = match (text, &vocabulary, &templates) {
                    (Some(Text::Conversations(chats)), Some(vocabulary), Some(templates)) => {
                        chats.rows(templates, vocabulary, (seq_len, limit), &mut turn_ends)
                    }
                    (Some(Text::Documents(documents)), Some(vocabulary), _) => {
                        pack(&documents, vocabulary, seq_len.unwrap_or(default_seq_len(config)))
                    }
                    _ => ready::read(&paths[0]),
                };
                let rows = rows.and_then(|rows| {
                    check_ids(&rows, config.vocab_size(), vocabulary.as_ref()).map(|()| rows)
                });
                for row in rows.with_context(|| cannot_train_on(&paths))? {
                    places.push((
                        ids.len() + row.tokens.start..ids.len() + row.tokens.end,
                        row.counted(),
                    ));
                    ids.extend(row.ids);
                    labels.extend(row.labels);
                }
            }
            anyhow::Ok((places, Vec::from_iter(turn_ends)))
        })?;
        let broadcast = |own: Vec<i64>| {
            let own = (world.rank() == 0).then(|| Tensor::new(own, &Device::Cpu)).transpose()?;
            anyhow::Ok(world.broadcast(own.as_ref(), 0)?.to_vec1()?)
        };
        let tokens = Self { ids: broadcast(ids)?, labels: broadcast(labels)?, rows, turn_ends };
        if let Some(longest) =
            seq_len.max(Some(tokens.longest())).filter(|len| *len > limit && world.rank() == 0)
        {
            candle_fsdp::warn!(
                "rows may have {longest} tokens, but the model was made for at most {limit}"
            );
        }
        Ok(tokens)
    }
}

fn check_ids(rows: &[Row], known: usize, vocabulary: Option<&Vocabulary>) -> Result<()> {
    let is_known = |id: i64| usize::try_from(id).is_ok_and(|id| id < known);
    for (row, Row { ids, labels, tokens }) in rows.iter().enumerate() {
        let labels = labels[tokens.clone()].iter().filter(|label| **label != IGNORED);
        if let Some(id) = ids[tokens.clone()].iter().chain(labels).find(|id| !is_known(**id)) {
            let text = vocabulary.and_then(|own| own.tokenizer.id_to_token((*id).try_into().ok()?));
            let advice = text.map(|text| {
                format!("; {} was added to the tokenizer, but not to the embedding", quoted(&text))
            });
            bail!(
                "row {row} has the token id {id}, but the model's vocabulary has {known}{}",
                advice.unwrap_or_default()
            );
        }
    }
    ensure!(rows.iter().any(|row| row.counted() > 0), "it has no token to predict");
    Ok(())
}

impl Dataset for Tokens {
    type MicroBatch = Rows;

    fn samples(&self) -> usize {
        self.rows.len()
    }

    fn terms(&self, sample: usize) -> usize {
        self.rows[sample].1
    }

    /// Shorter rows are filled up at their ends, where causal attention hides the filler.
    fn load(&self, draws: &[Draw]) -> candle_core::Result<Rows> {
        let places = || draws.iter().map(|draw| self.rows[draw.sample].0.clone());
        let lengths = Vec::from_iter(places().map(|place| place.len()));
        let longest = lengths.iter().copied().fold(1, usize::max);
        let table = |all: &[i64], filler: i64| {
            let row = |place: Range<usize>| {
                all[place].iter().copied().chain(repeat(filler)).take(longest)
            };
            Tensor::from_vec(places().flat_map(row).collect(), (draws.len(), longest), &Device::Cpu)
        };
        Ok(Rows { ids: table(&self.ids, 0)?, labels: table(&self.labels, IGNORED)?, lengths })
    }
}

impl Tokens {
    pub fn checksum(&self) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        for ids in self.ids.chunks(4096).chain(self.labels.chunks(4096)) {
            hasher.update(&Vec::from_iter(ids.iter().flat_map(|id| id.to_le_bytes())));
        }
        hasher.finalize()
    }

    /// The tokens of the longest row.
    pub fn longest(&self) -> usize {
        self.rows.iter().map(|(place, _)| place.len()).max().unwrap_or(0)
    }
}
