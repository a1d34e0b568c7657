//! The life of a job's processes: starting them, stopping them, and saying once why they failed.

mod job;
mod launcher;
mod ranks;
mod report;
mod stop;

pub use job::{Job, run};
pub use launcher::Launcher;
pub use stop::StopSignal;

/// The exit status of a rank that stopped because another one failed.
const BYSTANDER: u8 = 75;
