//! Telling the user what the data has become.

use std::io::Write;

use anyhow::{Result, anyhow, ensure};
use candle_fsdp::nn::loss::IGNORED;
use candle_fsdp::{Group, ModelFiles, say, warn};
use indicatif::HumanCount;

use super::Tokens;
use super::recipe::Settings;
use super::store::Totals;
use crate::args::Args;
use crate::data::text::{Format, VocabularyFiles};

/// The most warnings about single files that are shown.
const WARNINGS: usize = 8;
/// These enclose the tokens that count.
const MARKS: [&str; 2] = ["⟦", "⟧"];

impl Tokens {
    pub(super) fn warn(&self, args: &Args, settings: &Settings) {
        let warnings = &self.store.summary.warnings;
        for (file, warning) in warnings.iter().take(WARNINGS) {
            warn!("{}: {warning}", self.files[*file].display());
        }
        if warnings.len() > WARNINGS {
            warn!("the files have {} more such warnings", warnings.len() - WARNINGS);
        }
        let has = |format| self.store.summary.formats.contains(&format);
        if self.store.summary.lacks_end && (has(Format::Text) || has(Format::Completion)) {
            warn!("the model names no end token, so nothing marks where a document ends");
        }
        let (longest, limit) = (self.longest(), settings.model_limit);
        if let Some(longest) = settings.seq_len.max(Some(longest)).filter(|len| *len > limit) {
            warn!("rows may have {longest} tokens, but the model was made for at most {limit}");
        }
        if args.data.micro_batch_tokens.is_some_and(|most| longest > most.get()) {
            warn!(
                "a sample has {longest} tokens, which is more than --micro-batch-tokens. Each such sample is a \
                 micro-batch of its own; --seq-len cuts them"
            );
        }
    }

    pub(super) fn describe(&self, split: &str) {
        let Totals { rows, tokens, counted, cut, .. } = self.totals;
        let formats = Vec::from_iter(self.store.summary.formats.iter().map(|format| format.name()));
        say(format_args!(
            "{split} data: {} samples of {}, {} tokens, {:.1}% of them count, {} samples cut",
            HumanCount(rows as u64),
            if formats.is_empty() { "token ids".into() } else { formats.join(" and ") },
            HumanCount(tokens),
            100. * counted as f64 / tokens.max(1) as f64,
            HumanCount(cut),
        ));
    }

    /// Prints the sample of this `number`, from 1, with its counted tokens marked. Every rank must call it.
    pub fn show(&self, number: usize, model: &ModelFiles, ranks: &Group) -> Result<()> {
        let has_tokenizer = model.read_if_present("tokenizer.json")?.is_some();
        let vocabulary = has_tokenizer.then(|| VocabularyFiles::open(model)).transpose()?;
        Ok(ranks.share(|| {
            let samples = self.totals.rows;
            ensure!(
                number <= samples,
                "--show-sample is {number}, but the data has {samples} samples"
            );
            let row = self.entry(number - 1)?;
            let (tokens, vocabulary) = (self.store.read(row)?, vocabulary.map(|own| own.load()));
            let vocabulary = vocabulary.transpose()?;
            let ids = Vec::from_iter(tokens.iter().map(|(id, _)| *id as u32));
            let decode = |ids: &[u32]| match &vocabulary {
                Some(own) => own.tokenizer.decode(ids, false).map_err(|cause| anyhow!(cause)),
                None => Ok(ids.iter().map(|id| format!("{id} ")).collect()),
            };
            // Nothing predicts the first token, so it never counts.
            let counts = |at: usize| at > 0 && tokens.get(at).is_some_and(|own| own.1 != IGNORED);
            // A part that is decoded alone may lose its leading space, so the marks are put into the whole text.
            let (whole, mut text, mut shown) = (decode(&ids)?, String::new(), 0);
            for at in (1..=ids.len()).filter(|at| counts(*at) != counts(at - 1)) {
                let before = decode(&ids[..at])?;
                let same =
                    whole.chars().zip(before.chars()).take_while(|(own, other)| own == other);
                let end = same.map(|(own, _)| own.len_utf8()).sum::<usize>().max(shown);
                text += &whole[std::mem::replace(&mut shown, end)..end];
                text += MARKS[usize::from(!counts(at))];
            }
            text += &whole[shown..];
            let printable = |c: char| match c.is_control() && !['\n', '\t'].contains(&c) {
                true => c.escape_default().to_string(),
                false => c.into(),
            };
            let ([open, close], counted) = (MARKS, row.counted);
            let count = ids.len();
            say(format_args!(
                "sample {number} has {count} tokens, and the {counted} in {open}{close} count:"
            ));
            let text = String::from_iter(text.chars().map(printable));
            anyhow::Ok(writeln!(std::io::stdout(), "{text}")?)
        })?)
    }
}
