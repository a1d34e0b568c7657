//! Stands in for the MPI back end in a build without it.

use std::time::Duration;

use super::transport::Connection;
use crate::comm::env::RankEnv;
use crate::error::{Error, Result};

pub(crate) const IS_BUILT: bool = false;

pub(crate) fn connect(rank_env: &RankEnv, _: Duration) -> Result<Connection> {
    Err(Error::Launch(format!(
        "only {} of this job's {} ranks are on this host, and this build has no back end for CPU \
         ranks between hosts; build it with `--features mpi`",
        rank_env.local_size, rank_env.size
    )))
}
