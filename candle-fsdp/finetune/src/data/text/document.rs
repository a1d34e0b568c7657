//! Tokenising a document of any length in little memory, to the tokens that it would have as a whole.
//!
//! A tokenizer takes hundreds of bytes for each byte of text. So a long document is cut into windows that overlap,
//! and each is tokenised alone. A window's tokens may be wrong near its two ends, where it lacks the text beyond.
//! Two windows are therefore joined in the middle of their overlap, and only if they have the same tokens there.

use std::ops::Range;

use anyhow::{Result, anyhow, ensure};
use tokenizers::Tokenizer;

use super::Vocabulary;

/// The bytes from the start of one window to that of the next, and the bytes that the two share.
const STRIDE: usize = 60 << 10;
pub(super) const OVERLAP: usize = 4 << 10;
/// How many later starts are tried for a window that is out of step with the one before it.
const SHIFTS: usize = 256;
/// The most bytes in a window that has grown because it could not be joined.
const LARGEST: usize = 4 << 20;

pub struct Window {
    /// Where it begins in its document.
    start: usize,
    pub text: String,
    is_last: bool,
}

/// The nearest boundary of a character that is not past `at`.
pub(super) fn boundary(text: &str, at: usize) -> usize {
    (0..=at.min(text.len())).rfind(|at| text.is_char_boundary(*at)).unwrap_or(0)
}

/// Calls `each` with the windows of the document that consists of these `parts`.
pub fn windows(
    parts: impl Iterator<Item = Result<String>>,
    mut each: impl FnMut(Window) -> Result<()>,
) -> Result<()> {
    let (mut start, mut left) = (0, String::new());
    for part in parts {
        left = if left.is_empty() { part? } else { left + &part? };
        let mut rest = &*left;
        while rest.len() > STRIDE + OVERLAP {
            let text = rest[..boundary(rest, STRIDE + OVERLAP)].into();
            each(Window { start, text, is_last: false })?;
            let stride = boundary(rest, STRIDE);
            (start, rest) = (start + stride, &rest[stride..]);
        }
        left.drain(..left.len() - rest.len());
    }
    each(Window { start, text: left, is_last: true })
}

pub struct Encoded {
    window: Window,
    ids: Vec<u32>,
    /// Where each token begins in the document. A window that is the whole document needs none.
    starts: Vec<usize>,
}

impl Window {
    fn is_whole(&self) -> bool {
        self.start == 0 && self.is_last
    }

    fn end(&self) -> usize {
        self.start + self.text.len()
    }

    pub fn encode(self, tokenizer: &Tokenizer) -> Result<Encoded> {
        let encoding = match self.is_whole() {
            true => tokenizer.encode_fast(&*self.text, false),
            false => tokenizer.encode(&*self.text, false),
        };
        let encoding = encoding.map_err(|cause| anyhow!(cause))?;
        let offsets = if self.is_whole() { &[] } else { encoding.get_offsets() };
        let starts = offsets.iter().map(|(start, _)| self.start + start).collect();
        Ok(Encoded { ids: encoding.get_ids().into(), starts, window: self })
    }

    /// The window from its byte `skipped` on, up to the document's byte `end`.
    fn part(&self, skipped: usize, end: usize) -> Option<Self> {
        let text = self.text.get(skipped..end - self.start)?.into();
        Some(Self { start: self.start + skipped, text, ..*self })
    }
}

impl Encoded {
    fn within(&self, bytes: &Range<usize>) -> Range<usize> {
        let [first, end] =
            [bytes.start, bytes.end].map(|at| self.starts.partition_point(|start| *start < at));
        first..end
    }

    /// Where this window's tokens end and those of the `next` take over, if the two agree there.
    fn seam(&self, next: &Self) -> Option<(usize, usize)> {
        let end = self.window.end();
        let middle = end - OVERLAP * 3 / 4..end - OVERLAP / 4;
        let (own, theirs) = (self.within(&middle), next.within(&middle));
        let agree = own.len() > 1
            && self.ids[own.clone()] == next.ids[theirs.clone()]
            && self.starts[own.clone()] == next.starts[theirs.clone()];
        agree.then_some((own.start, theirs.start))
    }

    /// The `next` window with the place of its seam, or the window back if it cannot be joined to this one.
    fn join(&self, next: Self, tokenizer: &Tokenizer) -> Result<(Self, Option<(usize, usize)>)> {
        // How a run of white space is split depends on what ends it, which this window does not see.
        if self.window.text.len() - self.window.text.trim_end().len() > OVERLAP / 2 {
            return Ok((next, None));
        }
        if let Some(seam) = self.seam(&next) {
            return Ok((next, Some(seam)));
        }
        // In a long run of digits or of one character, the tokens depend on where the run is entered.
        for skipped in 1..SHIFTS {
            let Some(probe) = next.window.part(skipped, self.window.end()) else { continue };
            if self.seam(&probe.encode(tokenizer)?).is_some()
                && let Some(shifted) = next.window.part(skipped, next.window.end())
            {
                let shifted = shifted.encode(tokenizer)?;
                let seam = self.seam(&shifted);
                return Ok((shifted, seam));
            }
        }
        Ok((next, None))
    }
}

/// Joins the windows of documents, which must come in order.
#[derive(Default)]
pub struct Joiner {
    /// The last window of an unfinished document, and how many of its tokens belong to the window before.
    last: Option<(Encoded, usize)>,
}

impl Joiner {
    /// Returns the tokens that are now certain, with those that start and end a document.
    pub fn add(&mut self, next: Encoded, vocabulary: &Vocabulary) -> Result<Vec<u32>> {
        let (tokenizer, mut ids) = (&vocabulary.tokenizer, Vec::new());
        let mut start = next.window.start;
        let (current, from) = match self.last.take() {
            None => (next, 0),
            Some((last, from)) => {
                start = last.window.start;
                match last.join(next, tokenizer)? {
                    (next, Some((end, next_from))) => {
                        ids.extend(&last.ids[from..end]);
                        (next, next_from)
                    }
                    (next, None) => (merged(last.window, next.window)?.encode(tokenizer)?, from),
                }
            }
        };
        if current.window.is_whole() && current.window.text.trim().is_empty() {
            return Ok(ids);
        }
        let (is_last, has_moved_on) = (current.window.is_last, current.window.start > start);
        if is_last {
            ids.extend(&current.ids[from..]);
        } else {
            self.last = Some((current, from));
        }
        let head =
            if start == 0 && (is_last || has_moved_on) { vocabulary.head(&ids) } else { &[] };
        let tail = if is_last { vocabulary.tail(&ids) } else { Vec::new() };
        Ok([head, &ids, &tail].concat())
    }
}

fn merged(mut first: Window, second: Window) -> Result<Window> {
    ensure!(
        second.end() - first.start <= LARGEST,
        "from its byte {} on, a document has over {} MiB that the tokenizer cannot take in parts, such as white \
         space or one unknown word",
        first.start,
        LARGEST >> 20
    );
    first.text.truncate(second.start - first.start);
    Ok(Window { start: first.start, text: first.text + &second.text, ..second })
}
