//! The connections to rank 0, after the rendezvous. They carry the abort signal and small all-gathers. A
//! connection that closes without a goodbye raises the abort signal.

use std::io;
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::net::sockopt;

use super::frame;
use super::hub::{Answer, Arrival, CALL, GATHERED, Hub, MISMATCH};
use crate::comm::backend::abort::AbortSignal;
use crate::comm::backend::call::Call;
use crate::comm::backend::relay::{Note, NoteChannel, Relay};
use crate::comm::backend::stopwatch::Stopwatch;
use crate::comm::env::RankEnv;
use crate::error::Result;

/// The most bytes that the members of an all-gather may send between them.
pub(crate) const MAX_GATHERED: usize = 2 << 20;
/// How often a waiting rank looks at the abort signal.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
const GOODBYE: &[u8] = &[];
const WRITE_LIMIT: Duration = Duration::from_secs(2);
/// A host that loses power closes nothing, so the kernel probes it: this often, this many times.
const PROBE_EVERY: Duration = Duration::from_secs(10);
const PROBES: u32 = 5;

struct Connections {
    /// Rank 0 has a stream to each other rank, in order, and the others have one to rank 0. A writer holds
    /// the stream's lock.
    streams: Vec<(TcpStream, Mutex<()>)>,
    /// The calls that ranks are waiting in. Only rank 0's hub is used.
    hub: Mutex<Hub>,
    /// Where the answer to this rank's own call goes.
    answers: Sender<Answer>,
}

impl Connections {
    fn write(&self, at: usize, message: &[u8]) {
        let (stream, writing) = &self.streams[at];
        let _writing = writing.lock();
        // Half a message spoils the rest. The thread that reads the connection then finds it closed.
        if frame::write(stream, message).is_err() {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }

    /// Handles a message from `peer` that belongs to an all-gather. Returns `None` for any other message.
    fn receive(&self, peer: usize, message: &[u8]) -> Option<()> {
        match *message.first()? {
            CALL => {
                let mut due = self.hub.lock().arrive(peer, Arrival::decode(message)?);
                // Rank 0 comes last, since its process may end as soon as it has its answer.
                due.sort_by_key(|(rank, _)| *rank == 0);
                for (rank, answer) in due {
                    match rank {
                        0 => self.receive(0, &answer)?,
                        _ => self.write(rank - 1, &answer),
                    }
                }
            }
            GATHERED | MISMATCH => drop(self.answers.send(Answer::decode(message)?)),
            _ => return None,
        }
        Some(())
    }
}

impl NoteChannel for Connections {
    fn send(&self, note: &[u8]) {
        (0..self.streams.len()).for_each(|at| self.write(at, note));
    }
}

/// A rank's sockets after the rendezvous, which are also its abort signal.
pub(crate) struct ControlSockets(Arc<Relay<Connections>>, Mutex<Receiver<Answer>>);

pub(super) fn watch(
    rank_env: &RankEnv,
    streams: Vec<TcpStream>,
) -> io::Result<Arc<ControlSockets>> {
    streams.iter().try_for_each(keep_alive)?;
    let streams = streams.into_iter().map(|stream| (stream, Mutex::default())).collect();
    let (answers, answered) = channel();
    let connections = Connections { streams, hub: Mutex::default(), answers };
    let relay = Arc::new(Relay::new(rank_env.rank, connections));
    for at in 0..relay.channel.streams.len() {
        let (relay, rank_env) = (relay.clone(), rank_env.clone());
        std::thread::Builder::new()
            .name("lifeline".into())
            .spawn(move || listen(&relay, at, &rank_env))?;
    }
    Ok(Arc::new(ControlSockets(relay, Mutex::new(answered))))
}

impl ControlSockets {
    /// Each member's bytes, once all are at this call. After an error it must not be called again.
    pub fn all_gather(&self, call: &Call, own: &[u8], timeout: Duration) -> Result<Vec<Vec<u8>>> {
        if call.members.size() == 1 {
            return Ok(vec![own.into()]);
        }
        let (answers, message, start) =
            (self.1.lock(), Arrival::encode(call, own), Stopwatch::start());
        match self.0.is_first() {
            true => drop(self.0.channel.receive(0, &message)),
            false => self.0.channel.send(&message),
        }
        loop {
            match answers.recv_timeout(POLL_INTERVAL) {
                Ok(Answer::Gathered(all)) => return Ok(all),
                Ok(Answer::Mismatch(peer, header)) => return Err(call.mismatch(peer, &header)),
                Err(_) if !call.untimed && start.elapsed() > timeout => {
                    return Err(call.timed_out(timeout));
                }
                Err(_) => self.check()?,
            }
        }
    }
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

/// Reads one connection until it closes. Rank 0 goes on relaying after its own goodbye, for as long as its
/// process lasts.
fn listen(relay: &Relay<Connections>, at: usize, rank_env: &RankEnv) {
    let (stream, rank) = (&relay.channel.streams[at].0, rank_env.rank);
    let peer = if rank == 0 { at + 1 } else { 0 };
    let mut said_goodbye = false;
    while let Ok(bytes) = frame::read(stream) {
        match Note::decode(&bytes) {
            Some(note) => relay.receive(note),
            None if bytes == GOODBYE => said_goodbye = true,
            None if relay.channel.receive(peer, &bytes).is_some() => {}
            None => break,
        }
    }
    let _ = stream.shutdown(Shutdown::Both);
    if !said_goodbye {
        if peer == 0 {
            // Rank 0 cannot choose a reporter any more, so one rank of each host reports.
            let reporter = if rank_env.local_rank == 0 { rank } else { 1 };
            relay.receive(Note::Reporter { rank: reporter });
        }
        relay.receive(Note::Failure { rank: peer, cause: super::KILLED.into() });
    }
    if peer == 0 {
        relay.lose_first();
    }
}

impl AbortSignal for ControlSockets {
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

impl Drop for ControlSockets {
    fn drop(&mut self) {
        self.0.channel.send(GOODBYE);
        if !self.0.is_first() {
            // Rank 0 then closes its end, which ends this rank's thread.
            self.0
                .channel
                .streams
                .iter()
                .for_each(|(first, _)| drop(first.shutdown(Shutdown::Write)));
        }
    }
}
