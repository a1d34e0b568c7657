//! The side of the rendezvous of every rank but rank 0.

use std::io::{self, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use super::secret::{self, Secret};
use super::{CHALLENGE, GREETING_LIMIT, Greeting, REFUSAL, RETRY, WELCOME, frame};
use crate::comm::backend::stopwatch::Stopwatch;
use crate::comm::env::RankEnv;

const SLOWEST_RETRY: Duration = Duration::from_millis(200);

/// Connects to rank 0, and returns once all ranks have.
pub(super) fn join(rank_env: &RankEnv, timeout: Duration) -> io::Result<TcpStream> {
    let host = match &rank_env.first_host {
        _ if rank_env.is_on_one_host() => "127.0.0.1",
        Some(host) => host,
        None => {
            return Err(io::Error::other(
                "MASTER_ADDR is not set; on several hosts it must name the host of rank 0",
            ));
        }
    };
    let (secret, port) = (Secret::of(rank_env)?, rank_env.port);
    // An attempt to connect can block, which a stopwatch would take for a suspension.
    let (start, waited) = (Instant::now(), Stopwatch::start());
    let mut first = loop {
        match connect(host, port, timeout.min(GREETING_LIMIT)) {
            Ok(first) => break first,
            Err(_) if start.elapsed() < timeout => {
                waited.warn_if_late(rank_env.rank, 0..1);
                std::thread::sleep((start.elapsed() / 8).clamp(RETRY, SLOWEST_RETRY));
            }
            Err(cause) => {
                return Err(io::Error::other(format!(
                    "rank 0 did not come to port {port} of {host} within {timeout:?}: {cause}"
                )));
            }
        }
    };
    // Rank 0 gives up first, and it knows which ranks are missing.
    first.set_read_timeout(Some(timeout.saturating_add(GREETING_LIMIT)))?;
    let no_answer = |cause: &dyn std::fmt::Display| {
        io::Error::other(format!("no answer of rank 0 came from port {port} of {host}: {cause}"))
    };
    let foreign = "another program listens there";
    let message = frame::read(&first).map_err(|cause| no_answer(&cause))?;
    let Some((&CHALLENGE, challenge)) = message.split_first() else {
        return Err(no_answer(&foreign));
    };
    let (rank, size) = (rank_env.rank as u32, rank_env.size as u32);
    let mut greeting = Greeting { rank, size, challenge: rand::random(), proof: [0; 32] };
    greeting.proof = secret.prove(&greeting.claim(challenge));
    let answer = first
        .write_all(bytemuck::bytes_of(&greeting))
        .and_then(|()| frame::read(&first))
        .map_err(|cause| no_answer(&cause))?;
    match answer.split_first() {
        Some((&WELCOME, proof)) if secret.accepts(&greeting.welcome(), proof) => Ok(first),
        Some((&WELCOME, _)) => Err(io::Error::other(secret::mismatch())),
        Some((&REFUSAL, reason)) => Err(io::Error::other(String::from_utf8_lossy(reason))),
        _ => Err(no_answer(&foreign)),
    }
}

/// The name is looked up each time: a scheduler may publish it only once that host is up.
fn connect(host: &str, port: u16, limit: Duration) -> io::Result<TcpStream> {
    let mut failure = io::Error::from(io::ErrorKind::ConnectionRefused);
    for address in (host, port).to_socket_addrs()? {
        match TcpStream::connect_timeout(&address, limit) {
            // TCP lets a socket reach itself, at a local port that nobody listens on yet.
            Ok(stream) if stream.local_addr()? == address => {}
            Ok(stream) => return Ok(stream),
            Err(cause) => failure = cause,
        }
    }
    Err(failure)
}
