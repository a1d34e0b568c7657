//! Measurements of a rank's communication: the bytes that it sent, and when its threads were busy.

mod spans;
mod traffic;

pub use spans::Span;
pub(super) use spans::{Event, Log, Recorder};
pub use traffic::{Collective, Sent, Traffic};
