//! What a back end must do: move streams of bytes between ranks, and spread the news of a failure.

use std::ops::Range;
use std::time::Duration;

use super::Members;
use crate::error::{Error, Result};
use crate::hash::stable_hash;

/// Chunks, and the parts of a stream, start at multiples of this.
pub(super) const ALIGNMENT: usize = 64;

/// One collective. Every member must describe it alike, or all get an error.
pub(super) struct Call<'a> {
    pub members: &'a Members,
    /// Names the operation, what it is for, and the shapes and dtypes, for people and for comparing.
    pub description: String,
    /// What is compared in its place, if each rank knows more than all do.
    pub compared: Option<String>,
    /// Bytes from one sender to one receiver.
    pub len: usize,
    /// For personal streams that may be shorter than `len`. A transport need not move the rest.
    pub uneven: Option<Uneven>,
    /// Whether each receiver gets a stream of its own.
    pub personal: bool,
    /// The only member that sends, if not all do.
    pub root: Option<usize>,
    /// Whether to wait without a time limit, as for a download.
    pub patient: bool,
}

/// The bytes to and from each member.
pub(super) struct Uneven {
    pub sent: Vec<usize>,
    #[cfg_attr(not(feature = "mpi"), allow(dead_code))]
    pub received: Vec<usize>,
}

/// A call's signature and the start of its description, as ranks exchange them.
pub(super) type Header = [u8; 256];

impl<'a> Call<'a> {
    /// An all-gather.
    pub fn new(members: &'a Members, description: String, len: usize) -> Self {
        Self {
            members,
            description,
            compared: None,
            len,
            uneven: None,
            personal: false,
            root: None,
            patient: false,
        }
    }

    pub fn bytes_sent(&self) -> usize {
        match &self.uneven {
            Some(uneven) => uneven.sent.iter().sum(),
            None if self.root.is_some_and(|root| root != self.members.me) => 0,
            None => (self.members.size() - 1) * self.len,
        }
    }

    /// Equal on two ranks only if they mean the same call.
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

/// The two ends of a collective's streams. Members are numbered within their group.
pub(super) trait Payload {
    /// Fills `out` with the stream to member `to`, from byte `start`.
    fn write(&mut self, to: usize, start: usize, out: &mut [u8]);

    /// Takes `range` of each member's stream. This member's own, and those of members that do not
    /// send, are empty. Ranges come in order.
    fn read(&mut self, range: Range<usize>, streams: &[&[u8]]);

    /// Whether it is the floats of tensors, which a rehearsal does not move.
    fn is_bulk(&self) -> bool {
        true
    }
}

pub(super) trait Transport: Send {
    fn exchange(&mut self, call: &Call, payload: &mut dyn Payload) -> Result<()>;

    /// Itself, if it can also move a GPU's memory.
    fn on_gpu(&mut self) -> Option<&mut super::gpu::GpuTransport> {
        None
    }
}

/// Parts a cause from the error that may follow it, in JSON. No message has this character.
const VARIANT_FOLLOWS: char = '\0';

/// The first failure of a job.
pub(super) struct Failure {
    pub rank: usize,
    pub cause: String,
    /// The error itself, if it is one that means the same on every rank.
    pub error: Option<Error>,
}

/// The first failure of a job, which any thread of any rank can set and see.
pub(super) trait AbortSignal: Send + Sync {
    /// Ends every collective, now and later, on every rank. Only the first cause is kept.
    fn raise(&self, cause: &str);

    /// The rank that raised it first, and what it passed.
    fn raised(&self) -> Option<(usize, String)>;

    /// [`Self::raise`] for an error of ours. One that is about the ranks themselves reaches all as it is.
    fn raise_error(&self, error: &Error) {
        let travels = matches!(
            error,
            Error::Mismatch { .. } | Error::PeerGone { .. } | Error::Timeout { .. }
        );
        match serde_json::to_string(error) {
            Ok(json) if travels => self.raise(&format!("{error}{VARIANT_FOLLOWS}{json}")),
            _ => self.raise(&error.to_string()),
        }
    }

    fn failure(&self) -> Option<Failure> {
        let (rank, note) = self.raised()?;
        let (cause, json) = note.split_once(VARIANT_FOLLOWS).unwrap_or((&note, ""));
        Some(Failure { rank, cause: cause.into(), error: serde_json::from_str(json).ok() })
    }

    fn check(&self) -> Result<()> {
        self.failure().map_or(Ok(()), |Failure { rank, cause, error }| {
            Err(error.unwrap_or(Error::Aborted { rank, cause }))
        })
    }

    /// True for one caller in the whole job: the one that is to tell the user.
    fn claim_report(&self) -> bool;
}
