//! Stands in for the NCCL back end in a build without CUDA.

use std::sync::Arc;
use std::time::Duration;

use super::rendezvous::ControlSockets;
use super::transport::Connection;
use crate::comm::env::RankEnv;
use crate::error::{Error, Result};

pub(crate) fn connect(
    _: &RankEnv,
    _: Duration,
    _: impl FnOnce() -> Result<Arc<ControlSockets>>,
) -> Result<Connection> {
    Err(Error::Launch("this build has no CUDA back end; build it with `--features cuda`".into()))
}
