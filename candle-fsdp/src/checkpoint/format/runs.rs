//! Which elements of a tensor a piece holds, and where two such sets meet.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// An offset in a shard or a piece, and the elements of the flattened whole that lie there.
pub type Run = (usize, Range<usize>);

/// `count` runs of `len` elements of a flattened tensor, the first at `start` and each `stride` after
/// the last. A piece holds its runs end to end, without padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Runs {
    start: usize,
    len: usize,
    stride: usize,
    count: usize,
}

impl Runs {
    /// Compresses ascending ranges, by merging those of equal length and spacing.
    pub fn of(ranges: impl Iterator<Item = Range<usize>>) -> Vec<Self> {
        let mut all: Vec<Self> = Vec::new();
        for range in ranges {
            let (start, len) = (range.start, range.len());
            match all.last_mut().filter(|last| last.len == len) {
                Some(last) if last.count == 1 => {
                    (last.stride, last.count) = (start - last.start, 2)
                }
                Some(last) if start == last.start + last.count * last.stride => last.count += 1,
                _ => all.push(Self { start, len, stride: len, count: 1 }),
            }
        }
        all
    }

    /// How many elements `all` hold; `None` unless the runs ascend and lie within `limit`.
    pub fn checked_len(all: &[Self], limit: usize) -> Option<usize> {
        let (mut end, mut total) = (0, 0);
        for &Self { start, len, stride, count } in all {
            let last = stride.checked_mul(count.checked_sub(1)?)?.checked_add(start)?;
            if start < end || len == 0 || stride < len || last.checked_add(len)? > limit {
                return None;
            }
            (end, total) = (last + len, total + len * count);
        }
        Some(total)
    }

    pub fn expand(all: &[Self]) -> impl Iterator<Item = Run> {
        let ranges = all.iter().flat_map(|&Self { start, len, stride, count }| {
            (0..count).map(move |at| start + at * stride..start + at * stride + len)
        });
        ranges.scan(0, |offset, range| {
            *offset += range.len();
            Some((*offset - range.len(), range))
        })
    }
}

/// For each stretch of elements that both lists of runs hold: its offsets in `first`, and where it
/// starts in `second`.
pub fn overlaps(
    first: impl Iterator<Item = Run>,
    second: impl Iterator<Item = Run>,
) -> impl Iterator<Item = (Range<usize>, usize)> {
    let (mut first, mut second) = (first.peekable(), second.peekable());
    std::iter::from_fn(move || {
        loop {
            let ((a_offset, a), (b_offset, b)) = (first.peek()?.clone(), second.peek()?.clone());
            if a.end <= b.end {
                first.next()
            } else {
                second.next()
            };
            let (start, end) = (a.start.max(b.start), a.end.min(b.end));
            if start < end {
                let from = a_offset + start - a.start;
                return Some((from..from + end - start, b_offset + start - b.start));
            }
        }
    })
}
