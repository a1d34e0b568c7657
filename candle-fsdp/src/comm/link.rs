//! Collectives on plain bytes, as the queue's thread runs them.

use std::ops::Range;
use std::sync::Arc;

use candle_fsdp_kernels::memory::unfilled;

use super::transport::{Call, Payload, Transport};
use crate::Result;

/// The world ranks of a group, in order, and this rank's place among them.
#[derive(Clone, Debug)]
pub(crate) struct Members {
    pub ranks: Arc<[usize]>,
    pub me: usize,
}

impl Members {
    pub fn size(&self) -> usize {
        self.ranks.len()
    }
}

/// A rank's connection to the others.
pub(crate) struct Link(pub(super) Box<dyn Transport>);

/// Who sends what to whom, in a collective on bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Route {
    pub personal: bool,
    pub root: Option<usize>,
    pub patient: bool,
}

impl Link {
    /// Returns the streams of all senders, joined. `input` holds `len` bytes, or that many for each
    /// member if the route is personal; it is not read on a member that does not send.
    pub(super) fn move_bytes(
        &mut self,
        members: &Members,
        description: String,
        route: Route,
        len: usize,
        input: &[u8],
    ) -> Result<Vec<u8>> {
        let Route { personal, root, patient } = route;
        let senders = root.map_or(0..members.size(), |root| root..root + 1);
        let output = unfilled(senders.len() * len);
        let stride = if personal { len } else { 0 };
        let mut payload = Bytes { me: members.me, senders, len, stride, input, output };
        self.0
            .exchange(&Call { members, description, len, personal, root, patient }, &mut payload)?;
        Ok(payload.output)
    }

    pub fn all_gather_bytes(
        &mut self,
        members: &Members,
        description: String,
        input: &[u8],
    ) -> Result<Vec<u8>> {
        self.move_bytes(members, description, Route::default(), input.len(), input)
    }
}

struct Bytes<'a> {
    me: usize,
    senders: Range<usize>,
    len: usize,
    /// From the input for one member to that for the next.
    stride: usize,
    input: &'a [u8],
    output: Vec<u8>,
}

impl Payload for Bytes<'_> {
    fn write(&mut self, to: usize, start: usize, out: &mut [u8]) {
        out.copy_from_slice(&self.input[to * self.stride + start..][..out.len()]);
    }

    fn read(&mut self, range: Range<usize>, streams: &[&[u8]]) {
        for (place, sender) in self.senders.clone().enumerate() {
            let source = match sender == self.me {
                true => &self.input[self.me * self.stride..][range.clone()],
                false => streams[sender],
            };
            self.output[place * self.len..][range.clone()].copy_from_slice(source);
        }
    }
}
