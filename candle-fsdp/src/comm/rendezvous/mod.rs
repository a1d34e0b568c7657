//! How the ranks of any number of hosts find each other: each connects to rank 0 over TCP.
//!
//! Rank 0 sends each caller a challenge. A rank answers with its number, a challenge of its own, and proof
//! that it knows the job's [`secret`]. When all have come, rank 0 gives its own proof,
//! and the connections stay open, to carry the job's alarm and its small messages. Nothing is encrypted.

mod frame;
mod guest;
mod host;
mod hub;
mod lifelines;
mod secret;
#[cfg(test)]
mod tests;

use std::io;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

pub(super) use self::lifelines::{Lifelines, MAX_GATHERED};
pub(super) use self::secret::new_token;
use self::secret::{Challenge, Proof};
use super::environment::Placement;
use crate::error::{Error, Result};

/// The cause of a failure that only a closed connection tells of.
pub(super) const KILLED: &str = "it was killed, or its host cannot be reached";

const RETRY: Duration = Duration::from_millis(10);
/// A rank says who it is as soon as it has connected.
const GREETING_LIMIT: Duration = Duration::from_secs(5);
/// The first byte of each of rank 0's messages, which go on with a challenge, a proof or a reason.
const CHALLENGE: u8 = b'?';
const WELCOME: u8 = b'+';
const REFUSAL: u8 = b'-';

/// Waits for every rank. The alarm is also raised by a rank that ends without dropping its lifelines.
pub(super) fn meet(placement: &Placement, timeout: Duration) -> Result<Arc<Lifelines>> {
    let connect = || match placement.rank {
        0 => host::admit(placement, timeout),
        _ => guest::join(placement, timeout).map(|first| vec![first]),
    };
    connect().and_then(|peers| lifelines::watch(placement, peers)).map_err(|cause| {
        let Placement { rank, size, .. } = placement;
        Error::Launch(format!("rank {rank} cannot join its job of {size}: {cause}"))
    })
}

/// The places and lifelines of ranks that are threads of this process.
pub(super) fn among_threads(size: usize) -> Result<Vec<(Placement, Arc<Lifelines>)>> {
    let connect = || {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let mut peers = vec![Vec::new()];
        for _ in 1..size {
            peers.push(vec![TcpStream::connect(listener.local_addr()?)?]);
            peers[0].push(listener.accept()?.0);
        }
        let watch = |(rank, peers)| {
            let placement =
                Placement { rank, size, local_rank: rank, local_size: size, ..Placement::alone() };
            lifelines::watch(&placement, peers).map(|lifelines| (placement, lifelines))
        };
        peers.into_iter().enumerate().map(watch).collect::<io::Result<_>>()
    };
    connect().map_err(|cause| Error::Launch(format!("cannot connect {size} threads: {cause}")))
}

fn answer(guest: &TcpStream, kind: u8, bytes: &[u8]) {
    // A guest that has gone is found out by its lifeline, or is not wanted anyway.
    let _ = frame::write(guest, &[&[kind], bytes].concat());
}

fn refuse(guest: &TcpStream, reason: &str) {
    answer(guest, REFUSAL, reason.as_bytes());
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Greeting {
    rank: u32,
    size: u32,
    challenge: Challenge,
    proof: Proof,
}

impl Greeting {
    /// What the proof of a rank is of. The first byte keeps rank 0's proofs from passing for a rank's.
    fn claim(&self, challenge: &[u8]) -> Vec<u8> {
        [&[CHALLENGE], challenge, bytemuck::bytes_of(&Self { proof: [0; 32], ..*self })].concat()
    }

    /// What rank 0's proof is of.
    fn welcome(&self) -> Vec<u8> {
        [&[WELCOME], bytemuck::bytes_of(self)].concat()
    }
}
