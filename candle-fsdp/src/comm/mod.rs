//! Ranks and the collectives between them.
//!
//! Each folder builds on those before it: [`env`](mod@env) says which rank this process is, [`profile`]
//! measures, [`backend`] moves bytes, [`collectives`] makes a [`Group`] of that, and [`fsdp`] gathers
//! weights and reduces gradients. [`World`] chooses the back end.

mod backend;
mod collectives;
mod cores;
pub(crate) mod env;
mod fsdp;
mod profile;
mod timeline;
mod world;

pub(crate) use backend::Failure;
pub(crate) use backend::rendezvous::{KILLED, new_token};
pub use collectives::Group;
pub(crate) use collectives::{Offloaded, Pending, PinnedPool, Routes, check_counts};
pub(crate) use cores::threads_per_rank;
pub use fsdp::{CpuOffload, Fp8};
pub(crate) use fsdp::{Gathering, Gradient, Reduction, TransferOptions, Weight};
pub use profile::{Collective, Sent, Span, Traffic};
pub use timeline::Timeline;
pub(crate) use world::as_first_rank;
pub use world::{Hardware, World};
