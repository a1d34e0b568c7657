//! Collectives on plain bytes, as the queue's thread runs them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use crate::comm::backend::{Call, Members, Payload, Route, Transport};
use crate::comm::profile::{Collective, Traffic};
use crate::error::Result;

/// A rank's transport, with the counts of what it has sent. Only the queue's jobs get to use it.
pub(crate) struct Link {
    pub(crate) transport: Box<dyn Transport>,
    /// The bytes sent so far, in all groups.
    pub(crate) sent: usize,
    /// The traffic of each group, keyed by its ranks.
    pub(crate) traffic: HashMap<Arc<[usize]>, Traffic>,
    /// While a timeline records a job, the description of the job's first call. It is empty until there is
    /// one.
    pub(crate) first_call: Option<String>,
}

impl Link {
    pub(crate) fn new(transport: Box<dyn Transport>) -> Self {
        Self { transport, sent: 0, traffic: HashMap::new(), first_call: None }
    }

    pub(crate) fn note(&mut self, description: &str) {
        if let Some(first) = self.first_call.as_mut().filter(|first| first.is_empty()) {
            first.push_str(description);
        }
    }

    pub(crate) fn exchange(&mut self, call: &Call, payload: &mut dyn Payload) -> Result<()> {
        self.note(&call.description);
        self.sent += call.bytes_sent();
        self.transport.exchange(call, payload)
    }

    /// Counts what `work` sends as one collective.
    pub(crate) fn counted<T>(
        &mut self,
        members: &Members,
        kind: Collective,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let before = self.sent;
        let result = work(self)?;
        if members.size() > 1 {
            self.traffic.entry(members.ranks.clone()).or_default().count(kind, self.sent - before);
        }
        Ok(result)
    }

    /// Returns the streams of all senders, joined. `input` holds `len` bytes, or that many for each member
    /// if the route is per receiver; it is not read on a member that does not send.
    pub(crate) fn move_bytes(
        &mut self,
        members: &Members,
        description: String,
        route: Route,
        len: usize,
        input: &[u8],
    ) -> Result<Vec<u8>> {
        let Route { per_receiver, root, untimed } = route;
        self.exchange_bytes(
            Call { per_receiver, root, untimed, ..Call::new(members, description, len) },
            input,
        )
    }

    /// Returns a small message from every member, joined in the members' order.
    pub fn all_gather_bytes(
        &mut self,
        members: &Members,
        description: String,
        input: &[u8],
    ) -> Result<Vec<u8>> {
        self.announce(members, description.clone(), description, input)
    }

    /// [`Self::all_gather_bytes`], where members must agree only on `compared`. Errors quote `description`.
    pub fn announce(
        &mut self,
        members: &Members,
        compared: String,
        description: String,
        input: &[u8],
    ) -> Result<Vec<u8>> {
        let call =
            Call { compared: Some(compared), ..Call::new(members, description, input.len()) };
        self.counted(members, Collective::Control, |link| link.exchange_bytes(call, input))
    }

    fn exchange_bytes(&mut self, call: Call, input: &[u8]) -> Result<Vec<u8>> {
        let Call { members, len, per_receiver, root, .. } = call;
        let senders = root.map_or(0..members.size(), |root| root..root + 1);
        let output = bytemuck::zeroed_vec(senders.len() * len);
        let stride = if per_receiver { len } else { 0 };
        let mut payload = Bytes { me: members.me, senders, len, stride, input, output };
        self.exchange(&call, &mut payload)?;
        Ok(payload.output)
    }
}

struct Bytes<'a> {
    me: usize,
    senders: Range<usize>,
    len: usize,
    /// The distance from the input for one member to the input for the next.
    stride: usize,
    input: &'a [u8],
    output: Vec<u8>,
}

impl Payload for Bytes<'_> {
    fn is_bulk(&self) -> bool {
        false
    }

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
