//! Tokenising the files of data. One thread reads a batch of texts, and all cores tokenise it.

use std::collections::BTreeSet;
use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, bail};
use candle_fsdp::say;
use indicatif::HumanCount;
use rayon::prelude::*;

use super::ready;
use super::recipe::Settings;
use super::rows::{RowWriter, Tokenised};
use crate::data::files::{DataFile, Kind, Record, check_size};
use crate::data::source::cannot_train_on;
use crate::data::text::{
    Conversation, Format, Sample, Templates, Vocabulary, Window, completed, is_read, windows,
};
use crate::text_file::quoted;

/// The bytes of text in a batch, for each thread.
const BATCH: usize = 512 << 10;
/// What a job takes of a batch besides its text.
const JOB: usize = 64;
/// A thread's stack must outlast the template engine's limit on recursion.
const STACK: usize = 8 << 20;
/// How often a long wait is reported.
const PATIENCE: Duration = Duration::from_secs(30);

/// What a thread tokenises at a time.
enum Job {
    Window(Window),
    Completion {
        prompt: String,
        completion: String,
    },
    Conversation(Conversation),
    /// A row that cannot be used waits its turn, so that the first of several errors is reported.
    Unusable(Error),
}

struct Builder<'a> {
    files: &'a [DataFile],
    settings: &'a Settings,
    vocabulary: Option<&'a Vocabulary>,
    templates: Result<Templates<'a>, String>,
    /// Each job with the numbers of its file and its record.
    batch: Vec<(usize, usize, Job)>,
    batch_bytes: usize,
    threads: usize,
    /// A rank's own pool has only that rank's share of the cores, and the other ranks are waiting.
    pool: Option<rayon::ThreadPool>,
    rows: RowWriter<'a>,
    /// The columns of `--columns` that no row has had so far.
    unseen: BTreeSet<&'a str>,
    last_report: Instant,
}

/// Writes the payload of the cached file.
pub fn build(files: &[DataFile], settings: &Settings, to: &mut dyn Write) -> Result<()> {
    let vocabulary = settings.vocabulary.clone().map(|own| own.load()).transpose()?;
    let templates = match (&settings.templates, &vocabulary) {
        (Some(Ok(own)), Some(vocabulary)) => own.compile(vocabulary).map_err(|e| format!("{e:#}")),
        (Some(Err(cause)), _) => Err(cause.clone()),
        _ => Err("the model has no tokenizer".into()),
    };
    let mut builder = Builder {
        files,
        settings,
        vocabulary: vocabulary.as_ref(),
        templates,
        batch: Vec::new(),
        batch_bytes: 0,
        threads: std::thread::available_parallelism().map_or(1, usize::from),
        pool: None,
        rows: RowWriter::new(files, settings, vocabulary.as_ref(), to),
        unseen: settings.columns.of_rows().map(|(_, column)| column).collect(),
        last_report: Instant::now(),
    };
    for (number, file) in files.iter().enumerate() {
        if let Err(error) = builder.read(number) {
            // What was read before the error may have an earlier one.
            builder.flush()?;
            let is_named = error.is::<InFile>();
            return Err(if is_named { error } else { error.context(InFile::of(file)) });
        }
    }
    builder.flush()?;
    if let Some(column) = builder.unseen.first() {
        bail!("--columns names {}, which no row of the data has", quoted(column));
    }
    builder.rows.finish()
}

/// The context that names the file of an error. A batch may hold rows of earlier files than the one being read.
#[derive(Debug)]
struct InFile(String);

impl InFile {
    fn of(file: &DataFile) -> Self {
        Self(cannot_train_on(&file.path))
    }
}

impl std::fmt::Display for InFile {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl Builder<'_> {
    fn read(&mut self, file: usize) -> Result<()> {
        let (own, columns) = (&self.files[file], &self.settings.columns);
        match own.kind {
            Kind::Safetensors => {
                self.flush()?;
                let (rows, warnings) = ready::read(&own.path)?;
                warnings.into_iter().for_each(|warning| self.rows.warn(file, warning));
                self.rows.add(file, 0, Tokenised::Ready(rows))
            }
            Kind::Text => {
                self.rows.summary().formats.insert(Format::Text);
                self.document(file, 1, own.text()?)
            }
            Kind::Json | Kind::Parquet => {
                let (mut format, is_read) = (None, |column: &str| is_read(column, columns));
                own.records(columns.of("text"), is_read, |row| self.record(file, row, &mut format))
            }
        }
    }

