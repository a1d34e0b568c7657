//! Which addresses are free, and which of those keep their memory. Nothing here touches memory itself.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

const HUGE_PAGE: usize = 2 << 20;
/// How much the heap may hold beyond the most that it has needed. This spares small programs all page faults.
const SPARE: usize = 4 * HUGE_PAGE;

/// Best fit over the free ranges. Gaps that no block fits would make the heap grow past its blocks' peak, so
/// it then gives up as many idle pages as it takes new ones.
#[derive(Debug, Default)]
pub(super) struct Heap {
    free: Ranges,
    /// The huge pages that hold no block, but have memory.
    idle: Ranges,
    /// The bytes of the huge pages that hold a block, and the most that they have been.
    busy: usize,
    most: usize,
}

impl Heap {
    pub const fn new() -> Self {
        Self { free: Ranges::new(), idle: Ranges::new(), busy: 0, most: 0 }
    }

    /// Adds addresses that have no memory yet.
    pub fn grow(&mut self, untouched: Range<usize>) {
        self.free.add(untouched);
    }

    pub fn take(&mut self, len: usize) -> Option<usize> {
        let &(room, start) = self.free.by_len.range((len, 0)..).next()?;
        let pages = pages_of(start..start + len, start..start + room);
        self.free.remove(start..start + len);
        self.busy += pages.len();
        self.most = self.most.max(self.busy);
        self.idle.remove(pages);
        Some(start)
    }

    pub fn give_back(&mut self, start: usize, len: usize) {
        let pages = pages_of(start..start + len, self.free.add(start..start + len));
        // A block that outlived a rehearsal was never counted.
        self.busy = self.busy.saturating_sub(pages.len());
        self.idle.add(pages);
    }

    /// The bytes that have memory.
    pub fn resident(&self) -> usize {
        self.busy + self.idle.total
    }

    /// Idle pages whose memory the caller is to give up. The highest go first, as they are used least.
    pub fn surplus(&mut self) -> Option<Range<usize>> {
        let excess = self.resident().checked_sub(self.most + SPARE).filter(|excess| *excess > 0)?;
        let (&start, &len) = self.idle.by_start.last_key_value()?;
        let pages = start + len.saturating_sub(excess)..start + len;
        self.idle.remove(pages.clone());
        Some(pages)
    }
}

/// The huge pages that hold some of `block`, and nothing from outside `around`.
fn pages_of(block: Range<usize>, around: Range<usize>) -> Range<usize> {
    let (down, up) = (|at| at / HUGE_PAGE * HUGE_PAGE, |at: usize| at.next_multiple_of(HUGE_PAGE));
    down(block.start).max(up(around.start))..up(block.end).min(down(around.end))
}

/// A set of addresses, in which neighbouring ranges are merged.
#[derive(Debug, Default)]
struct Ranges {
    by_start: BTreeMap<usize, usize>,
    by_len: BTreeSet<(usize, usize)>,
    total: usize,
}

impl Ranges {
    const fn new() -> Self {
        Self { by_start: BTreeMap::new(), by_len: BTreeSet::new(), total: 0 }
    }

    /// Returns the range that it has become part of.
    fn add(&mut self, mut range: Range<usize>) -> Range<usize> {
        while !range.is_empty()
            && let Some(other) = self.pop_overlapping(range.start.saturating_sub(1)..range.end + 1)
        {
            range = range.start.min(other.start)..range.end.max(other.end);
        }
        self.insert(range.clone());
        range
    }

    fn remove(&mut self, range: Range<usize>) {
        while !range.is_empty()
            && let Some(other) = self.pop_overlapping(range.clone())
        {
            self.insert(other.start..range.start);
            self.insert(range.end..other.end);
        }
    }

    fn pop_overlapping(&mut self, range: Range<usize>) -> Option<Range<usize>> {
        let last = self.by_start.range(..range.end).next_back();
        let (&start, &len) = last.filter(|(start, len)| *start + *len > range.start)?;
        self.by_start.remove(&start);
        self.by_len.remove(&(len, start));
        self.total -= len;
        Some(start..start + len)
    }

    fn insert(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.by_start.insert(range.start, range.len());
            self.by_len.insert((range.len(), range.start));
            self.total += range.len();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::{LARGE, PAGE};
    use super::*;
    use crate::testing::noise;

    #[test]
    fn blocks_never_overlap_or_lose_a_page_and_gaps_take_no_memory() {
        let (mut heap, all) = (Heap::default(), 0..1 << 40);
        heap.grow(all.clone());
        let pages = |range: &Range<usize>| range.start / HUGE_PAGE..range.end.div_ceil(HUGE_PAGE);
        let (mut live, mut resident) = (Vec::<Range<usize>>::new(), BTreeSet::new());
        let (mut most, mut given_up) = (0, 0);
        for draw in noise(4000, 1) {
            let pick = (draw.abs() * 1e6) as usize;
            if (draw > -0.1 && live.len() < 60) || live.is_empty() {
                let len = LARGE + (pick % 64).pow(2) * PAGE;
                let start = heap.take(len).unwrap();
                assert!(live.iter().all(|other| other.end <= start || start + len <= other.start));
                live.push(start..start + len);
                resident.extend(pages(&(start..start + len)));
            } else {
                let block = live.swap_remove(pick % live.len());
                heap.give_back(block.start, block.len());
            }
            let busy: BTreeSet<usize> = live.iter().flat_map(pages).collect();
            while let Some(surplus) = heap.surplus() {
                assert!(
                    pages(&surplus).all(|page| !busy.contains(&page) && resident.remove(&page))
                );
                given_up += 1;
            }
            most = most.max(busy.len() * HUGE_PAGE);
            assert_eq!(heap.resident(), resident.len() * HUGE_PAGE);
            assert!(heap.resident() <= most + SPARE);
        }
        assert!(given_up > 0);
        for block in live {
            heap.give_back(block.start, block.len());
        }
        assert_eq!(heap.take(all.len()), Some(0), "freed blocks merge");
    }
}
