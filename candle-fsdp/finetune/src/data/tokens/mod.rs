//! The data set of a language model: rows of token ids, in a cached file.

mod build;
mod describe;
mod part;
mod ready;
mod recipe;
mod rows;
mod store;

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use candle_fsdp::data::{Dataset, Draw};
use candle_fsdp::nn::loss::IGNORED;
use candle_fsdp_models::llama::LlamaConfig;

use self::part::Part;
use self::recipe::{Settings, Snapshot};
use self::store::{Entry, Store, Totals};
use super::cache::Cached;
use super::files::{self, Kind};
use super::source::{DataSource, Splits};
use super::text::{TemplateFiles, VocabularyFiles};
use crate::args::Args;

/// The tokens in a row of packed text, unless `--seq-len` says.
pub fn default_seq_len(config: &LlamaConfig) -> usize {
    config.max_position_embeddings().clamp(2, 512)
}

/// Rows of any lengths.
pub struct Tokens {
    store: Arc<Store>,
    part: Part,
    totals: Totals,
    /// Why the size of a sample could not be read. The loader takes no error there, so `load` reports it.
    failure: OnceLock<String>,
    /// Whether a micro-batch is one row of samples that follow each other, and not a row for each sample.
    packs: bool,
    /// The files that it was made from. Only rank 0 knows them.
    pub files: Vec<PathBuf>,
    /// The special tokens that end the answers of its conversations.
    pub turn_ends: Vec<u32>,
    /// The added tokens in its conversations that are special or that the template spells out, in ascending order.
    pub template_tokens: Vec<u32>,
}

/// A micro-batch of samples of these `lengths`. If it `is_packed`, `ids` and `labels` are one row, in which the
/// samples follow each other. Otherwise they are `[samples, tokens]`, and each row is padded after its length.
pub struct Rows {
    pub ids: Tensor,
    pub labels: Tensor,
    pub lengths: Vec<usize>,
    pub is_packed: bool,
}

impl Tokens {
    /// Rank 0 tokenises the data unless it is in the cache, and the other ranks get it from there.
    pub fn open(source: &DataSource, config: &LlamaConfig) -> Result<Self> {
        let (args, model, world) = (source.args, source.model(), source.world());
        let mut files = Vec::new();
        let has_text = world.share(|| {
            files = files::find(source)?;
            anyhow::Ok(files.iter().any(|file| file.kind != Kind::Safetensors))
        })?;
        let (first, is_given) = (source.paths()[0].display(), args.text.chat_template.is_some());
        // These flags may be meant for the training data alone.
        let is_training = !source.is_validation();
        ensure!(
            has_text || args.data.seq_len.is_none() || !is_training,
            "--seq-len packs text, but {first} has its rows already"
        );
        let vocabulary = has_text.then(|| VocabularyFiles::open(model)).transpose()?;
        let templates = vocabulary.as_ref().map(|own| TemplateFiles::open(model, own, is_given));
        let seq_len = args.data.seq_len.map(|len| len as usize);
        let settings = Settings {
            vocabulary,
            templates: templates.map(|opened| opened.map_err(|cause| format!("{cause:#}"))),
            columns: args.text.columns()?,
            row_len: seq_len.unwrap_or(default_seq_len(config)),
            seq_len,
            model_limit: config.max_position_embeddings(),
            vocabulary_size: config.vocab_size(),
            skips_unusable: args.data.skip_unusable,
        };

        let (folder, snapshot) = (args.text.cache_dir.as_deref(), Snapshot::new(&files));
        let name = world.share(|| {
            let is_cached = snapshot.is_worth_caching(folder.is_some());
            is_cached.then(|| recipe::name(&files, &settings)).transpose()
        })?;
        let store = Store::open(Cached::open(world, folder, name.as_deref(), |to| {
            build::build(&files, &settings, to)?;
            snapshot.check(&files)
        })?)?;
        let summary = &store.summary;
        ensure!(
            summary.has_conversations || !is_given || !is_training,
            "--chat-template renders conversations, but {first} has none"
        );
        let tokens = Self {
            turn_ends: summary.turn_ends.iter().copied().collect(),
            template_tokens: summary.template_tokens.iter().copied().collect(),
            totals: summary.totals,
            store: Arc::new(store),
            part: Part::WHOLE,
            failure: OnceLock::new(),
            packs: args.data.micro_batch_tokens.is_some(),
            files: files.into_iter().map(|file| file.path).collect(),
        };
        if world.rank() == 0 {
            tokens.warn(args, &settings);
        }
        Ok(tokens)
    }

