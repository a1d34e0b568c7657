//! From a text with answers in it to a row of tokens in which only the answers count.

use std::ops::Range;

use anyhow::{Result, anyhow};
use candle_fsdp::nn::loss::IGNORED;
use tokenizers::{Encoding, Tokenizer};

use super::document::{OVERLAP, boundary};
use super::{Row, Vocabulary};

/// Tokenises all of `text`, or a start of it that has more than `most` tokens. It adds no special tokens.
pub(super) fn encode(text: &str, tokenizer: &Tokenizer, most: usize) -> Result<Encoding> {
    let mut len = 4 * most + 2 * OVERLAP;
    loop {
        let encoding = tokenizer.encode(&text[..boundary(text, len)], false);
        let encoding = encoding.map_err(|cause| anyhow!(cause))?;
        // The tokens just before a cut may differ from those of the whole text.
        let is_far = |(_, end): &(usize, usize)| end + OVERLAP <= len;
        if len >= text.len() || encoding.get_offsets().get(most).is_some_and(is_far) {
            return Ok(encoding);
        }
        len *= 2;
    }
}

/// A token counts if any of it lies in one of the `answers`, which are ranges of bytes in order.
pub(super) fn label(answers: &[Range<usize>], encoding: &Encoding) -> Row {
    let ids: Vec<i64> = encoding.get_ids().iter().map(|id| i64::from(*id)).collect();
    let labels = ids.iter().zip(encoding.get_offsets()).map(|(id, (start, end))| {
        let next = answers.get(answers.partition_point(|answer| answer.end <= *start));
        if next.is_some_and(|answer| answer.start < *end) { *id } else { IGNORED }
    });
    let labels = labels.collect();
    Row::new(ids, labels)
}

/// A prompt and its completion as one document, of which the completion and the end token count. A row of
/// more than `most` tokens may lack some of the rest.
pub fn completed(
    prompt: String,
    completion: &str,
    vocabulary: &Vocabulary,
    most: usize,
) -> Result<Row> {
    let answer = prompt.len()..usize::MAX;
    let encoding = encode(&(prompt + completion), &vocabulary.tokenizer, most)?;
    let Row { ids, labels, .. } = label(&[answer], &encoding);
    let widened = |ids: &[u32]| Vec::from_iter(ids.iter().map(|id| i64::from(*id)));
    let head = widened(vocabulary.head(encoding.get_ids()));
    let tail = widened(&vocabulary.tail(encoding.get_ids()));
    let labels = [&vec![IGNORED; head.len()][..], &labels, &tail].concat();
    Ok(Row::new([head, ids, tail].concat(), labels))
}
