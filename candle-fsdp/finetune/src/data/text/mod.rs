//! From texts and conversations to tokens.

mod chat;
mod date;
mod document;
mod format;
mod json;
mod label;
mod message;
mod prompts;
mod template;
mod tokenizer;
mod vocabulary;

use std::ops::Range;

use candle_fsdp::nn::loss::IGNORED;

pub use self::chat::{Conversation, Labelled};
pub use self::document::{Encoded, Joiner, Window, windows};
pub use self::format::{Format, Sample, is_read};
pub use self::label::completed;
pub use self::prompts::Prompts;
pub use self::template::{TemplateFiles, Templates};
pub use self::tokenizer::tokenizer;
pub use self::vocabulary::{Vocabulary, VocabularyFiles, stopping_at};

/// Token ids and as many labels, which are not shifted.
pub struct Row {
    pub ids: Vec<i64>,
    pub labels: Vec<i64>,
    /// The part of the row that is not padding. The model sees only this part, but the checksum covers the whole row.
    pub tokens: Range<usize>,
}

impl Row {
    pub fn new(ids: Vec<i64>, labels: Vec<i64>) -> Self {
        Self { tokens: 0..ids.len(), ids, labels }
    }

    /// How many of the row's tokens count in the loss. The first never does, since nothing predicts it.
    pub fn counted(&self) -> usize {
        self.labels[self.tokens.clone()].iter().skip(1).filter(|label| **label != IGNORED).count()
    }
}
