//! How the ranks of any number of hosts find each other: each connects to rank 0 over TCP.
//!
//! Rank 0 sends each caller a challenge. A rank answers with its number, a challenge of its own, and proof
//! that it knows the job's [`secret`]. When all have come, rank 0 gives its own proof, and the connections
//! stay open, to carry the job's abort signal and its small messages. Nothing is encrypted.

mod client;
mod frame;
mod hub;
mod secret;
mod server;
mod sockets;
#[cfg(test)]
mod tests;

use std::io;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use self::secret::{Challenge, Proof};
use crate::comm::env::RankEnv;
use crate::error::{Error, Result};

pub(crate) use self::secret::new_token;
pub(crate) use self::sockets::{ControlSockets, MAX_GATHERED};

/// The cause of a failure that shows only as a closed connection.
pub(crate) const KILLED: &str = "it was killed, or its host cannot be reached";

const RETRY: Duration = Duration::from_millis(10);
/// How long a greeting may take. A rank says who it is as soon as it has connected.
const GREETING_LIMIT: Duration = Duration::from_secs(5);
/// The first byte of each of rank 0's messages, which go on with a challenge, a proof or a reason.
const CHALLENGE: u8 = b'?';
const WELCOME: u8 = b'+';
const REFUSAL: u8 = b'-';

/// Waits for every rank. From then on, a rank that ends without dropping its sockets raises the abort
/// signal.
pub(crate) fn meet(rank_env: &RankEnv, timeout: Duration) -> Result<Arc<ControlSockets>> {
    let connect = || match rank_env.rank {
        0 => server::admit(rank_env, timeout),
        _ => client::join(rank_env, timeout).map(|first| vec![first]),
    };
    connect().and_then(|peers| sockets::watch(rank_env, peers)).map_err(|cause| {
        let RankEnv { rank, size, .. } = rank_env;
        Error::Launch(format!("rank {rank} cannot join its job of {size}: {cause}"))
    })
}

/// The environment and the sockets of each of `size` ranks that are threads of this process.
pub(crate) fn among_threads(size: usize) -> Result<Vec<(RankEnv, Arc<ControlSockets>)>> {
    let connect = || {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let mut peers = vec![Vec::new()];
        for _ in 1..size {
            peers.push(vec![TcpStream::connect(listener.local_addr()?)?]);
            peers[0].push(listener.accept()?.0);
        }
        let watch = |(rank, peers)| {
            let rank_env =
                RankEnv { rank, size, local_rank: rank, local_size: size, ..RankEnv::alone() };
            sockets::watch(&rank_env, peers).map(|sockets| (rank_env, sockets))
        };
        peers.into_iter().enumerate().map(watch).collect::<io::Result<_>>()
    };
    connect().map_err(|cause| Error::Launch(format!("cannot connect {size} threads: {cause}")))
}

fn answer(client: &TcpStream, kind: u8, bytes: &[u8]) {
    // A client that has gone is found out when its socket is next read, or is not wanted anyway.
    let _ = frame::write(client, &[&[kind], bytes].concat());
}

fn refuse(client: &TcpStream, reason: &str) {
    answer(client, REFUSAL, reason.as_bytes());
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
    /// The message that a rank signs. The first byte keeps rank 0's proofs from passing for a rank's.
    fn claim(&self, challenge: &[u8]) -> Vec<u8> {
        [&[CHALLENGE], challenge, bytemuck::bytes_of(&Self { proof: [0; 32], ..*self })].concat()
    }

    /// The message that rank 0 signs.
    fn welcome(&self) -> Vec<u8> {
        [&[WELCOME], bytemuck::bytes_of(self)].concat()
    }
}