    pub fn checksum(&self) -> u32 {
        self.store.summary.checksum
    }

    /// The tokens of the longest row.
    pub fn longest(&self) -> usize {
        self.totals.longest
    }

    fn entry(&self, sample: usize) -> std::io::Result<Entry> {
        self.store.entry(self.part.row(sample))
    }

    fn size(&self, sample: usize, of: fn(Entry) -> u32) -> usize {
        self.entry(sample).map_err(|cause| self.failure.set(unreadable(cause))).map_or(0, of)
            as usize
    }

    /// Takes a `share` of the samples out, and returns them.
    fn hold_out(&mut self, share: f64) -> Result<Self> {
        let [kept, (part, totals)] = Part::split(&self.store, self.totals.first_rows, share)?;
        (self.part, self.totals) = kept;
        Ok(Self {
            part,
            totals,
            failure: OnceLock::new(),
            store: self.store.clone(),
            packs: self.packs,
            files: self.files.clone(),
            turn_ends: Vec::new(),
            template_tokens: Vec::new(),
        })
    }
}

fn unreadable(cause: std::io::Error) -> String {
    format!("the cached file of tokens can no longer be read: {cause}")
}

impl Splits<Tokens> {
    /// Applies `--validation-split`, and on rank 0 says what the data has.
    pub fn prepare(mut self, args: &Args, rank: usize) -> Result<Self> {
        if let Some(share) = args.data.validation.validation_split {
            self.validation = Some(self.training.hold_out(share)?);
        }
        if rank == 0 {
            self.training.describe("training");
            self.validation.iter().for_each(|held_out| held_out.describe("validation"));
        }
        Ok(self)
    }
}

impl Dataset for Tokens {
    type MicroBatch = Rows;

    fn samples(&self) -> usize {
        self.totals.rows
    }

    fn terms(&self, sample: usize) -> usize {
        self.size(sample, |row| row.counted)
    }

    fn tokens(&self, sample: usize) -> usize {
        self.size(sample, |row| row.tokens)
    }

    /// Unless they are packed, shorter rows are filled up at their ends, where causal attention hides the filler.
    fn load(&self, draws: &[Draw]) -> candle_core::Result<Rows> {
        if let Some(cause) = self.failure.get() {
            candle_core::bail!("{cause}");
        }
        let read = |draw: &Draw| self.store.read(self.entry(draw.sample)?);
        let rows: std::io::Result<Vec<_>> = draws.iter().map(read).collect();
        let rows = rows.map_err(unreadable).map_err(candle_core::Error::Msg)?;
        let mut lengths = Vec::from_iter(rows.iter().map(Vec::len));
        let longest = lengths.iter().copied().fold(1, usize::max);
        // A row of nothing but padding has no place in a packed one.
        let is_packed = self.packs && lengths.iter().any(|length| *length > 0);
        let mut all = Vec::new();
        for (before, row) in rows.into_iter().enumerate() {
            all.extend(row);
            if !is_packed {
                all.resize((before + 1) * longest, (0, IGNORED));
            }
        }
        lengths.retain(|length| *length > 0 || !is_packed);
        let shape = if is_packed { (1, all.len()) } else { (draws.len(), longest) };
        let (ids, labels): (Vec<i64>, Vec<i64>) = all.into_iter().unzip();
        let [ids, labels] = [ids, labels].map(|all| Tensor::from_vec(all, shape, &Device::Cpu));
        Ok(Rows { ids: ids?, labels: labels?, lengths, is_packed })
    }
}
