//! The settings of a job that reach its ranks as environment variables, with their limits.

use std::time::Duration;

use super::variables::Variables;
use crate::error::{Error, Result};

/// The most ranks on one host.
pub(crate) const MAX_RANKS: usize = 256;

pub(crate) const TIMEOUT: &str = "CANDLE_FSDP_TIMEOUT";

pub(crate) const TOKEN: &str = "CANDLE_FSDP_TOKEN";

pub(crate) const RESTARTS: &str = "TORCHELASTIC_RESTART_COUNT";

pub(crate) const MAX_RESTARTS: &str = "TORCHELASTIC_MAX_RESTARTS";

pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1800);

/// The default `MASTER_PORT`, which is the same as torchrun's.
pub(crate) const DEFAULT_PORT: u16 = 29500;

pub(crate) fn check_size(size: usize) -> Result<()> {
    match size {
        1..=MAX_RANKS => Ok(()),
        _ => Err(Error::Launch(format!("a host runs 1 to {MAX_RANKS} ranks, not {size}"))),
    }
}

/// How long a rank waits for another that is alive.
pub(crate) fn timeout() -> Result<Duration> {
    Variables::OF_THIS_PROCESS.number::<f64>(TIMEOUT)?.map_or(Ok(DEFAULT_TIMEOUT), |seconds| {
        let valid = Duration::try_from_secs_f64(seconds).ok().filter(|limit| !limit.is_zero());
        valid.ok_or_else(|| {
            Error::Invalid(format!("{TIMEOUT} is {seconds}, not a positive number of seconds"))
        })
    })
}

pub(crate) fn check_timeout(timeout: Duration) -> Result<Duration> {
    if timeout.is_zero() {
        Err(Error::Invalid("the timeout must be more than 0 s".into()))
    } else {
        Ok(timeout)
    }
}

pub(crate) fn restarts() -> Result<usize> {
    Ok(Variables::OF_THIS_PROCESS.number(RESTARTS)?.unwrap_or(0))
}

pub(crate) fn max_restarts() -> Result<usize> {
    Ok(Variables::OF_THIS_PROCESS.number(MAX_RESTARTS)?.unwrap_or(0))
}
