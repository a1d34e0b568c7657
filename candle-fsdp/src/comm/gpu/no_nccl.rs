//! `nccl/` in a build without CUDA.

use std::time::Duration;

use crate::comm::Group;
use crate::comm::environment::Placement;
use crate::{Error, Result};

pub(in crate::comm) fn join(_: Option<&Placement>, _: Duration) -> Result<Group> {
    Err(Error::Launch("this build has no CUDA back end; build it with `--features cuda`".into()))
}
