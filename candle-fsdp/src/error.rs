//! The library's errors.

use std::any::Any;
use std::fmt::Display;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// What can go wrong outside a model's forward pass, which returns candle's errors as usual.
/// Each of the two converts into the other, so `?` works in both directions. The variant
/// survives that, and the way from one rank to another.
#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum Error {
    /// A setting, argument or environment variable cannot be used.
    #[error("{0}")]
    Invalid(String),
    /// Another value of the argument or option `name` would cure it. The `cause` has that name in
    /// backticks, alone or as `name: value`, for [`Error::with_flags`].
    #[error("{cause}")]
    Argument { name: String, cause: String },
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
         the job's timeout or CANDLE_FSDP_TIMEOUT sets this limit"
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
    Io {
        #[serde(serialize_with = "portable::path")]
        path: PathBuf,
        #[serde(with = "portable::io")]
        cause: std::io::Error,
    },
    /// An error from candle or from a model.
    #[error(transparent)]
    Candle(#[serde(with = "portable::candle")] candle_core::Error),
}

/// A result with this library's [`Error`].
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// An [`Error::Argument`].
    pub fn argument(name: &str, cause: impl Into<String>) -> Self {
        Self::Argument { name: name.into(), cause: cause.into() }
    }

    /// The error's message, with a program's flag in the place of the name of an [`Error::Argument`]. That is
    /// `--name`, unless `flags` has a pair of the name and another.
    pub fn with_flags(&self, flags: &[(&str, &str)]) -> String {
        let Self::Argument { name, cause } = self else { return self.to_string() };
        let flag = flags
            .iter()
            .find(|(of, _)| of == name)
            .map_or(format!("--{name}"), |(_, flag)| flag.to_string());
        cause
            .replace(&format!("`{name}`"), &format!("`{flag}`"))
            .replace(&format!("`{name}: "), &format!("`{flag} "))
    }

    pub(crate) fn io(path: impl Into<PathBuf>) -> impl FnOnce(std::io::Error) -> Self {
        |cause| Self::Io { path: path.into(), cause }
    }

    /// Our errors and candle's stay what they are. Any other becomes a `Load` with its text.
    pub(crate) fn of_any<E: Display + 'static>(error: E) -> Self {
        let (text, error): (_, Box<dyn Any>) = (format!("{error:#}"), Box::new(error));
        let of_candle = |error: Box<dyn Any>| match error.downcast::<candle_core::Error>() {
            Ok(error) => Self::from(*error),
            Err(_) => Self::Load(text),
        };
        error.downcast().map_or_else(of_candle, |own| *own)
    }

    /// Rewrites the message of a variant that is a message. The others already say where they arose.
    pub(crate) fn reworded(mut self, reword: impl FnOnce(&str) -> String) -> Self {
        if let Self::Invalid(text)
        | Self::Argument { cause: text, .. }
        | Self::Launch(text)
        | Self::Load(text)
        | Self::Checkpoint(text) = &mut self
        {
            *text = reword(text);
        }
        self
    }

    /// Adds where the error arose to its message, and keeps its variant.
    pub(crate) fn context(self, context: impl Display) -> Self {
        match self {
            Self::Candle(error) => Self::Candle(error.context(format!("{context}:"))),
            own => own.reworded(|text| format!("{context}: {text}")),
        }
    }
}

impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Candle(error) => error,
            // `Io` is the one wrapper of candle's that shows an error as it is and gives it back.
            own => Self::Io(std::io::Error::other(own)),
        }
    }
}

impl From<candle_core::Error> for Error {
    fn from(error: candle_core::Error) -> Self {
        use candle_core::Error::{Context, Io, WithBacktrace};
        match error {
            Io(error) => error.downcast().unwrap_or_else(|other| Self::Candle(Io(other))),
            Context { inner, context } => match Self::from(*inner) {
                Self::Candle(inner) => Self::Candle(Context { inner: inner.into(), context }),
                own => own.context(context),
            },
            WithBacktrace { inner, backtrace } => match Self::from(*inner) {
                Self::Candle(inner) => {
                    Self::Candle(WithBacktrace { inner: inner.into(), backtrace })
                }
                own => own,
            },
            other => Self::Candle(other),
        }
    }
}

/// The parts of an error that serde does not know, as they travel to another rank.
mod portable {
    use serde::Serializer;

    pub fn path<S: Serializer>(path: &std::path::Path, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&path.display())
    }

    pub mod io {
        use std::io::Error;

        use serde::{Deserialize, Deserializer, Serialize, Serializer};

        pub fn serialize<S: Serializer>(error: &Error, to: S) -> Result<S::Ok, S::Error> {
            (error.raw_os_error(), error.to_string()).serialize(to)
        }

        pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<Error, D::Error> {
            let (code, text): (Option<i32>, String) = Deserialize::deserialize(from)?;
            Ok(code.map_or(Error::other(text), Error::from_raw_os_error))
        }
    }

    pub mod candle {
        use candle_core::Error;
        use serde::{Deserialize, Deserializer, Serializer};

        pub fn serialize<S: Serializer>(error: &Error, to: S) -> Result<S::Ok, S::Error> {
            to.collect_str(error)
        }

        pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<Error, D::Error> {
            String::deserialize(from).map(Error::Msg)
        }
    }
}

/// Returns an [`Error::Invalid`], as our error or as candle's.
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::error::Error::Invalid(format!($($message)*)).into())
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
