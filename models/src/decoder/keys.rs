//! Reading a config's keys as its family does, with errors that name them as the file does.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::family::{Family, common_keys, extended, families};
use crate::limits::{check_size, not_implemented};

pub(super) struct Keys {
    pub family: Family,
    /// What the file has.
    pub given: Map<String, Value>,
    defaults: Value,
}

impl Keys {
    /// A config with no `model_type` is a Llama's.
    pub fn new(mut given: Map<String, Value>) -> Result<Self, String> {
        let model_type = given.get("model_type").filter(|kind| !kind.is_null());
        let model_type = model_type.cloned().unwrap_or("llama".into());
        let family = families().into_iter().find(|family| model_type == family.model_type);
        let family = family.ok_or_else(|| not_implemented("model_type", &model_type))?;
        refuse_what_is_not_implemented(&given)?;
        if model_type == "gemma3" {
            given = text_config(given)?;
            refuse_what_is_not_implemented(&given)?;
        }
        for (key, alias) in family.aliases {
            let [own, other] = [key, alias].map(|key| given.get(*key).filter(|v| !v.is_null()));
            if let Some((own, other)) = own.zip(other).filter(|(own, other)| own != other) {
                return Err(format!("`{key}` is {own}, but `{alias}` is {other}"));
            }
        }
        Ok(Self { defaults: extended(&common_keys(), family.keys.clone()), family, given })
    }

    /// Whether the family reads `key`.
    pub fn reads(&self, key: &str) -> bool {
        self.defaults.get(key).is_some()
    }

    /// What the file calls `key`.
    pub fn name<'a>(&self, key: &'a str) -> &'a str {
        let is_given = |name: &str| self.given.get(name).is_some_and(|value| !value.is_null());
        let aliases = self.family.aliases.iter().filter(|(_, alias)| is_given(alias));
        let mut names = aliases.chain(self.family.renamed);
        names.find(|(own, _)| *own == key).map_or(key, |(_, name)| name)
    }

    /// The value of `key`, or its default. It is `None` if that is null, or if the family does not read it.
    pub fn optional<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, String> {
        let Some(default) = self.defaults.get(key) else { return Ok(None) };
        parse(self.name(key), self.given.get(self.name(key)).unwrap_or(default))
    }

    /// [`Self::optional`] for a key that needs a value, so that null too means its default.
    pub fn required<T: DeserializeOwned>(&self, key: &str) -> Result<T, String> {
        let value = self.optional(key)?.or(parse(key, &self.defaults[key])?);
        value.ok_or_else(|| format!("missing field `{}`", self.name(key)))
    }

    pub fn flag(&self, key: &str) -> Result<bool, String> {
        Ok(self.optional(key)?.unwrap_or(false))
    }

    pub fn size(&self, key: &str) -> Result<usize, String> {
        check_size(self.name(key), self.required(key)?)
    }

    pub fn size_or(&self, key: &str, otherwise: usize) -> Result<usize, String> {
        check_size(self.name(key), self.optional(key)?.unwrap_or(otherwise))
    }

    pub fn positive(&self, key: &str) -> Result<Option<f64>, String> {
        match self.optional::<f64>(key)? {
            Some(number) if !(number as f32).is_normal() || number < 0. => Err(format!(
                "`{}` is {number:e}, but must be positive and fit in f32",
                self.name(key)
            )),
            number => Ok(number),
        }
    }

    pub fn dropout(&self, key: &str) -> Result<f32, String> {
        match self.optional(key)?.unwrap_or(0.) {
            probability @ 0.0..1.0 => Ok(probability),
            other => Err(format!(
                "`{}` is {other}, but must be at least 0 and less than 1",
                self.name(key)
            )),
        }
    }
}

pub(super) fn parse<T: DeserializeOwned>(name: &str, value: &Value) -> Result<Option<T>, String> {
    serde_json::from_value(value.clone()).map_err(|cause| format!("`{name}`: {cause}"))
}

fn refuse_what_is_not_implemented(given: &Map<String, Value>) -> Result<(), String> {
    // Each option with the one value, besides null, that is implemented.
    let fixed = [
        ("rope_interleaved", json!(false)),
        ("is_causal", json!(true)),
        ("use_bidirectional_attention", json!(false)),
        ("add_cross_attention", json!(false)),
        ("router_jitter_noise", json!(0.)),
        ("per_layer_config", json!({})),
        ("quantization_config", Value::Null),
    ];
    for (option, implemented) in fixed {
        let Some(value) = given.get(option).filter(|value| !value.is_null()) else { continue };
        if *value != implemented
            && value.as_f64().is_none_or(|number| Some(number) != implemented.as_f64())
        {
            return Err(not_implemented(option, value));
        }
    }
    Ok(())
}

/// The text model's part of a config that also has a vision tower. The head belongs to the whole.
fn text_config(mut whole: Map<String, Value>) -> Result<Map<String, Value>, String> {
    let text = whole.remove("text_config").unwrap_or_default();
    let mut text: Map<_, _> = parse("text_config", &text)?.ok_or("missing field `text_config`")?;
    if let Some(kind) = text.get("model_type").filter(|kind| *kind != "gemma3_text") {
        return Err(not_implemented("text_config.model_type", kind));
    }
    text.remove("tie_word_embeddings");
    text.extend(
        ["tie_word_embeddings", "eos_token_id"].iter().filter_map(|key| whole.remove_entry(*key)),
    );
    Ok(text)
}
