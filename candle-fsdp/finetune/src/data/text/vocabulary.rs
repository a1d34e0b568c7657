//! A model's tokenizer, and its special tokens wherever it names them.

use anyhow::{Context, Result, anyhow};
use candle_fsdp::ModelFiles;
use serde_json::{Value, json};
use tokenizers::Tokenizer;

use super::lines::{Object, without_nulls};
use super::tokenizer::tokenizer;
use crate::text_file;

const GENERATION: &str = "generation_config.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";

/// What a [`Vocabulary`] is made from, on every rank.
pub struct VocabularyFiles {
    tokenizer: Vec<u8>,
    tokenizer_config: Option<Vec<u8>>,
    /// The model's `special_tokens_map.json`, overlaid with its `tokenizer_config.json`.
    pub(super) settings: Object,
    /// The model's `config.json` and its `generation_config.json`.
    configs: [Value; 2],
}

pub struct Vocabulary {
    pub tokenizer: Tokenizer,
    /// The text of each special token, by its name in a template, such as `bos_token`.
    pub(super) special_tokens: Vec<(String, String)>,
    /// The tokens that end a text. The first is the one to add.
    pub(super) ends: Vec<u32>,
}

fn json_of(files: &ModelFiles, name: &str) -> Result<Value> {
    text_file::json(files.read_if_present(name)?)
        .with_context(|| format!("cannot use the model's {name}"))
}

/// A config has one id or a list.
fn ids(value: &Value) -> Vec<u32> {
    let all = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    all.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
}

impl VocabularyFiles {
    pub fn open(files: &ModelFiles) -> Result<Self> {
        let (tokenizer, mut settings) = (files.read("tokenizer.json")?, Object::new());
        for name in ["special_tokens_map.json", TOKENIZER_CONFIG] {
            settings.extend(without_nulls(
                json_of(files, name)?.as_object().cloned().unwrap_or_default(),
            ));
        }
        let configs = [files.config()?, json_of(files, GENERATION)?];
        Ok(Self {
            tokenizer,
            tokenizer_config: files.read_if_present(TOKENIZER_CONFIG)?,
            settings,
            configs,
        })
    }

    pub fn load(self) -> Result<Vocabulary> {
        let tokenizer = tokenizer(self.tokenizer, self.tokenizer_config)?;
        let named = |(name, token): (&String, &Value)| {
            let text = token.get("content").unwrap_or(token).as_str()?;
            name.ends_with("_token").then(|| (name.clone(), text.to_owned()))
        };
        let mut special_tokens = Vec::from_iter(self.settings.iter().filter_map(named));
        let in_configs = |name: &str| {
            Vec::from_iter(
                self.configs.iter().flat_map(|config| ids(&config[format!("{name}_id")])),
            )
        };
        for name in ["bos_token", "eos_token"] {
            if special_tokens.iter().all(|(known, _)| known != name) {
                let text = in_configs(name).into_iter().find_map(|id| tokenizer.id_to_token(id));
                special_tokens.extend(text.map(|text| (name.into(), text)));
            }
        }
        let mut ends = in_configs("eos_token");
        let own = special_tokens.iter().filter(|(name, _)| name == "eos_token");
        ends.extend(own.filter_map(|(_, text)| tokenizer.token_to_id(text)));
        Ok(Vocabulary { tokenizer, special_tokens, ends })
    }
}

impl Vocabulary {
    /// A document with its start and end tokens, each once, whether or not the text has them.
    pub(super) fn document(&self, text: &str) -> Result<Vec<u32>> {
        let encoding = self.tokenizer.encode_fast(text, true).map_err(|cause| anyhow!(cause))?;
        // The mask has only the tokens that the tokenizer put around the text.
        let (ids, added) = (encoding.get_ids(), encoding.get_special_tokens_mask());
        let (head, rest) = ids.split_at(added.iter().take_while(|added| **added == 1).count());
        let after = added[head.len()..].iter().rev().take_while(|added| **added == 1).count();
        let (body, tail) = rest.split_at(rest.len() - after);
        let head = if body.starts_with(head) { &[] } else { head };
        let mut ids = [head, body, if body.ends_with(tail) { &[] } else { tail }].concat();
        if ids.last().is_none_or(|last| !self.ends.contains(last)) {
            ids.extend(self.ends.first());
        }
        Ok(ids)
    }
}

/// The model's files, with a `generation_config.json` that stops at the tokens which end its answers.
pub fn stopping_at(turn_ends: &[u32], files: ModelFiles) -> Result<ModelFiles> {
    if turn_ends.is_empty() {
        return Ok(files);
    }
    let (config, mut generation): (Value, _) = (files.config()?, json_of(&files, GENERATION)?);
    if !generation.is_object() {
        // transformers takes these ids from config.json only while there is no generation_config.json.
        let own =
            |key: &str| Some((key.to_owned(), config.get(key).filter(|id| !id.is_null())?.clone()));
        generation = Value::Object(
            ["bos_token_id", "eos_token_id", "pad_token_id"].into_iter().filter_map(own).collect(),
        );
    }
    let known = ids(generation.get("eos_token_id").unwrap_or(&Value::Null));
    let more = Vec::from_iter(turn_ends.iter().copied().filter(|id| !known.contains(id)));
    if more.is_empty() {
        return Ok(files);
    }
    generation["eos_token_id"] = json!([known, more].concat());
    // With this key, transformers would make the file anew from the config.
    generation.as_object_mut().map(|keys| keys.shift_remove("_from_model_config"));
    Ok(files.replace_file(GENERATION, format!("{generation:#}\n").as_bytes()))
}
