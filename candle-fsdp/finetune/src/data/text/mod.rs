//! From a text file to rows of tokens.

mod chat;
mod json;
mod lines;
mod message;
mod template;
mod tokenizer;
mod vocabulary;

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_fsdp::nn::loss::IGNORED;

pub use self::chat::Conversations;
pub use self::template::TemplateFiles;
pub use self::tokenizer::tokenizer;
pub use self::vocabulary::{Vocabulary, VocabularyFiles, stopping_at};
use crate::text_file::{self, quoted};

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

pub enum Text {
    Documents(Vec<String>),
    Conversations(Conversations),
}

impl Text {
    /// Plain text is one document. JSON has documents or conversations.
    pub fn read(path: &Path, is_json: bool) -> Result<Self> {
        let content = text_file::read(path)?;
        if !is_json {
            let blank = &content[..content.len() - content.trim_start().len()];
            let first_line = blank.rfind('\n').map_or(0, |end| end + 1);
            return Ok(Self::Documents(vec![content[first_line..].trim_end().into()]));
        }
        let checked = |object: Result<(usize, lines::Object)>| {
            let (line, object) = object?;
            lines::check_is_plain(&object).with_context(|| format!("line {line}"))?;
            Ok((line, object))
        };
        let mut objects = lines::objects(&content)?.map(checked).peekable();
        if matches!(objects.peek(), Some(Ok((_, first))) if first.contains_key("messages")) {
            return Conversations::new(objects).map(Self::Conversations);
        }
        let documents = objects.map(|object| {
            let (line, object) = object?;
            ensure!(
                !object.contains_key("messages"),
                "line {line} is a conversation, but those before it are documents"
            );
            let text = object.get("text").and_then(|text| text.as_str());
            text.map(String::from).with_context(|| {
                let keys = Vec::from_iter(object.keys().map(|key| quoted(key))).join(", ");
                format!(
                    "line {line} has neither a `text` string nor `messages`; its keys are {keys}"
                )
            })
        });
        documents.collect::<Result<_>>().map(Self::Documents)
    }
}

/// Cuts the documents, one after another, into rows. The last row is padded.
pub fn pack(documents: &[String], vocabulary: &Vocabulary, seq_len: usize) -> Result<Vec<Row>> {
    if vocabulary.ends.is_empty() {
        candle_fsdp::warn!("the model names no end token, so nothing marks where a document ends");
    }
    let mut tokens = Vec::new();
    for document in documents.iter().filter(|document| !document.trim().is_empty()) {
        tokens.extend(vocabulary.document(document)?.into_iter().map(i64::from));
    }
    let row = |tokens: &[i64]| {
        let filled = |filler| [tokens, &vec![filler; seq_len - tokens.len()]].concat();
        Row { ids: filled(0), labels: filled(IGNORED), tokens: 0..tokens.len() }
    };
    Ok(tokens.chunks(seq_len).map(row).collect())
}
