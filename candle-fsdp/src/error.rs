//! The library's errors.

use std::path::PathBuf;

/// What can go wrong outside a model's forward pass, which returns candle's errors as usual.
/// Each of the two converts into the other, so `?` works in both directions.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum Error {
    /// A setting, argument or environment variable cannot be used.
    #[error("{0}")]
    Invalid(String),
    /// The ranks could not be started, or could not find each other.
    #[error("{0}")]
    Launch(String),
    /// Two ranks reached different collectives, or built different models.
    #[error("ranks disagree: rank {rank} is at {ours}, but rank {peer} is at {theirs}")]
    #[non_exhaustive]
    Mismatch { rank: usize, ours: String, peer: usize, theirs: String },
    /// A rank ended while another still needed it.
    #[error("rank {peer} ended while rank {rank} was waiting for it in {call}")]
    #[non_exhaustive]
    PeerGone { rank: usize, peer: usize, call: String },
    /// A rank is alive but did not reach a collective in time.
    #[error(
        "rank {rank} waited {seconds} s for rank(s) {peers:?} in {call}; \
         --timeout or CANDLE_FSDP_TIMEOUT sets this limit"
    )]
    #[non_exhaustive]
    Timeout { rank: usize, peers: Vec<usize>, seconds: f64, call: String },
    /// The job has already failed, first on this rank and for this cause.
    #[error("rank {rank} failed: {cause}")]
    #[non_exhaustive]
    Aborted { rank: usize, cause: String },
    /// A model's files cannot be fetched or understood, or do not fit the model.
    #[error("{0}")]
    Load(String),
    /// State cannot be saved, or a checkpoint is damaged or does not fit the run.
    #[error("{0}")]
    Checkpoint(String),
    /// A file or folder cannot be used.
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    Io { path: PathBuf, cause: std::io::Error },
    /// An error from candle or from a model.
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
}

/// A result with this library's [`Error`].
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Whether `message`, which has crossed between ranks as text, is that of a `PeerGone` for `peer`.
    pub(crate) fn says_peer_gone(message: &str, peer: usize) -> bool {
        message.contains(&format!("rank {peer} ended while rank "))
    }

    pub(crate) fn io(path: impl Into<PathBuf>) -> impl FnOnce(std::io::Error) -> Self {
        |cause| Self::Io { path: path.into(), cause }
    }
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Candle(error) => error,
            other => Self::Wrapped(Box::new(other)),
        }
    }
}

/// Returns a message as a candle error. Unlike `candle_core::bail!`, it appends no backtrace.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err(candle_core::Error::Msg(format!($($message)*)).into())
    };
}
pub(crate) use refuse;

/// The first few `items`, and how many more there are.
pub(crate) fn some_of<T: std::fmt::Display>(items: &[T]) -> String {
    const SHOWN: usize = 12;
    let shown: Vec<String> = items.iter().take(SHOWN).map(T::to_string).collect();
    match items.len().saturating_sub(SHOWN) {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
