//! Sequence parallelism, as in DeepSpeed-Ulysses but with uneven shares.
//!
//! Each rank of a group has some of a sample's tokens. For attention, an all-to-all trades those for all the
//! tokens of some heads. Every count follows from the sizes alone, so none is sent, and nothing is padded.

mod regroup;

use std::ops::Range;

pub(crate) use regroup::Regroup;

/// The part of `0..count` that one of `members` takes. It may be empty. No member's is longer than the
/// first's, since that is the rank that a rehearsal measures.
pub(crate) fn share_of(count: usize, member: usize, members: usize) -> Range<usize> {
    (member * count).div_ceil(members)..((member + 1) * count).div_ceil(members)
}

/// The tokens of a sample, as equal runs of which a rank takes the same share each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tokens {
    pub runs: usize,
    /// How many tokens a run has.
    pub len: usize,
}

impl Tokens {
    /// How many tokens each of `members` has in one run.
    pub fn shares(self, members: usize) -> impl Iterator<Item = usize> {
        (0..members).map(move |member| share_of(self.len, member, members).len())
    }
}

/// The runs of key heads that the query heads `queries` need, when each key head serves `group` of them.
///
/// The attention kernels want groups of one size. Where a rank's heads would make others, each of its query
/// heads gets a copy of its key head.
pub(crate) fn key_heads_for(queries: Range<usize>, group: usize) -> Vec<Range<usize>> {
    let keys = queries.start / group..queries.end.div_ceil(group);
    let is_aligned = keys.len() * group == queries.len();
    if !queries.is_empty() && (is_aligned || keys.len() == 1) {
        return vec![keys];
    }
    queries.map(|head| head / group..head / group + 1).collect()
}
