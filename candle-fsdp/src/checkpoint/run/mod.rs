//! The checkpoints of a run: writing them on every rank, keeping the newest, and resuming.

mod best;
mod checkpoints;
pub(super) mod folder;
mod restore;
mod snapshot;
mod writer;

pub use checkpoints::Checkpoints;
pub use restore::Resumed;
pub(super) use restore::{Restored, restore};
pub(super) use writer::{SaveJob, Writer};
