//! Prompts for generation, as the tokens that training gives the same text.

use anyhow::{Result, anyhow, ensure};
use candle_fsdp::ModelFiles;
use serde_json::json;
use tokenizers::Tokenizer;

use super::template::{Inputs, TemplateFiles};
use super::vocabulary::{Vocabulary, VocabularyFiles};
use crate::data::files::Object;

/// A model's tokenizer and chat template, for a program that generates text.
pub struct Prompts {
    vocabulary: Vocabulary,
    /// A model with no template can still continue a text.
    templates: Result<TemplateFiles>,
}

impl Prompts {
    /// Every rank must call it.
    pub fn open(files: &ModelFiles) -> Result<Self> {
        let vocabulary = VocabularyFiles::open(files)?;
        let templates = TemplateFiles::open(files, &vocabulary, false);
        Ok(Self { vocabulary: vocabulary.load()?, templates })
    }

    /// The tokens of a document that starts with `text`.
    pub fn text(&self, text: &str) -> Result<Vec<u32>> {
        let ids = self.encode(text)?;
        let ids = [self.vocabulary.head(&ids), &ids].concat();
        ensure!(!ids.is_empty(), "the prompt is empty");
        Ok(ids)
    }

    /// The tokens of a conversation of these roles and contents, up to where the assistant's answer begins.
    pub fn chat(&self, messages: &[(&str, &str)]) -> Result<Vec<u32>> {
        let templates = self.templates.as_ref().map_err(|cause| anyhow!("{cause:#}"))?;
        let bytes = messages.iter().map(|(_, content)| content.len()).sum();
        let inputs = Inputs { tools: None, variables: Object::new(), line: 1, bytes };
        let messages = messages.iter().map(|(role, content)| {
            Object::from_iter([("role".into(), json!(role)), ("content".into(), json!(content))])
        });
        let mut templates = templates.compile(&self.vocabulary)?;
        let rendered =
            templates.for_inputs(&inputs).render(&Vec::from_iter(messages), &inputs, true)?;
        self.encode(&rendered.text)
    }

    /// Whether generation should stop at this token.
    pub fn is_end(&self, id: u32) -> bool {
        self.vocabulary.ends.contains(&id)
    }

    /// The tokenizer, to decode with.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.vocabulary.tokenizer
    }

    fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.tokenizer().encode(text, false).map_err(|cause| anyhow!(cause))?.get_ids().into())
    }
}
