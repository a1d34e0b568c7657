//! Streams that are made of slices, of any length for each pair of ranks.

use std::ops::Range;

use super::link::Link;
use crate::comm::backend::{Call, Members, Payload, Uneven};
use crate::error::Result;

/// For each member, the slices that go to it and those that are filled from it. Each slice that this member
/// sends to itself must be as long as the one that it fills.
pub(crate) struct AllToAllSlices<'a> {
    pub outgoing: Vec<Vec<&'a [u8]>>,
    pub incoming: Vec<Vec<&'a mut [u8]>>,
}

impl AllToAllSlices<'_> {
    pub fn empty(members: usize) -> Self {
        Self {
            outgoing: vec![Vec::new(); members],
            incoming: (0..members).map(|_| Vec::new()).collect(),
        }
    }
}

impl Link {
    /// Exchanges the slices. `longest` must be the same on every member, and no less than any stream
    /// between two of them.
    pub(crate) fn all_to_all_slices(
        &mut self,
        members: &Members,
        description: String,
        longest: usize,
        mut slices: AllToAllSlices,
    ) -> Result<()> {
        let me = members.me;
        for (to, from) in slices.incoming[me].drain(..).zip(slices.outgoing[me].drain(..)) {
            to.copy_from_slice(from);
        }
        let uneven = Uneven {
            sent: slices.outgoing.iter().map(|all| all.iter().map(|one| one.len()).sum()).collect(),
            received: slices
                .incoming
                .iter()
                .map(|all| all.iter().map(|one| one.len()).sum())
                .collect(),
        };
        let call = Call {
            per_receiver: true,
            uneven: Some(uneven),
            ..Call::new(members, description, longest)
        };
        self.exchange(&call, &mut slices)
    }
}

/// Where a slice of `len` bytes, which starts at `next` in its stream, meets `chunk`: within the slice,
/// and within the chunk.
fn overlap(next: &mut usize, len: usize, chunk: &Range<usize>) -> Option<[Range<usize>; 2]> {
    let first = std::mem::replace(next, *next + len);
    let (start, end) = (first.max(chunk.start), chunk.end.min(*next));
    (start < end).then(|| [first, chunk.start].map(|origin| start - origin..end - origin))
}

impl Payload for AllToAllSlices<'_> {
    fn write(&mut self, to: usize, start: usize, out: &mut [u8]) {
        let (mut next, chunk) = (0, start..start + out.len());
        for slice in &self.outgoing[to] {
            if let Some([from, to]) = overlap(&mut next, slice.len(), &chunk) {
                out[to].copy_from_slice(&slice[from]);
            }
        }
    }

    fn read(&mut self, chunk: Range<usize>, streams: &[&[u8]]) {
        for (slices, stream) in self.incoming.iter_mut().zip(streams) {
            let mut next = 0;
            for slice in slices {
                if let Some([to, from]) = overlap(&mut next, slice.len(), &chunk) {
                    slice[to].copy_from_slice(&stream[from]);
                }
            }
        }
    }
}
