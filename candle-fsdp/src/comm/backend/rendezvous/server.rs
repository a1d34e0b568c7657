//! Rank 0's side of the rendezvous.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener, TcpStream};
use std::time::Duration;

use super::secret::{self, Challenge, Secret};
use super::{CHALLENGE, GREETING_LIMIT, Greeting, RETRY, WELCOME, answer, refuse};
use crate::comm::backend::stopwatch::Stopwatch;
use crate::comm::env::RankEnv;
use crate::error::some_of;

/// How many connections may be waiting to greet, beyond one for each rank.
const STRANGERS: usize = 64;

/// A connection to each other rank, in order. If that fails, those that came are told why.
pub(super) fn admit(rank_env: &RankEnv, timeout: Duration) -> io::Result<Vec<TcpStream>> {
    if rank_env.size == 1 {
        return Ok(Vec::new());
    }
    let (secret, mut clients) = (Secret::of(rank_env)?, BTreeMap::new());
    gather(&listen(rank_env)?, rank_env.size, &secret, timeout, &mut clients).inspect_err(
        |cause| clients.values().for_each(|(client, _)| refuse(client, &cause.to_string())),
    )?;
    let welcome = |(client, greeting): (TcpStream, Greeting)| {
        answer(&client, WELCOME, &secret.prove(&greeting.welcome()));
        client
    };
    Ok(clients.into_values().map(welcome).collect())
}

pub(super) fn listen(rank_env: &RankEnv) -> io::Result<TcpListener> {
    let (named, port) = (rank_env.first_host.as_deref().map(str::parse::<IpAddr>), rank_env.port);
    let listener = match named {
        _ if rank_env.is_on_one_host() => TcpListener::bind((Ipv4Addr::LOCALHOST, port)),
        Some(Ok(address)) if address.is_loopback() => TcpListener::bind((address, port)),
        Some(Ok(IpAddr::V4(_))) => TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)),
        // Listen on every address, not on the named one: a host often resolves its own name to loopback.
        _ => TcpListener::bind((Ipv6Addr::UNSPECIFIED, port))
            .or_else(|_| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))),
    };
    listener.map_err(|cause| {
        io::Error::other(format!(
            "cannot listen on port {port}: {cause}; choose another MASTER_PORT"
        ))
    })
}

fn gather(
    listener: &TcpListener,
    size: usize,
    secret: &Secret,
    timeout: Duration,
    clients: &mut BTreeMap<usize, (TcpStream, Greeting)>,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let (start, mut callers) = (Stopwatch::start(), VecDeque::new());
    while clients.len() + 1 < size {
        let missing = (1..size).filter(|rank| !clients.contains_key(rank));
        start.warn_if_late(0, missing.clone());
        if start.elapsed() > timeout {
            let missing = some_of(&Vec::from_iter(missing));
            return Err(io::Error::other(format!(
                "rank(s) [{missing}] did not come within {timeout:?}"
            )));
        }
        std::thread::sleep(RETRY);
        while callers.len() < size + STRANGERS {
            let Some(caller) = accept(listener)? else { break };
            let challenge: Challenge = rand::random();
            answer(&caller, CHALLENGE, &challenge);
            callers.push_back((caller, challenge, Stopwatch::start()));
        }
        for (caller, challenge, since) in std::mem::take(&mut callers) {
            match greeting(&caller) {
                Ok(None) if since.elapsed() < GREETING_LIMIT => {
                    callers.push_back((caller, challenge, since))
                }
                Ok(None) | Err(_) => {}
                Ok(Some(greeting))
                    if !secret.accepts(&greeting.claim(&challenge), &greeting.proof) =>
                {
                    refuse(&caller, &secret::mismatch())
                }
                Ok(Some(greeting @ Greeting { rank, size: its_size, .. })) => {
                    let rank = rank as usize;
                    if its_size as usize != size
                        || !(1..size).contains(&rank)
                        || clients.contains_key(&rank)
                    {
                        let complaint =
                            format!("an unexpected process claims to be rank {rank} of {its_size}");
                        refuse(&caller, &complaint);
                        return Err(io::Error::other(complaint));
                    }
                    clients.insert(rank, (caller, greeting));
                }
            }
        }
    }
    Ok(())
}

fn accept(listener: &TcpListener) -> io::Result<Option<TcpStream>> {
    use io::ErrorKind::{ConnectionAborted, WouldBlock};
    match listener.accept() {
        Ok((caller, _)) => caller.set_nonblocking(true).map(|()| Some(caller)),
        Err(cause) if matches!(cause.kind(), WouldBlock | ConnectionAborted) => Ok(None),
        Err(cause) => Err(cause),
    }
}

/// The caller's greeting. It is `None` until all of it has come, so that a silent caller holds up nobody.
fn greeting(mut caller: &TcpStream) -> io::Result<Option<Greeting>> {
    let mut bytes = [0; size_of::<Greeting>()];
    match caller.peek(&mut bytes) {
        Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
        Ok(len) if len == bytes.len() => {
            caller.read_exact(&mut bytes)?;
            caller.set_nonblocking(false)?;
            Ok(Some(bytemuck::pod_read_unaligned(&bytes)))
        }
        Err(cause) if cause.kind() != io::ErrorKind::WouldBlock => Err(cause),
        _ => Ok(None),
    }
}
