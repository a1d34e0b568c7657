//! The signal by which one rank's failure ends the collectives of every rank.

use crate::error::{Error, Result};

/// Separates a cause from the error that may follow it as JSON. No message has this character.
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

    /// The rank that raised the signal first, and the cause that it passed.
    fn raised(&self) -> Option<(usize, String)>;

    /// [`Self::raise`] for one of our errors. A mismatch, a lost peer or a timeout keeps its variant on
    /// every rank.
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

    /// Returns true for just one caller in the whole job, which must then tell the user.
    fn claim_report(&self) -> bool;
}