    /// `format` is that of the file, once a row has shown it.
    fn record(&mut self, file: usize, record: Record, format: &mut Option<Format>) -> Result<()> {
        let Record { number, bytes, columns: row, long_text, fault } = record;
        if let Some(fault) = fault {
            return self.push(file, number, bytes, Job::Unusable(fault));
        }
        let columns = &self.settings.columns;
        self.unseen.retain(|column| !row.contains_key(*column));
        let sample = format.map_or_else(|| Format::of(&row, columns), Ok).and_then(|found| {
            if format.replace(found).is_none() {
                self.rows.summary().formats.insert(found);
                found.doubts(&row, columns).into_iter().for_each(|own| self.rows.warn(file, own));
            }
            if found != Format::Text {
                check_size(bytes, "it")?;
            }
            found.sample(row, columns)
        });
        let job = match (sample, long_text) {
            (Ok(Sample::Document(_)), Some(text)) => {
                return self.document(file, number, text.parts());
            }
            (Ok(Sample::Document(text)), None) => {
                return self.document(file, number, [Ok(text)].into_iter());
            }
            (Ok(Sample::Completion { prompt, completion }), _) => {
                Job::Completion { prompt, completion }
            }
            (Ok(Sample::Conversation(row)), _) => {
                self.templates.as_ref().map_err(|cause| anyhow!("{cause}"))?;
                self.rows.summary().has_conversations = true;
                Conversation::new(number, bytes, row).map_or_else(Job::Unusable, Job::Conversation)
            }
            (Err(cause), _) => Job::Unusable(cause),
        };
        self.push(file, number, bytes, job)
    }

    fn document(
        &mut self,
        file: usize,
        number: usize,
        parts: impl Iterator<Item = Result<String>>,
    ) -> Result<()> {
        windows(parts, |window| self.push(file, number, window.text.len(), Job::Window(window)))
    }

    fn push(&mut self, file: usize, number: usize, bytes: usize, job: Job) -> Result<()> {
        self.batch.push((file, number, job));
        self.batch_bytes += bytes + JOB;
        if self.batch_bytes >= self.threads * BATCH { self.flush() } else { Ok(()) }
    }

    /// Tokenises the batch, and writes its rows in order.
    fn flush(&mut self) -> Result<()> {
        let (batch, bytes) =
            (std::mem::take(&mut self.batch), std::mem::take(&mut self.batch_bytes));
        let Some(vocabulary) = self.vocabulary.filter(|_| !batch.is_empty()) else { return Ok(()) };
        let pool = match &mut self.pool {
            Some(pool) => pool,
            none => {
                // Only the last batch is not full, so little data gets few threads.
                let threads = self.threads.min(bytes.div_ceil(BATCH / 16));
                let builder = rayon::ThreadPoolBuilder::new().num_threads(threads);
                none.insert(builder.stack_size(STACK).build()?)
            }
        };
        let most = self.settings.seq_len.unwrap_or(self.settings.model_limit);
        let run = |templates: &mut Result<Templates, String>, job| match job {
            Job::Window(window) => window.encode(&vocabulary.tokenizer).map(Tokenised::Window),
            Job::Completion { prompt, completion } => {
                let row = completed(prompt, &completion, vocabulary, most);
                Ok(row.map_or_else(Tokenised::Unusable, Tokenised::Completion))
            }
            Job::Conversation(own) => {
                let templates = templates.as_mut().map_err(|cause| anyhow!("{cause}"))?;
                let rows = own.rows(templates, vocabulary, most);
                Ok(rows.map_or_else(Tokenised::Unusable, Tokenised::Conversation))
            }
            Job::Unusable(cause) => Ok(Tokenised::Unusable(cause)),
        };
        let done: Vec<_> = pool.install(|| {
            let each = |templates: &mut _, (file, number, job)| (file, number, run(templates, job));
            batch.into_par_iter().map_init(|| self.templates.clone(), each).collect()
        });
        for (file, number, tokenised) in done {
            let added = tokenised.and_then(|tokenised| self.rows.add(file, number, tokenised));
            added.with_context(|| InFile::of(&self.files[file]))?;
        }
        if self.last_report.elapsed() > PATIENCE {
            self.last_report = Instant::now();
            say(format_args!(
                "tokenising: {} samples so far",
                HumanCount(self.rows.count() as u64)
            ));
        }
        Ok(())
    }
}
