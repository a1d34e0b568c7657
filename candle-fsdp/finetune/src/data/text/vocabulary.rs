//! A model's tokenizer, and its special tokens wherever it names them.

use anyhow::{Context, Result, anyhow};
use candle_fsdp::ModelFiles;
use serde_json::{Value, json};
use tokenizers::{Encoding, Token, Tokenizer};

use super::tokenizer::{as_stored, tokenizer};
use crate::data::files::{Object, without_nulls};
use crate::text_file;

const GENERATION: &str = "generation_config.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";

/// What a [`Vocabulary`] is made from, on every rank.
#[derive(Clone, Hash)]
pub struct VocabularyFiles {
    tokenizer: Vec<u8>,
    tokenizer_config: Option<Vec<u8>>,
    /// The model's `special_tokens_map.json`, overlaid with its `tokenizer_config.json`.
    pub(super) settings: Object,
    /// The model's `config.json`, its `generation_config.json`, and the config of its text model if it has others too.
    configs: [Value; 3],
}

pub struct Vocabulary {
    pub tokenizer: Tokenizer,
    /// The text of each special token, by its name in a template, such as `bos_token`.
    pub(super) special_tokens: Vec<(String, String)>,
    /// The tokens that end a text. The first is the one to add.
    pub ends: Vec<u32>,
    /// The tokens that the tokenizer puts before a text, and those that it puts after.
    frame: [Vec<u32>; 2],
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
        let config: Value = files.config()?;
        let of_text = config["text_config"].clone();
        let configs = [config, json_of(files, GENERATION)?, of_text];
        Ok(Self {
            tokenizer,
            tokenizer_config: files.read_if_present(TOKENIZER_CONFIG)?,
            settings,
            configs,
        })
    }

    pub fn load(self) -> Result<Vocabulary> {
        let tokenizer = match self.configs[0]["model_type"].as_str() {
            Some("llama") | None => tokenizer(self.tokenizer, self.tokenizer_config),
            Some(_) => as_stored(self.tokenizer),
        }?;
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
        // No token has this id, so it shows where a text goes.
        let text = Encoding::from_tokens(vec![Token::new(u32::MAX, String::new(), (0, 0))], 0);
        let framed = tokenizer.post_process(text, None, true).map_err(|cause| anyhow!(cause))?;
        let mut sides = framed.get_ids().split(|id| *id == u32::MAX);
        let frame = [sides.next(), sides.next_back()].map(|side| side.unwrap_or_default().into());
        Ok(Vocabulary { tokenizer, special_tokens, ends, frame })
    }
}

impl Vocabulary {
    /// The start tokens of a document, unless the `first` tokens of its text are those already.
    pub(super) fn head(&self, first: &[u32]) -> &[u32] {
        if first.starts_with(&self.frame[0]) { &[] } else { &self.frame[0] }
    }

    /// The end tokens of a document, unless the `last` tokens of its text are those already.
    pub(super) fn tail(&self, last: &[u32]) -> Vec<u32> {
        let mut tail =
            if last.ends_with(&self.frame[1]) { Vec::new() } else { self.frame[1].clone() };
        if tail.last().or(last.last()).is_none_or(|last| !self.ends.contains(last)) {
            tail.extend(self.ends.first());
        }
        tail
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
