//! An abort signal for ranks that share no memory. Rank 0 decides which failure came first and who reports
//! it, and tells the others.

use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::abort::AbortSignal;

/// The most bytes of an encoded note.
pub(super) const MAX_NOTE: u16 = 8000;
/// How long a rank waits for rank 0 to decide before it adopts its own proposal.
const DECISION_TIMEOUT: Duration = Duration::from_secs(2);

/// A proposal on its way to rank 0, or a decision on its way from there.
#[derive(Clone, Debug)]
pub(super) enum Note {
    Failure { rank: usize, cause: String },
    Reporter { rank: usize },
}

impl Note {
    fn encode(&self) -> Vec<u8> {
        let (kind, rank, text) = match self {
            Self::Failure { rank, cause } => (b'F', rank, cause.as_str()),
            Self::Reporter { rank } => (b'R', rank, ""),
        };
        let head = [kind].into_iter().chain((*rank as u32).to_le_bytes());
        head.chain(text.bytes()).take(MAX_NOTE.into()).collect()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (kind, rest) = bytes.split_first()?;
        let (rank, text) = rest.split_first_chunk()?;
        let rank = u32::from_le_bytes(*rank) as usize;
        match kind {
            b'F' => Some(Self::Failure { rank, cause: String::from_utf8_lossy(text).into() }),
            b'R' => Some(Self::Reporter { rank }),
            _ => None,
        }
    }
}

pub(super) trait NoteChannel: Send + Sync {
    /// Sends from rank 0 to every other rank, or from another rank to rank 0. It waits for no answer.
    fn send(&self, note: &[u8]);
}

#[derive(Default)]
struct Decisions {
    failure: Option<(usize, String)>,
    reporter: Option<usize>,
    reported: bool,
    first_is_gone: bool,
}

impl Decisions {
    fn settle(&self, note: &Note) -> bool {
        match note {
            Note::Failure { .. } => self.failure.is_some(),
            Note::Reporter { .. } => self.reporter.is_some(),
        }
    }
}

pub(super) struct Relay<W> {
    rank: usize,
    pub channel: W,
    decisions: Mutex<Decisions>,
    decided: Condvar,
}

impl<W: NoteChannel> Relay<W> {
    pub fn new(rank: usize, channel: W) -> Self {
        Self { rank, channel, decisions: Mutex::default(), decided: Condvar::new() }
    }

    pub fn is_first(&self) -> bool {
        self.rank == 0
    }

    /// Takes a note that has come over the channel.
    pub fn receive(&self, note: Note) {
        self.adopt(&mut self.decisions.lock(), note);
    }

    /// Notes that rank 0 has gone, so no more decisions will come.
    pub fn lose_first(&self) {
        self.decisions.lock().first_is_gone = true;
        self.decided.notify_all();
    }

    fn adopt(&self, decisions: &mut Decisions, note: Note) {
        if decisions.settle(&note) {
            return;
        }
        // The note is sent under the lock, or this rank could see the decision and exit before the others
        // are told.
        if self.is_first() {
            self.channel.send(&note.encode());
        }
        match note {
            Note::Failure { rank, cause } => decisions.failure = Some((rank, cause)),
            Note::Reporter { rank } => decisions.reporter = Some(rank),
        }
        self.decided.notify_all();
    }

    fn propose(&self, note: Note) -> MutexGuard<'_, Decisions> {
        let mut decisions = self.decisions.lock();
        let is_open =
            |decisions: &mut Decisions| !decisions.settle(&note) && !decisions.first_is_gone;
        if !self.is_first() && is_open(&mut decisions) {
            self.channel.send(&note.encode());
            self.decided.wait_while_for(&mut decisions, is_open, DECISION_TIMEOUT);
        }
        self.adopt(&mut decisions, note);
        decisions
    }
}

impl<W: NoteChannel> AbortSignal for Relay<W> {
    fn raise(&self, cause: &str) {
        drop(self.propose(Note::Failure { rank: self.rank, cause: cause.into() }));
    }

    fn raised(&self) -> Option<(usize, String)> {
        self.decisions.lock().failure.clone()
    }

    fn claim_report(&self) -> bool {
        let mut decisions = self.propose(Note::Reporter { rank: self.rank });
        decisions.reporter == Some(self.rank) && !std::mem::replace(&mut decisions.reported, true)
    }
}
