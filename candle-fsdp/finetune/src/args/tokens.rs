//! The flags that add tokens to a language model, and that say which tokens' rows a LoRA trains.

use anyhow::{Context, Result, anyhow};
use candle_fsdp::ModelFiles;
use serde_json::Value;
use tokenizers::{AddedToken, Tokenizer};

use super::values::list_item;
use crate::text_file::{self, quoted};

const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";

#[derive(clap::Args, Debug)]
#[command(next_help_heading = "Tokens")]
pub struct TokenArgs {
    /// Add these special tokens to the tokenizer and the model, as in '<|im_start|>,<|im_end|>'; a LoRA trains their rows
    #[arg(long, value_name = "TOKENS", value_delimiter = ',', value_parser = list_item)]
    add_special_tokens: Vec<String>,
    /// The same for ordinary tokens, which stay in decoded text
    #[arg(long, value_name = "TOKENS", value_delimiter = ',', value_parser = list_item)]
    add_tokens: Vec<String>,
    /// With LoRA, also train the rows of these tokens of the vocabulary
    #[arg(long, value_name = "TOKENS", value_delimiter = ',', value_parser = list_item, requires = "lora")]
    lora_tokens: Vec<String>,
    /// With LoRA, leave the rows of the chat template's special tokens frozen
    #[arg(long, requires = "lora")]
    pub freeze_template_tokens: bool,
}

impl TokenArgs {
    fn named(&self) -> impl Iterator<Item = &String> {
        self.add_special_tokens.iter().chain(&self.add_tokens).chain(&self.lora_tokens)
    }

    /// Returns the model's files with the new tokens, and the ids of all the tokens that the flags name. The
    /// model's table has `rows`, and grows only if a new token does not fit in those.
    pub fn apply(&self, mut files: ModelFiles, rows: usize) -> Result<(ModelFiles, Vec<u32>)> {
        if self.named().next().is_none() {
            return Ok((files, Vec::new()));
        }
        let unusable = |cause| anyhow!("the model's {TOKENIZER} cannot be used: {cause}");
        let json =
            text_file::decode(files.read(TOKENIZER)?).map_err(|cause| unusable(cause.into()))?;
        let mut tokenizer = Tokenizer::from_bytes(json).map_err(unusable)?;
        let before = tokenizer.get_added_tokens_decoder();
        for (texts, special) in [(&self.add_special_tokens, true), (&self.add_tokens, false)] {
            let is_new = |text: &&String| before.values().all(|known| known.content != **text);
            let tokens = texts.iter().filter(is_new).map(|text| AddedToken::from(text, special));
            tokenizer.add_tokens(tokens).map_err(unusable)?;
        }
        let id_of = |text: &String| {
            tokenizer.token_to_id(text).with_context(|| {
                format!("--lora-tokens names {}, which is no token of the model's; --add-tokens adds one", quoted(text))
            })
        };
        let ids = self.named().map(id_of).collect::<Result<Vec<_>>>()?;
        let mut added = Vec::from_iter(tokenizer.get_added_tokens_decoder());
        added.retain(|(id, _)| !before.contains_key(id));
        added.sort_unstable_by_key(|(id, _)| *id);
        if !added.is_empty() {
            files = files
                .replace_file(TOKENIZER, tokenizer.to_string(true).map_err(unusable)?.as_bytes());
            files = with_listed(&added, files)?;
        }
        match ids.iter().max().map(|id| *id as usize + 1).filter(|size| *size > rows) {
            Some(size) => Ok((files.grow_vocabulary(size)?, ids)),
            None => Ok((files, ids)),
        }
    }
}

/// If the tokenizer's config lists the added tokens, transformers goes by that list, so `added` must join it.
fn with_listed(added: &[(u32, AddedToken)], files: ModelFiles) -> Result<ModelFiles> {
    let mut config = text_file::json(files.read_if_present(TOKENIZER_CONFIG)?)
        .with_context(|| format!("the model's {TOKENIZER_CONFIG} cannot be used"))?;
    let Some(Value::Object(listed)) = config.get_mut("added_tokens_decoder") else {
        return Ok(files);
    };
    for (id, token) in added {
        listed.insert(id.to_string(), serde_json::to_value(token)?);
    }
    Ok(files.replace_file(TOKENIZER_CONFIG, format!("{config:#}\n").as_bytes()))
}
