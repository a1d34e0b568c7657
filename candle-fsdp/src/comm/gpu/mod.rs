//! Ranks that compute on GPUs.

use std::time::Duration;

use super::Group;
use super::environment::Placement;
use crate::{Error, Result};

pub(super) fn join(_: Option<&Placement>, _: Duration) -> Result<Group> {
    Err(Error::Launch("this build has no GPU back end".into()))
}
