//! `nccl/` in a build without CUDA.

use std::sync::Arc;
use std::time::Duration;

use crate::comm::Group;
use crate::comm::environment::Placement;
use crate::comm::rendezvous::Lifelines;
use crate::error::{Error, Result};

pub(in crate::comm) fn join(
    _: &Placement,
    _: Duration,
    _: impl FnOnce() -> Result<Arc<Lifelines>>,
) -> Result<Group> {
    Err(Error::Launch("this build has no CUDA back end; build it with `--features cuda`".into()))
}
