//! The transport between hosts, over MPI.
//!
//! A call starts with each member sending every other a header that describes it. MPI would hang on
//! ranks that disagree or have left; this way they are named, and so are those that are late. The
//! data follows in [`chunks`], as non-blocking collectives of which a few are under way at once.

mod backoff;
mod chunks;
mod library;
mod session;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use self::backoff::Backoff;
use self::chunks::chunks;
use self::library::{Buffers, Communicator, Operation, Request, Tag};
use self::session::Session;
use super::abort::AbortSignal;
use super::call::{Call, Header, Members};
use super::transport::{Connection, Payload, Transport};
use crate::comm::env::RankEnv;
use crate::error::{Error, Result};
use crate::memory::Place;

pub(crate) const IS_BUILT: bool = true;

/// How many chunks are under way, so that the link is busy while others are packed and unpacked.
const WINDOW: usize = 4;
const HEADER_LEN: usize = size_of::<Header>();
/// The header that a rank sends when it leaves. No call has this header, as a description is UTF-8.
const FAREWELL: Header = [0xff; HEADER_LEN];

pub(crate) fn connect(rank_env: &RankEnv, timeout: Duration) -> Result<Connection> {
    let session = Session::start()?;
    let (world, abort_signal) = (session.library.world, session.abort_signal.clone());
    // Each process would otherwise train a copy of its own.
    if world.size != rank_env.size {
        return Err(Error::Launch(format!(
            "{} ranks were started, but MPI has joined {}; use the mpirun of the MPI that this was \
             built with, or srun with --mpi=pmix",
            rank_env.size, world.size
        )));
    }
    let groups = HashMap::from([((0..world.size).collect(), world)]);
    let transport = Mpi { session, groups, spare: Vec::new(), timeout };
    let world = Members::all(world.rank, world.size);
    Ok(Connection { transport: Box::new(transport), abort_signal, world, place: Place::Cpu })
}

struct Mpi {
    session: Session,
    groups: HashMap<Arc<[usize]>, Communicator>,
    spare: Vec<Buffers>,
    timeout: Duration,
}

impl Transport for Mpi {
    fn exchange(&mut self, call: &Call, payload: &mut dyn Payload) -> Result<()> {
        if call.members.size() == 1 {
            payload.read(0..call.len, &[&[]]);
            return Ok(());
        }
        self.agree(call)?;
        let (group, mut under_way) = (self.communicator(call.members)?, VecDeque::new());
        let mut unsent = chunks(call);
        loop {
            for chunk in unsent.by_ref().take(WINDOW - under_way.len()) {
                let mut buffers = self.spare.pop().unwrap_or_default();
                chunk.pack(payload, &mut buffers);
                let request = self.session.library.start(
                    chunk.operation(),
                    group,
                    chunk.stride(),
                    buffers,
                )?;
                under_way.push_back((chunk, request));
            }
            let Some((chunk, request)) = under_way.pop_front() else { return Ok(()) };
            let mut buffers = self.finish(request, call)?;
            chunk.unpack(&mut buffers, payload);
            self.spare.push(buffers);
        }
    }
}

impl Mpi {
    /// Returns when every member has reached the same call.
    fn agree(&self, call: &Call) -> Result<()> {
        let (own, ranks) = (call.header(), &call.members.ranks);
        let (sends, mut receives) = self.exchange_headers(&own, ranks)?;
        let mut backoff = Backoff::new();
        while !receives.is_empty() {
            for (peer, header) in self.take_arrived(&mut receives)? {
                if header == FAREWELL {
                    let (rank, call) = (ranks[call.members.me], call.description.clone());
                    return Err(Error::PeerGone { rank, peer, call });
                }
                if !call.has_header(&header) {
                    return Err(call.mismatch(peer, &header));
                }
            }
            if !receives.is_empty() {
                self.wait(&mut backoff, call, receives.iter().map(|(peer, _)| *peer))?;
            }
        }
        sends.into_iter().try_for_each(|send| self.finish(send, call).map(drop))
    }

