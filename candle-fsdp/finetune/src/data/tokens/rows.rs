//! From tokenised texts, in order, to the rows of the cached file.

use std::io::Write;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use candle_fsdp::nn::loss::IGNORED;

use super::recipe::Settings;
use super::store::{Summary, Writer};
use crate::data::files::{DataFile, Kind};
use crate::data::source::cannot_train_on;
use crate::data::text::{Encoded, Joiner, Labelled, Row, Vocabulary};
use crate::text_file::quoted;

pub enum Tokenised {
    Window(Encoded),
    Completion(Row),
    Conversation(Labelled),
    /// All rows of a safetensors file.
    Ready(Vec<Row>),
    Unusable(Error),
}

/// What became of the records of one file.
#[derive(Clone, Default)]
struct Tally {
    has_tokens: bool,
    /// How many samples were cut, and the first one's record.
    cut: Option<(usize, usize)>,
    /// How many of those kept no token that counts.
    emptied: usize,
    /// How many records could not be used, and why the first could not.
    unusable: Option<(usize, String)>,
}

pub struct RowWriter<'a> {
    files: &'a [DataFile],
    settings: &'a Settings,
    vocabulary: Option<&'a Vocabulary>,
    writer: Writer<'a>,
    joiner: Joiner,
    /// The tokens of documents that do not yet fill a row. Documents that follow each other share rows.
    unpacked: Vec<u32>,
    tallies: Vec<Tally>,
}

impl<'a> RowWriter<'a> {
    pub fn new(
        files: &'a [DataFile],
        settings: &'a Settings,
        vocabulary: Option<&'a Vocabulary>,
        to: &'a mut dyn Write,
    ) -> Self {
        let has_labels = files.iter().any(|file| file.kind == Kind::Safetensors);
        let mut writer = Writer::new(to, has_labels);
        writer.summary.lacks_end = vocabulary.is_some_and(|own| own.ends.is_empty());
        let (joiner, tallies) = (Joiner::default(), vec![Tally::default(); files.len()]);
        Self { files, settings, vocabulary, writer, joiner, unpacked: Vec::new(), tallies }
    }

    pub fn summary(&mut self) -> &mut Summary {
        &mut self.writer.summary
    }

    pub fn warn(&mut self, file: usize, warning: String) {
        self.summary().warnings.push((file, warning));
    }

    pub fn count(&self) -> usize {
        self.writer.summary.totals.rows
    }

    /// Adds what the record of this `number` in this `file` has given.
    pub fn add(&mut self, file: usize, number: usize, tokenised: Tokenised) -> Result<()> {
        let place = || self.files[file].place(number);
        match tokenised {
            Tokenised::Window(window) => {
                let vocabulary = self.vocabulary.context("the model has no tokenizer")?;
                let ids = self.joiner.add(window, vocabulary)?;
                self.check_ids(ids.iter().map(|id| i64::from(*id)))?;
                self.tallies[file].has_tokens |= !ids.is_empty();
                self.unpacked.extend(ids);
                self.pack(self.unpacked.len() - self.unpacked.len() % self.settings.row_len)
            }
            Tokenised::Completion(row) => self.add_sample(file, number, vec![row]),
            Tokenised::Conversation(Labelled { rows, turn_ends, template_tokens }) => {
                self.summary().turn_ends.extend(turn_ends);
                self.summary().template_tokens.extend(template_tokens);
                self.add_sample(file, number, rows)
            }
            Tokenised::Ready(rows) => {
                self.pack(self.unpacked.len())?;
                ensure!(rows.iter().any(|row| row.counted() > 0), "it has no token to predict");
                self.tallies[file].has_tokens = true;
                rows.iter().enumerate().try_for_each(|(number, row)| {
                    self.check_row(row).with_context(|| format!("row {number}"))?;
                    self.writer.add(row, false, false)
                })
            }
            Tokenised::Unusable(cause) => self.leave_out(file, cause.context(place())),
        }
    }

    /// Cuts the first `count` of the documents' tokens into rows. A last one that is not full is padded.
    fn pack(&mut self, count: usize) -> Result<()> {
        let row_len = self.settings.row_len;
        for tokens in self.unpacked[..count].chunks(row_len) {
            let filled = |filler| {
                let mut row = Vec::from_iter(tokens.iter().map(|id| i64::from(*id)));
                row.resize(row_len, filler);
                row
            };
            let row = Row { ids: filled(0), labels: filled(IGNORED), tokens: 0..tokens.len() };
            self.writer.add(&row, false, false)?;
        }
        self.unpacked.drain(..count);
        Ok(())
    }

