//! The description of one collective: who takes part, and who sends how much to whom.

use std::sync::Arc;
use std::time::Duration;

use crate::error::Error;
use crate::hash::stable_hash;

/// The world ranks of a group, in order, and this rank's place among them.
#[derive(Clone, Debug)]
pub(crate) struct Members {
    pub ranks: Arc<[usize]>,
    pub me: usize,
}

impl Members {
    /// All `size` ranks of a job, as rank `me` sees them.
    pub fn all(me: usize, size: usize) -> Self {
        Self { ranks: (0..size).collect(), me }
    }

    pub fn size(&self) -> usize {
        self.ranks.len()
    }
}

/// Who sends what to whom, in a collective on bytes. The fields mean what those of [`Call`] do.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Route {
    pub per_receiver: bool,
    pub root: Option<usize>,
    pub untimed: bool,
}

/// One collective. Every member must describe it alike, or all get an error.
pub(crate) struct Call<'a> {
    pub members: &'a Members,
    /// Names the operation, its purpose, and its shapes and dtypes. Ranks compare it, and errors quote it.
    pub description: String,
    /// What ranks compare in place of `description`, if that has details in which they may differ.
    pub compared: Option<String>,
    /// Bytes from one sender to one receiver.
    pub len: usize,
    /// The true lengths of per-receiver streams that may be shorter than `len`. A transport need not move
    /// the rest.
    pub uneven: Option<Uneven>,
    /// Whether each receiver gets a stream of its own.
    pub per_receiver: bool,
    /// The only member that sends, if not all do.
    pub root: Option<usize>,
    /// Whether to wait without a time limit, as for a download.
    pub untimed: bool,
}

/// The bytes that this member sends to each member, and receives from each.
pub(crate) struct Uneven {
    pub sent: Vec<usize>,
    #[cfg_attr(not(feature = "mpi"), allow(dead_code))]
    pub received: Vec<usize>,
}

/// A call's signature and the start of its description, as ranks exchange them.
pub(crate) type Header = [u8; 256];

impl<'a> Call<'a> {
    /// An all-gather of `len` bytes from each member. Set the other fields for other collectives.
    pub fn new(members: &'a Members, description: String, len: usize) -> Self {
        Self {
            members,
            description,
            compared: None,
            len,
            uneven: None,
            per_receiver: false,
            root: None,
            untimed: false,
        }
    }

    pub fn bytes_sent(&self) -> usize {
        match &self.uneven {
            Some(uneven) => uneven.sent.iter().sum(),
            None if self.root.is_some_and(|root| root != self.members.me) => 0,
            None => (self.members.size() - 1) * self.len,
        }
    }

    /// A hash of the call, which is equal on two ranks only if they mean the same call.
    pub fn signature(&self) -> u64 {
        let numbers =
            self.members.ranks.iter().chain([&self.len]).flat_map(|number| number.to_le_bytes());
        stable_hash(self.compared.as_ref().unwrap_or(&self.description).bytes().chain(numbers))
    }

    pub fn header(&self) -> Header {
        let mut bytes = self.signature().to_le_bytes().into_iter().chain(self.description.bytes());
        std::array::from_fn(|_| bytes.next().unwrap_or(0))
    }

    #[cfg_attr(not(feature = "mpi"), allow(dead_code))]
    pub fn has_header(&self, header: &Header) -> bool {
        header.starts_with(&self.signature().to_le_bytes())
    }

    /// The error for a `peer` that is at the call with this header.
    pub fn mismatch(&self, peer: usize, header: &Header) -> Error {
        let theirs =
            String::from_utf8_lossy(&header[size_of::<u64>()..]).trim_end_matches('\0').into();
        let rank = self.members.ranks[self.members.me];
        Error::Mismatch { rank, ours: self.description.clone(), peer, theirs }
    }

    /// The error for a wait in which it is not known which of the others is late.
    pub fn timed_out(&self, timeout: Duration) -> Error {
        let rank = self.members.ranks[self.members.me];
        let peers = self.members.ranks.iter().copied().filter(|peer| *peer != rank).collect();
        Error::Timeout {
            rank,
            peers,
            seconds: timeout.as_secs_f64(),
            call: self.description.clone(),
        }
    }
}
