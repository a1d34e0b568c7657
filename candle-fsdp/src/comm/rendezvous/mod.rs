//! How the ranks of any number of hosts find each other: each connects to rank 0 over TCP.
//!
//! A rank greets rank 0 with the job's token and its number. When all have come, rank 0 answers,
//! and the connections stay open as the job's alarm. Nothing is encrypted.

mod frame;
mod guest;
mod host;
mod lifelines;
#[cfg(test)]
mod tests;

use std::io;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use super::environment::Placement;
use super::transport::Alarm;
use crate::hash::stable_hash;
use crate::{Error, Result};

/// The cause of a failure that only a closed connection tells of.
pub(super) const KILLED: &str = "it was killed, or its host cannot be reached";

const RETRY: Duration = Duration::from_millis(10);
/// A rank says who it is as soon as it has connected.
const GREETING_LIMIT: Duration = Duration::from_secs(5);
/// The first byte of an answer: rank 0's bytes follow, or the reason why not.
const WELCOME: u8 = b'+';
const REFUSAL: u8 = b'-';

/// Waits for every rank, runs `from_first` on rank 0, and gives each rank its bytes or its error.
///
/// The alarm is also raised by a rank that ends without dropping it.
pub(super) fn meet(
    placement: &Placement,
    timeout: Duration,
    from_first: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<(Vec<u8>, Arc<dyn Alarm>)> {
    let Placement { rank, size, .. } = *placement;
    let cannot_join = |cause: io::Error| {
        Error::Launch(format!("rank {rank} cannot join its job of {size}: {cause}"))
    };
    let (bytes, peers) = if rank == 0 {
        let guests = host::admit(placement, timeout).map_err(cannot_join)?;
        let bytes = from_first().and_then(fits_a_frame);
        for guest in &guests {
            match &bytes {
                Ok(bytes) => answer(guest, WELCOME, bytes),
                Err(error) => refuse(guest, &format!("rank 0 failed: {error}")),
            }
        }
        (bytes?, guests)
    } else {
        let (bytes, first) = guest::join(placement, timeout).map_err(cannot_join)?;
        (bytes, vec![first])
    };
    Ok((bytes, lifelines::watch(placement, peers).map_err(cannot_join)?))
}

fn fits_a_frame(bytes: Vec<u8>) -> Result<Vec<u8>> {
    match bytes.len() {
        ..frame::MAX_LEN => Ok(bytes),
        len => Err(Error::Invalid(format!("{len} bytes are too many to hand out as ranks meet"))),
    }
}

fn answer(guest: &TcpStream, kind: u8, bytes: &[u8]) {
    // A guest that has gone is found out by its lifeline, or is not wanted anyway.
    let _ = frame::write(guest, &[&[kind], &bytes[..bytes.len().min(frame::MAX_LEN - 1)]].concat());
}

fn refuse(guest: &TcpStream, reason: &str) {
    answer(guest, REFUSAL, reason.as_bytes());
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Greeting {
    token: u64,
    rank: u32,
    size: u32,
}

impl Greeting {
    fn of(placement: &Placement) -> Self {
        let token = stable_hash(env!("CARGO_PKG_VERSION").bytes().chain(placement.job.bytes()));
        Self { token, rank: placement.rank as u32, size: placement.size as u32 }
    }
}
