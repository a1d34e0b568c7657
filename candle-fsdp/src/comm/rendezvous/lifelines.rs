//! The connections after the meeting. They carry the alarm, and one that closes without a goodbye
//! raises it.

use std::io;
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::net::sockopt;

use super::frame;
use crate::comm::environment::Placement;
use crate::comm::relay::{Note, Relay, Wire};
use crate::comm::transport::Alarm;

const GOODBYE: &[u8] = &[];
const WRITE_LIMIT: Duration = Duration::from_secs(2);
/// A host that loses power closes nothing, so the kernel probes it: this often, this many times.
const PROBE_EVERY: Duration = Duration::from_secs(10);
const PROBES: u32 = 5;

/// On rank 0, one to each other rank in order; elsewhere, one to rank 0.
struct Connections {
    streams: Vec<TcpStream>,
    writing: Mutex<()>,
}

impl Wire for Connections {
    fn send(&self, note: &[u8]) {
        let _writing = self.writing.lock();
        for stream in &self.streams {
            // The thread that reads a connection is the one to notice that it broke.
            let _ = frame::write(stream, note);
        }
    }
}

struct Lifelines(Arc<Relay<Connections>>);

pub(super) fn watch(placement: &Placement, streams: Vec<TcpStream>) -> io::Result<Arc<dyn Alarm>> {
    streams.iter().try_for_each(keep_alive)?;
    let connections = Connections { streams, writing: Mutex::default() };
    let relay = Arc::new(Relay::new(placement.rank, connections));
    for at in 0..relay.wire.streams.len() {
        let (relay, placement) = (relay.clone(), placement.clone());
        std::thread::Builder::new()
            .name("lifeline".into())
            .spawn(move || listen(&relay, at, &placement))?;
    }
    Ok(Arc::new(Lifelines(relay)))
}

fn keep_alive(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(None)?;
    stream.set_write_timeout(Some(WRITE_LIMIT))?;
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, PROBE_EVERY)?;
    sockopt::set_tcp_keepintvl(stream, PROBE_EVERY)?;
    Ok(sockopt::set_tcp_keepcnt(stream, PROBES)?)
}

/// Rank 0 goes on relaying after its own goodbye, for as long as its process lasts.
fn listen(relay: &Relay<Connections>, at: usize, placement: &Placement) {
    let (stream, rank) = (&relay.wire.streams[at], placement.rank);
    let peer = if rank == 0 { at + 1 } else { 0 };
    let mut said_goodbye = false;
    while let Ok(bytes) = frame::read(stream) {
        match Note::decode(&bytes) {
            Some(note) => relay.receive(note),
            None if bytes == GOODBYE => said_goodbye = true,
            None => break,
        }
    }
    let _ = stream.shutdown(Shutdown::Both);
    if !said_goodbye {
        if peer == 0 {
            // Nobody is left to choose, so one rank of each host reports.
            let reporter = if placement.local_rank == 0 { rank } else { 1 };
            relay.receive(Note::Reporter { rank: reporter });
        }
        relay.receive(Note::Failure { rank: peer, cause: super::KILLED.into() });
    }
    if peer == 0 {
        relay.lose_first();
    }
}

impl Alarm for Lifelines {
    fn raise(&self, cause: &str) {
        self.0.raise(cause);
    }

    fn raised(&self) -> Option<(usize, String)> {
        self.0.raised()
    }

    fn claim_report(&self) -> bool {
        self.0.claim_report()
    }
}

impl Drop for Lifelines {
    fn drop(&mut self) {
        self.0.wire.send(GOODBYE);
        if !self.0.is_first() {
            // Rank 0 then closes its end, which ends this rank's thread.
            self.0.wire.streams.iter().for_each(|first| drop(first.shutdown(Shutdown::Write)));
        }
    }
}
