//! The signal by which one rank's failure ends the collectives of every rank.

use crate::error::{Error, Result};

/// Parts a cause from the error that may follow it, in JSON. No message has this character.
const VARIANT_FOLLOWS: char = '\0';

/// The first failure of a job.
pub(crate) struct Failure {
    pub rank: usize,
    pub cause: String,
    /// The error itself, if it is one that means the same on every rank.
    pub error: Option<Error>,
}

/// The first failure of a job, which any thread of any rank can set and see.
pub(crate) trait AbortSignal: Send + Sync {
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