    /// Adds the rows of one conversation or completion.
    fn add_sample(&mut self, file: usize, number: usize, rows: Vec<Row>) -> Result<()> {
        let Settings { seq_len, model_limit, .. } = self.settings;
        let place = || self.files[file].place(number);
        let longest = rows.iter().map(|row| row.ids.len()).max().unwrap_or(0);
        if seq_len.is_none() && longest > *model_limit {
            let cause = format!("has {longest} tokens or more, but the model takes {model_limit}");
            return self.leave_out(file, anyhow!("{} {cause}; --seq-len cuts samples", place()));
        }
        let most = seq_len.unwrap_or(*model_limit);
        if rows.iter().any(|row| row.counted() == 0 && row.ids.len() <= most) {
            return self.leave_out(file, anyhow!("{} has an answer of no tokens", place()));
        }
        self.pack(self.unpacked.len())?;
        let first = self.count();
        for row in rows {
            let (len, is_cut) = (row.ids.len().min(most), row.ids.len() > most);
            let row = Row::new(row.ids[..len].into(), row.labels[..len].into());
            let tally = &mut self.tallies[file];
            if is_cut {
                tally.cut.get_or_insert((0, number)).0 += 1;
            }
            if row.counted() == 0 {
                tally.emptied += 1;
                continue;
            }
            tally.has_tokens = true;
            self.check_row(&row).with_context(|| self.files[file].place(number))?;
            self.writer.add(&row, is_cut, self.count() > first)?;
        }
        Ok(())
    }

    fn leave_out(&mut self, file: usize, cause: Error) -> Result<()> {
        if !self.settings.skips_unusable {
            // If rows before it were good, the fault is more likely this row's than the flags'.
            let advice =
                self.tallies[file].has_tokens.then_some(". --skip-unusable leaves such rows out");
            bail!("{cause:#}{}", advice.unwrap_or_default());
        }
        self.tallies[file].unusable.get_or_insert_with(|| (0, format!("{cause:#}"))).0 += 1;
        Ok(())
    }

    fn check_row(&self, Row { ids, labels, tokens }: &Row) -> Result<()> {
        let labels = labels[tokens.clone()].iter().filter(|label| **label != IGNORED);
        self.check_ids(ids[tokens.clone()].iter().chain(labels).copied())
    }

    fn check_ids(&self, mut ids: impl Iterator<Item = i64>) -> Result<()> {
        let known = self.settings.vocabulary_size;
        let Some(id) = ids.find(|id| !(0..known as i64).contains(id)) else { return Ok(()) };
        let text = self.vocabulary.and_then(|own| own.tokenizer.id_to_token(id.try_into().ok()?));
        let advice = text.map(|text| {
            format!("; {} was added to the tokenizer, but not to the embedding", quoted(&text))
        });
        bail!(
            "it has the token id {id}, but the model's vocabulary has {known}{}",
            advice.unwrap_or_default()
        );
    }

    pub fn finish(mut self) -> Result<()> {
        self.pack(self.unpacked.len())?;
        let (mut warnings, is_usable) = (Vec::new(), self.writer.summary.totals.counted > 0);
        let samples =
            if self.summary().has_conversations { "conversation(s)" } else { "sample(s)" };
        for (number, (file, tally)) in self.files.iter().zip(&self.tallies).enumerate() {
            let cut = tally.cut.map(|(count, first)| {
                format!(
                    "--seq-len cuts {count} {samples}, the first in {}; {} of them keep no answer and are left out",
                    file.place(first),
                    tally.emptied
                )
            });
            let unusable = tally.unusable.as_ref();
            let unusable = unusable
                .map(|(count, first)| format!("{count} row(s) are left out, such as {first}"));
            let empty =
                (!is_usable || !tally.has_tokens).then(|| "it has no token to predict".into());
            let own = Vec::from_iter([empty, cut, unusable].into_iter().flatten());
            ensure!(is_usable, "{}: {}", cannot_train_on(&file.path), own.join("; "));
            warnings.extend(own.into_iter().map(|warning| (number, warning)));
        }
        self.summary().warnings.extend(warnings);
        self.writer.finish()
    }
}
