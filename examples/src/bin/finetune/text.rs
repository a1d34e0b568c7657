//! From a text file to one stream of tokens.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use serde::Deserialize;
use tokenizers::Tokenizer;

#[derive(Deserialize)]
struct Line {
    text: String,
}

/// The tokens of each document, each followed by `end`. A `.txt` is one document, and a `.jsonl` has
/// one a line.
pub fn tokenize(
    path: &Path,
    is_jsonl: bool,
    tokenizer: &Tokenizer,
    end: Option<u32>,
) -> Result<Vec<u32>> {
    let content = std::fs::read_to_string(path)?;
    let content = content.trim_start_matches('\u{feff}');
    let mut tokens = Vec::new();
    let mut add = |document: &str| {
        if !document.trim().is_empty() {
            tokens.extend(
                tokenizer
                    .encode_fast(document, true)
                    .map_err(|cause| anyhow!(cause))?
                    .get_ids()
                    .iter()
                    .chain(&end),
            );
        }
        anyhow::Ok(())
    };
    if is_jsonl {
        for (index, line) in content.lines().enumerate().filter(|(_, line)| !line.trim().is_empty())
        {
            let line: Line = serde_json::from_str(line).with_context(|| {
                format!("line {} is not an object with a `text` string", index + 1)
            })?;
            add(&line.text)?;
        }
    } else {
        add(content.replace("\r\n", "\n").trim_end())?;
    }
    Ok(tokens)
}