    /// Starts to send `own` to the others of `ranks`, and to receive theirs.
    fn exchange_headers(
        &self,
        own: &Header,
        ranks: &[usize],
    ) -> Result<(Vec<Request>, Vec<Receive>)> {
        let (library, tag) = (&self.session.library, Tag::Header);
        let start =
            |operation, buffers| library.start(operation, library.world, HEADER_LEN, buffers);
        let swap = |&peer: &usize| {
            let receive = start(Operation::Receive { from: peer, tag }, Buffers::default())?;
            Ok((start(Operation::Send { to: peer, tag }, Buffers::sending(own))?, (peer, receive)))
        };
        ranks.iter().filter(|rank| **rank != library.world.rank).map(swap).collect()
    }

    fn take_arrived(&self, receives: &mut Vec<Receive>) -> Result<Vec<(usize, Header)>> {
        let mut arrived = Vec::new();
        for (peer, mut request) in std::mem::take(receives) {
            match self.session.library.poll(&mut request)? {
                Some(mut buffers) => {
                    arrived.push((
                        peer,
                        bytemuck::pod_read_unaligned(buffers.incoming.first(HEADER_LEN)),
                    ));
                }
                None => receives.push((peer, request)),
            }
        }
        Ok(arrived)
    }

    /// The communicator of `members`. Making one blocks, so they must have agreed on a call first.
    fn communicator(&mut self, members: &Members) -> Result<Communicator> {
        if let Some(known) = self.groups.get(&members.ranks) {
            return Ok(*known);
        }
        let made = self.session.library.subgroup(&members.ranks)?;
        self.groups.insert(members.ranks.clone(), made);
        Ok(made)
    }

    fn finish(&self, mut request: Request, call: &Call) -> Result<Buffers> {
        let (mut backoff, own) = (Backoff::new(), self.session.library.world.rank);
        loop {
            if let Some(buffers) = self.session.library.poll(&mut request)? {
                return Ok(buffers);
            }
            self.wait(
                &mut backoff,
                call,
                call.members.ranks.iter().copied().filter(|rank| *rank != own),
            )?;
        }
    }

    fn wait(
        &self,
        backoff: &mut Backoff,
        call: &Call,
        peers: impl Iterator<Item = usize>,
    ) -> Result<()> {
        self.session.abort_signal.check()?;
        if !call.untimed && backoff.waited() > self.timeout {
            let (rank, seconds) = (self.session.library.world.rank, self.timeout.as_secs_f64());
            return Err(Error::Timeout {
                rank,
                peers: peers.collect(),
                seconds,
                call: call.description.clone(),
            });
        }
        backoff.pause();
        Ok(())
    }

    /// Returns when every rank has left. A rank that is at a call instead raises the abort signal.
    fn leave(&self) -> Result<()> {
        self.session.abort_signal.check()?;
        let all: Vec<usize> = (0..self.session.library.world.size).collect();
        let (mut sends, mut receives) = self.exchange_headers(&FAREWELL, &all)?;
        let (mut backoff, mut staying) = (Backoff::new(), all.len() - 1);
        while staying > 0 || !sends.is_empty() {
            self.session.abort_signal.check()?;
            let arrived = self.take_arrived(&mut receives)?;
            staying -= arrived.iter().filter(|(_, header)| *header == FAREWELL).count();
            while let Some(send) = sends.last_mut()
                && self.session.library.poll(send)?.is_some()
            {
                sends.pop();
            }
            backoff.pause();
        }
        Ok(())
    }
}

/// A header that is awaited: the rank that it comes from, and the request.
type Receive = (usize, Request);

impl Drop for Mpi {
    /// A job that has failed is not finalized: that would wait for ranks that may never come.
    fn drop(&mut self) {
        if self.leave().is_ok() {
            self.session.finalize();
        }
    }
}
