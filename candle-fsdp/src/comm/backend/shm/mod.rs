//! The transport between the ranks of one host.
//!
//! Each rank has a ring of slots in one small shared [`segment`]. It writes a stream there chunk by
//! chunk, running ahead of its readers by up to the whole ring, and sleeps when it can neither
//! write nor read. The first chunk goes from every member to every other, even in a broadcast, and
//! carries the description of the call: ranks that disagree find out before they use any data.

mod handles;
mod rendezvous;
mod segment;

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use self::segment::{Message, Port, SLOT_LEN};
use super::abort::AbortSignal;
use super::call::{Call, Members};
use super::stopwatch::Stopwatch;
use super::transport::{ALIGNMENT, Connection, Payload, Transport};
use crate::error::{Error, Result};
use crate::memory::Place;

pub(crate) use handles::SegmentHandles;
pub(crate) use rendezvous::rendezvous;

/// How often a sleeping rank checks that those it waits for are alive.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub(crate) fn connect(handles: SegmentHandles, timeout: Duration) -> Result<Connection> {
    let port = Port::map(&handles.memory, handles.rank, handles.size())
        .map_err(Error::io("shared memory"))?;
    let abort_signal = port.abort_signal();
    let SegmentHandles { rank, pipes, own_pipe, .. } = handles;
    let world = Members::all(rank, pipes.len());
    let transport = SharedMemory {
        rank,
        port,
        abort_signal: abort_signal.clone(),
        pipes,
        _alive: own_pipe,
        timeout,
    };
    Ok(Connection { transport: Box::new(transport), abort_signal, world, place: Place::Cpu })
}

struct SharedMemory {
    rank: usize,
    port: Port,
    abort_signal: Arc<dyn AbortSignal>,
    pipes: Vec<OwnedFd>,
    _alive: OwnedFd,
    timeout: Duration,
}

/// A call, cut into chunks.
struct Plan<'a> {
    call: &'a Call<'a>,
    signature: u64,
    chunk_len: usize,
}

impl Plan<'_> {
    fn chunk(&self, index: usize) -> Range<usize> {
        index * self.chunk_len..self.call.len.min((index + 1) * self.chunk_len)
    }

    fn has_data(&self, member: usize) -> bool {
        self.call.root.is_none_or(|root| root == member)
    }

    fn peers(&self) -> impl Iterator<Item = (usize, usize)> {
        let members = self.call.members;
        members.ranks.iter().copied().enumerate().filter(|(member, _)| *member != members.me)
    }

    /// Where in a slot the chunk for `member` lies.
    fn place(&self, member: usize, index: usize) -> Range<usize> {
        let start = if self.call.per_receiver { member * self.chunk_len } else { 0 };
        start..start + self.chunk(index).len()
    }
}

/// The ranks that must act before a send or a receive can go ahead. It is empty if that has been done.
type Awaited = Vec<usize>;

impl Transport for SharedMemory {
    fn exchange(&mut self, call: &Call, payload: &mut dyn Payload) -> Result<()> {
        let shares = if call.per_receiver { call.members.size() } else { 1 };
        let plan = Plan {
            call,
            signature: call.signature(),
            chunk_len: SLOT_LEN / shares / ALIGNMENT * ALIGNMENT,
        };
        let chunks = call.len.div_ceil(plan.chunk_len).max(1);
        let to_send = match (call.members.size(), plan.has_data(call.members.me)) {
            (1, _) => 0,
            (_, true) => chunks,
            (_, false) => 1,
        };
        let (mut sent, mut received) = (0, 0);
        let (mut last_progress, mut gone) = (Stopwatch::start(), Vec::new());
        while sent < to_send || received < chunks {
            self.abort_signal.check()?;
            let (rung, steps) = (self.port.doorbell(), sent + received);
            let mut awaited = Awaited::new();
            if sent < to_send {
                awaited = self.send(&plan, sent, payload);
                sent += usize::from(awaited.is_empty());
            }
            if received < chunks {
                let senders = self.receive(&plan, received, payload)?;
                received += usize::from(senders.is_empty());
                awaited.extend(senders);
            }
            if sent + received > steps {
                last_progress = Stopwatch::start();
                continue;
            }
            // `gone` was noted before the attempt above, so their last messages have been seen.
            if let Some(&peer) = awaited.iter().find(|peer| gone.contains(*peer)) {
                return Err(Error::PeerGone {
                    rank: self.rank,
                    peer,
                    call: call.description.clone(),
                });
            }
            if !call.untimed && last_progress.elapsed() > self.timeout {
                awaited.sort_unstable();
                awaited.dedup();
                let (seconds, call) = (self.timeout.as_secs_f64(), call.description.clone());
                return Err(Error::Timeout { rank: self.rank, peers: awaited, seconds, call });
            }
            if !self.port.sleep(rung, POLL_INTERVAL) {
                gone = awaited
                    .into_iter()
                    .filter(|peer| handles::is_closed(&self.pipes[*peer]))
                    .collect();
            }
        }
        Ok(())
    }
}

impl SharedMemory {
    fn send(&mut self, plan: &Plan, index: usize, payload: &mut dyn Payload) -> Awaited {
        let call = plan.call;
        let readers = plan.peers().map(|(_, rank)| rank);
        let streams = match (plan.has_data(call.members.me), call.per_receiver) {
            (false, _) => 0,
            (true, false) => 1,
            (true, true) => usize::MAX,
        };
        let description = if index == 0 { &call.description } else { "" };
        self.port.post(readers, plan.signature, description, |slot| {
            for (member, _) in plan.peers().take(streams) {
                payload.write(
                    member,
                    plan.chunk(index).start,
                    &mut slot[plan.place(member, index)],
                );
            }
        })
    }

    fn receive(&mut self, plan: &Plan, index: usize, payload: &mut dyn Payload) -> Result<Awaited> {
        let call = plan.call;
        let (mut messages, mut awaited) = (Vec::<(usize, Message)>::new(), Awaited::new());
        for (member, rank) in
            plan.peers().filter(|(member, _)| index == 0 || plan.has_data(*member))
        {
            match self.port.peek(rank) {
                None => awaited.push(rank),
                Some(message) if message.signature() == plan.signature => {
                    messages.push((member, message))
                }
                Some(message) => {
                    let (ours, theirs) = (call.description.clone(), message.description());
                    return Err(Error::Mismatch { rank: self.rank, ours, peer: rank, theirs });
                }
            }
        }
        if awaited.is_empty() {
            let mut streams: Vec<&[u8]> = vec![&[]; call.members.size()];
            for (member, message) in messages.iter().filter(|(member, _)| plan.has_data(*member)) {
                streams[*member] = &message.bytes()[plan.place(call.members.me, index)];
            }
            payload.read(plan.chunk(index), &streams);
            messages.into_iter().for_each(|(_, message)| message.release());
        }
        Ok(awaited)
    }
}
