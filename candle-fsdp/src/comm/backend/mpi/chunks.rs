//! A call's streams, cut into chunks that each travel in one collective of MPI.

use std::ops::Range;

use super::library::{Buffers, Counts, Operation};
use crate::comm::backend::call::Call;
use crate::comm::backend::transport::{ALIGNMENT, Payload};

/// The bytes of a chunk, for all members together: few enough to be still in the cache when they are read.
const BYTES_A_CHUNK: usize = 2 << 20;
const LEAST_A_MEMBER: usize = 64 << 10;

pub(super) struct Chunk<'a> {
    call: &'a Call<'a>,
    range: Range<usize>,
}

pub(super) fn chunks<'a>(call: &'a Call<'a>) -> impl Iterator<Item = Chunk<'a>> {
    let len = (BYTES_A_CHUNK / call.members.size()).max(LEAST_A_MEMBER) / ALIGNMENT * ALIGNMENT;
    (0..call.len)
        .step_by(len)
        .map(move |start| Chunk { call, range: start..call.len.min(start + len) })
}

impl Chunk<'_> {
    pub fn operation(&self) -> Operation {
        match (self.call.root, self.call.per_receiver) {
            (None, false) => Operation::AllGather,
            (None, true) => Operation::AllToAll,
            (Some(root), false) => Operation::Broadcast { root },
            (Some(root), true) => Operation::Scatter { root },
        }
    }

    /// The distance from one member's bytes in a buffer to the next member's.
    pub fn stride(&self) -> usize {
        self.range.len().next_multiple_of(ALIGNMENT)
    }

    fn is_sent_by(&self, member: usize) -> bool {
        self.call.root.is_none_or(|root| root == member)
    }

    /// Where the bytes of `member` lie in a buffer. It has a stream for each member if `one_each`, or else
    /// only one.
    fn place(&self, member: usize, one_each: bool) -> Range<usize> {
        let start = if one_each { member * self.stride() } else { 0 };
        start..start + self.range.len()
    }

    pub fn pack(&self, payload: &mut dyn Payload, buffers: &mut Buffers) {
        let (members, per_receiver) = (self.call.members, self.call.per_receiver);
        let within = |lens: &[usize]| {
            lens.iter()
                .map(|len| (*len).clamp(self.range.start, self.range.end) - self.range.start)
                .collect()
        };
        buffers.counts = self
            .call
            .uneven
            .as_ref()
            .map(|uneven| Counts::new(within(&uneven.sent), within(&uneven.received)));
        if self.is_sent_by(members.me) {
            let peers = (0..members.size()).filter(|member| *member != members.me);
            for member in peers.take(if per_receiver { usize::MAX } else { 1 }) {
                let place = self.place(member, per_receiver);
                payload.write(
                    member,
                    self.range.start,
                    &mut buffers.outgoing.first(place.end)[place],
                );
            }
        }
    }

    pub fn unpack(&self, buffers: &mut Buffers, payload: &mut dyn Payload) {
        let (members, from_all) = (self.call.members, self.call.root.is_none());
        let bytes = &*buffers.incoming.first(self.place(members.size() - 1, from_all).end);
        let stream = |member| match member != members.me && self.is_sent_by(member) {
            true => &bytes[self.place(member, from_all)],
            false => &[],
        };
        payload.read(self.range.clone(), &(0..members.size()).map(stream).collect::<Vec<_>>());
    }
}
