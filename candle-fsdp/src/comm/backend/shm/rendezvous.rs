//! How the processes of a job find each other: rank 0 hands out the segment's handles over a Unix socket.
//!
//! The socket is abstract, so it leaves no file. Anyone on the host can connect to such a socket,
//! so both ends ask the kernel who the other is.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use super::SegmentHandles;
use crate::comm::backend::stopwatch::Stopwatch;
use crate::comm::env::RankEnv;
use crate::error::{Error, Result};
use crate::hash::stable_hash;

const RETRY: Duration = Duration::from_millis(5);
/// How long a greeting may take. A rank says who it is as soon as it has connected.
const GREETING_LIMIT: Duration = Duration::from_secs(5);

pub(crate) fn rendezvous(rank_env: &RankEnv, timeout: Duration) -> Result<SegmentHandles> {
    let name = format!("candle-fsdp-{:016x}", stable_hash(rank_env.job.bytes()));
    let meet = if rank_env.rank == 0 { host } else { join };
    SocketAddr::from_abstract_name(name)
        .and_then(|address| meet(&address, rank_env, timeout))
        .map_err(|cause| {
            Error::Launch(format!(
                "rank {} cannot join its job of {}: {cause}",
                rank_env.rank, rank_env.size
            ))
        })
}

fn host(address: &SocketAddr, rank_env: &RankEnv, timeout: Duration) -> io::Result<SegmentHandles> {
    let clients = admit(address, rank_env.size, timeout)?;
    let (handles, write_ends) = SegmentHandles::for_first(rank_env.size)?;
    for (client, own_pipe) in clients.iter().zip(write_ends) {
        for fd in [&handles.memory, &own_pipe].into_iter().chain(&handles.pipes) {
            send_fd(client, fd)?;
        }
    }
    Ok(handles)
}

/// A connection to each other rank, in order.
fn admit(address: &SocketAddr, size: usize, timeout: Duration) -> io::Result<Vec<UnixStream>> {
    let listener = UnixListener::bind_addr(address).map_err(|cause| match cause.kind() {
        io::ErrorKind::AddrInUse => {
            io::Error::other("another job on this host has the same MASTER_PORT")
        }
        _ => cause,
    })?;
    listener.set_nonblocking(true)?;
    let (start, mut clients) = (Stopwatch::start(), (1..size).map(|_| None).collect::<Vec<_>>());
    while clients.iter().any(Option::is_none) {
        let missing = (1..size).filter(|rank| clients[rank - 1].is_none());
        start.warn_if_late(0, missing.clone());
        if start.elapsed() > timeout {
            let missing = Vec::from_iter(missing);
            return Err(io::Error::other(format!(
                "rank(s) {missing:?} did not come within {timeout:?}"
            )));
        }
        let client = match listener.accept() {
            Ok((client, _)) => client,
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                std::thread::sleep(RETRY);
                continue;
            }
            Err(cause) => return Err(cause),
        };
        let Ok([rank, its_size]) = greeting(&client) else { continue };
        match clients.get_mut(rank.wrapping_sub(1)) {
            Some(place @ None) if its_size == size => *place = Some(client),
            _ => {
                return Err(io::Error::other(format!(
                    "an unexpected process claims to be rank {rank} of {its_size}"
                )));
            }
        }
    }
    Ok(clients.into_iter().flatten().collect())
}

fn greeting(mut client: &UnixStream) -> io::Result<[usize; 2]> {
    check_user(client)?;
    client.set_read_timeout(Some(GREETING_LIMIT))?;
    let mut numbers = [0usize; 2];
    client.read_exact(bytemuck::bytes_of_mut(&mut numbers))?;
    Ok(numbers)
}

fn join(address: &SocketAddr, rank_env: &RankEnv, timeout: Duration) -> io::Result<SegmentHandles> {
    let start = Stopwatch::start();
    let mut host = loop {
        match UnixStream::connect_addr(address) {
            Ok(host) => break host,
            Err(_) if start.elapsed() < timeout => {
                start.warn_if_late(rank_env.rank, 0..1);
                std::thread::sleep(RETRY);
            }
            Err(_) => {
                return Err(io::Error::other(format!("rank 0 did not come within {timeout:?}")));
            }
        }
    };
    check_user(&host)?;
    host.write_all(bytemuck::bytes_of(&[rank_env.rank, rank_env.size]))?;
    // Rank 0 gives up first, and it knows which ranks are missing.
    host.set_read_timeout(Some(timeout.saturating_add(GREETING_LIMIT)))?;
    let (memory, own_pipe) = (receive_fd(&host)?, receive_fd(&host)?);
    let pipes = (0..rank_env.size).map(|_| receive_fd(&host)).collect::<io::Result<_>>()?;
    Ok(SegmentHandles { rank: rank_env.rank, memory, pipes, own_pipe })
}

fn check_user(peer: &UnixStream) -> io::Result<()> {
    match rustix::net::sockopt::socket_peercred(peer)?.uid == rustix::process::geteuid() {
        true => Ok(()),
        false => Err(io::Error::other("the job at this MASTER_PORT belongs to another user")),
    }
}

fn send_fd(to: &UnixStream, fd: &OwnedFd) -> io::Result<()> {
    let (mut space, fds) =
        ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [fd.as_fd()]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&fds));
    sendmsg(to, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

fn receive_fd(from: &UnixStream) -> io::Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(from, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let fd = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
        _ => None,
    });
    fd.ok_or_else(|| io::Error::other("rank 0 gave up before every rank had come"))
}
