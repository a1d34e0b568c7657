//! Stands in for the MPI back end in a build without it.

use std::time::Duration;

use super::Group;
use super::environment::Placement;
use crate::error::{Error, Result};

pub(super) const IS_BUILT: bool = false;

pub(super) fn join(placement: &Placement, _: Duration) -> Result<Group> {
    Err(Error::Launch(format!(
        "only {} of this job's {} ranks are on this host, and this build has no back end for CPU \
         ranks between hosts; build it with `--features mpi`",
        placement.local_size, placement.size
    )))
}
