//! Loading a model's tokenizer.

use anyhow::{Context, Result};
use serde_json::Value;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{NormalizerWrapper, Tokenizer};

use crate::text_file;

/// A model's tokenizer as transformers runs it, without padding or truncation. `json` is the model's
/// `tokenizer.json`, and `config` its `tokenizer_config.json`. One with Llama 2's normalizer is taken for a Llama's;
/// [`Prompts`](crate::Prompts) goes by the model's family.
pub fn tokenizer(json: Vec<u8>, config: Option<Vec<u8>>) -> Result<Tokenizer> {
    let mut tokenizer = as_stored(json)?;
    // Llama 2's normalizer would put a space after every special token, and double a leading one.
    let steps = serde_json::to_value(tokenizer.get_normalizer())?;
    let prepends = |step: &Value| step["type"] == "Prepend" && step["prepend"] == "▁";
    if steps["normalizers"].as_array().is_some_and(|steps| steps.iter().any(prepends)) {
        let config =
            text_file::json(config).context("the model's tokenizer_config.json cannot be used")?;
        let scheme = match [&config["add_prefix_space"], &config["legacy"]] {
            [Value::Bool(false), _] => PrependScheme::Never,
            [_, Value::Bool(true)] => PrependScheme::Always,
            _ => PrependScheme::First,
        };
        tokenizer.with_normalizer(None::<NormalizerWrapper>).map_err(unusable)?;
        tokenizer.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
    }
    Ok(tokenizer)
}

/// [`tokenizer`] for the families whose files transformers runs as they are, even if they have Llama 2's normalizer.
pub(super) fn as_stored(json: Vec<u8>) -> Result<Tokenizer> {
    let json = text_file::decode(json).map_err(|cause| unusable(cause.into()))?;
    let mut tokenizer = Tokenizer::from_bytes(json).map_err(unusable)?;
    tokenizer.with_padding(None).with_truncation(None).map_err(unusable)?;
    Ok(tokenizer)
}

fn unusable(cause: tokenizers::Error) -> anyhow::Error {
    anyhow::anyhow!("the model's tokenizer.json cannot be used: {cause}")
}
