//! What a launcher tells a rank through its environment.

use std::str::FromStr;
use std::time::Duration;

use crate::{Error, Result};

/// The most ranks on one host.
pub(super) const MAX_RANKS: usize = 256;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1800);

/// A rank's place in a job of several processes.
#[derive(Debug)]
pub(super) struct Placement {
    pub rank: usize,
    pub size: usize,
    /// Tells this job from the others on the host.
    pub job: String,
}

impl Placement {
    /// `None` if no launcher started this process.
    pub fn from_env() -> Result<Option<Self>> {
        let (rank, size) = match (variable::<usize>("RANK")?, variable::<usize>("WORLD_SIZE")?) {
            (Some(rank), Some(size)) => (rank, size),
            (_, Some(size)) if size > 1 => {
                return Err(Error::Launch(format!("WORLD_SIZE is {size}, but RANK is not set")));
            }
            _ => return refuse_other_launchers().map(|()| None),
        };
        check_size(size)?;
        if rank >= size {
            return Err(Error::Launch(format!("RANK is {rank}, but WORLD_SIZE is only {size}")));
        }
        if let Some(local) = variable::<usize>("LOCAL_WORLD_SIZE")?.filter(|local| *local != size) {
            return Err(Error::Launch(format!(
                "only {local} of this job's {size} ranks are on this host, and this build has no back end between hosts"
            )));
        }
        let [port, run] = ["MASTER_PORT", "TORCHELASTIC_RUN_ID"]
            .map(|name| std::env::var(name).unwrap_or_default());
        if size > 1 && port.is_empty() {
            return Err(Error::Launch(
                "MASTER_PORT is not set; it tells this job's ranks from another's".into(),
            ));
        }
        Ok(Some(Self { rank, size, job: format!("{port}/{run}") }))
    }
}

/// Under these, each process would otherwise train a copy of its own.
fn refuse_other_launchers() -> Result<()> {
    for name in ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"] {
        if let Some(size) = variable::<usize>(name)?.filter(|size| *size > 1) {
            return Err(Error::Launch(format!(
                "this is one of {size} processes ({name}), but this build cannot join those of mpirun or srun; \
                 start one process, with --nproc or candle-fsdp-run"
            )));
        }
    }
    Ok(())
}

pub(super) fn check_size(size: usize) -> Result<()> {
    match size {
        1..=MAX_RANKS => Ok(()),
        _ => Err(Error::Launch(format!("a host runs 1 to {MAX_RANKS} ranks, not {size}"))),
    }
}

/// How long a rank waits for another that is alive.
pub(super) fn timeout() -> Result<Duration> {
    const NAME: &str = "CANDLE_FSDP_TIMEOUT";
    variable::<f64>(NAME)?.map_or(Ok(DEFAULT_TIMEOUT), |seconds| {
        let valid = Duration::try_from_secs_f64(seconds).ok().filter(|limit| !limit.is_zero());
        valid.ok_or_else(|| {
            Error::Invalid(format!("{NAME} is {seconds}, not a positive number of seconds"))
        })
    })
}

/// A rank's share of the cores.
pub(super) fn threads_per_rank(ranks: usize) -> usize {
    (std::thread::available_parallelism().map_or(1, usize::from) / ranks).max(1)
}

fn variable<T: FromStr>(name: &str) -> Result<Option<T>> {
    let Some(text) = std::env::var(name).ok().filter(|text| !text.is_empty()) else {
        return Ok(None);
    };
    text.trim()
        .parse()
        .map(Some)
        .map_err(|_| Error::Invalid(format!("{name} is {text:?}, which is not a valid number")))
}
