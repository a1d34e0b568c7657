//! What a launcher tells a rank through its environment.

use std::io::IsTerminal;
use std::net::IpAddr;
use std::str::FromStr;
use std::time::Duration;

use super::slurm;
use crate::error::{Error, Result};
use crate::hash::stable_hash;

/// The most ranks on one host.
pub(super) const MAX_RANKS: usize = 256;
pub(super) const TIMEOUT: &str = "CANDLE_FSDP_TIMEOUT";
pub(super) const TOKEN: &str = "CANDLE_FSDP_TOKEN";
pub(super) const RESTARTS: &str = "TORCHELASTIC_RESTART_COUNT";
pub(super) const MAX_RESTARTS: &str = "TORCHELASTIC_MAX_RESTARTS";
pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1800);
/// The same as torchrun's.
pub(super) const DEFAULT_PORT: u16 = 29500;
/// From a `MASTER_PORT` that torchrun's agent holds to ours. Not 1, as jobs often take ports in a row.
const PAST_THE_AGENT: u16 = 1000;

/// What started a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Starter {
    /// Or our own launcher, which sets the same variables.
    Torchrun,
    Mpirun,
    Srun,
    /// It starts one process on each host, which is to start this many ranks, if it says so.
    Kubeflow {
        nproc: Option<usize>,
    },
}

/// A rank's place in a job of several processes.
#[derive(Clone)]
pub(super) struct Placement {
    pub rank: usize,
    pub size: usize,
    pub local_rank: usize,
    pub local_size: usize,
    pub starter: Starter,
    /// Tells this job from others.
    pub job: String,
    /// The secret of its ranks, if that is not the one in the user's home.
    pub token: Option<String>,
    /// The host of rank 0, if the launcher names it.
    pub first_host: Option<String>,
    /// Where rank 0 listens, if the back end needs it to.
    pub port: u16,
}

impl Placement {
    /// `None` if no launcher started this process, or if it is the only task of mpirun or srun,
    /// which leaves it free to start ranks of its own.
    pub fn from_env() -> Result<Option<Self>> {
        Variables { at_a_terminal: std::io::stdin().is_terminal(), ..Variables::OF_THIS_PROCESS }
            .placement()
    }

    /// The place of a process that no launcher started.
    pub fn alone() -> Self {
        Self::new(Starter::Torchrun, [0, 1, 0, 1], String::new())
    }

    fn new(starter: Starter, numbers: [usize; 4], job: String) -> Self {
        let [rank, size, local_rank, local_size] = numbers;
        // Below the ports that Linux hands to outgoing connections.
        let port = 20_000 + (stable_hash(job.bytes()) % 9000) as u16;
        Self {
            rank,
            size,
            local_rank,
            local_size,
            starter,
            job,
            token: None,
            first_host: None,
            port,
        }
    }

    pub fn is_on_one_host(&self) -> bool {
        self.local_size == self.size
    }
}

struct Variables<'a> {
    value_of: &'a dyn Fn(&str) -> Option<String>,
    at_a_terminal: bool,
}

impl Variables<'_> {
    const OF_THIS_PROCESS: Variables<'static> =
        Variables { value_of: &|name| std::env::var(name).ok(), at_a_terminal: false };

    /// Launchers nest, and each leaves its variables, so the innermost is tried first.
    fn placement(&self) -> Result<Option<Placement>> {
        let is_pod = self.text("PET_NODE_RANK").is_some() && self.text("LOCAL_RANK").is_none();
        let mut placement = match self.size_from("WORLD_SIZE")? {
            _ if is_pod => self.kubeflow()?,
            Some(size) if self.text("RANK").is_some() => self.torchrun(size)?,
            // A batch script may export the size alone, and srun passes it on.
            size => match (self.task()?, size) {
                (Some(placement), _) if placement.size > 1 => placement,
                (_, Some(size @ 2..)) if self.text("SLURM_STEP_NUM_TASKS").is_none() => {
                    self.torchrun(size)?
                }
                _ => return Ok(None),
            },
        };
        let Placement { size, local_rank, local_size, .. } = placement;
        check_size(local_size)?;
        if local_rank >= local_size || local_size > size {
            return Err(Error::Launch(format!(
                "this cannot be local rank {local_rank} of {local_size} in a job of {size} rank(s)"
            )));
        }
        placement.first_host = self.text("MASTER_ADDR").or(placement.first_host);
        if let Some(port) = self.number::<u16>("MASTER_PORT")? {
            placement.port = match self.text("TORCHELASTIC_USE_AGENT_STORE").as_deref() {
                Some("True") => {
                    port.checked_add(PAST_THE_AGENT).unwrap_or_else(|| port - PAST_THE_AGENT)
                }
                _ => port,
            };
        }
        placement.job += &self.joined(&["MASTER_PORT", "SLURM_JOB_ID"]);
        placement.token = self.text(TOKEN);
        Ok(Some(placement))
    }

    fn torchrun(&self, size: usize) -> Result<Placement> {
        let rank = self.rank_from("RANK", "WORLD_SIZE", size)?;
        if size > 1 && self.text("MASTER_PORT").is_none() {
            return Err(Error::Launch(
                "MASTER_PORT is not set; it tells this job's ranks from another's".into(),
            ));
        }
        let local_size = self.number("LOCAL_WORLD_SIZE")?;
        // A script under srun or mpirun may export the rank and the size, but not those on the host.
        if let Some(task) = local_size.map_or_else(|| self.task(), |_| Ok(None))?
            && task.size == size
        {
            return Ok(task);
        }
        let is_here = |host: &String| {
            host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
        };
        if let Some(host) = self.text("MASTER_ADDR").filter(|host| !is_here(host))
            && local_size.is_none()
            && size > 1
        {
            return Err(Error::Launch(format!(
                "MASTER_ADDR is {host}, so the job may span hosts, but LOCAL_WORLD_SIZE does not say \
                 how many of its {size} ranks are on this one"
            )));
        }
        let local_size = local_size.unwrap_or(size);
        let local_rank = self.number("LOCAL_RANK")?.unwrap_or(rank % local_size.max(1));
        // Not the count of restarts, in which torchrun's agents can differ.
        let job = self.joined(&["TORCHELASTIC_RUN_ID"]);
        Ok(Placement::new(Starter::Torchrun, [rank, size, local_rank, local_size], job))
    }

    /// Its `RANK` numbers pods, and its `WORLD_SIZE` counts ranks, so neither is read.
    fn kubeflow(&self) -> Result<Placement> {
        let size = self.size_from("PET_NNODES")?.unwrap_or(1);
        let numbers = [self.rank_from("PET_NODE_RANK", "PET_NNODES", size)?, size, 0, 1];
        // It may also be a word, such as `auto`.
        let nproc = self.number("PET_NPROC_PER_NODE").unwrap_or_default();
        Ok(Placement {
            first_host: self.text("PET_MASTER_ADDR"),
            port: self.number("PET_MASTER_PORT")?.unwrap_or(DEFAULT_PORT),
            ..Placement::new(Starter::Kubeflow { nproc }, numbers, String::new())
        })
    }

    /// The shell of `srun --pty` is a task, and what is typed in it inherits its variables.
    fn is_in_a_shell_of_srun(&self) -> bool {
        self.at_a_terminal
            && self.text("SLURM_PTY_PORT").is_some()
            && self.text("SLURM_TASK_PID") != Some(std::process::id().to_string())
    }

    /// A task of mpirun or srun.
    fn task(&self) -> Result<Option<Placement>> {
        if let Some(size) = self.size_from("OMPI_COMM_WORLD_SIZE")? {
            return self.open_mpi(size).map(Some);
        }
        let pmi_size = self.size_from("PMI_SIZE")?;
        if let Some((size, local_size)) = pmi_size.zip(self.number("MPI_LOCALNRANKS")?) {
            return self.mpich(size, local_size).map(Some);
        }
        match (self.size_from("SLURM_STEP_NUM_TASKS")?, pmi_size) {
            _ if self.is_in_a_shell_of_srun() => Ok(None),
            (Some(size @ 2..), _) => self.srun(size).map(Some),
            // Each process would otherwise train a copy of its own.
            (_, Some(size @ 2..)) => Err(Error::Launch(format!(
                "this is one of {size} processes (PMI_SIZE) of an unknown launcher; the known ones \
                 are candle-fsdp-run, torchrun, srun, and the mpirun of Open MPI and of MPICH"
            ))),
            _ => Ok(None),
        }
    }

    fn open_mpi(&self, size: usize) -> Result<Placement> {
        let numbers = [
            self.rank_from("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", size)?,
            size,
            self.required("OMPI_COMM_WORLD_LOCAL_RANK")?,
            self.required("OMPI_COMM_WORLD_LOCAL_SIZE")?,
        ];
        let job = self.joined(&["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"]);
        Ok(Placement::new(Starter::Mpirun, numbers, job))
    }

    fn mpich(&self, size: usize, local_size: usize) -> Result<Placement> {
        let rank = self.rank_from("PMI_RANK", "PMI_SIZE", size)?;
        let numbers = [rank, size, self.required("MPI_LOCALRANKID")?, local_size];
        // Its launcher gives the job no name, but is the parent of every rank of a host.
        let job = match local_size == size && self.text("MASTER_PORT").is_none() {
            true => std::os::unix::process::parent_id().to_string(),
            false => String::new(),
        };
        Ok(Placement::new(Starter::Mpirun, numbers, job))
    }

    /// Ranks are numbered host by host, however srun dealt its tasks out.
    fn srun(&self, size: usize) -> Result<Placement> {
        let counts: String = self.required("SLURM_STEP_TASKS_PER_NODE")?;
        let (node, local_rank): (_, usize) =
            (self.required("SLURM_NODEID")?, self.required("SLURM_LOCALID")?);
        let tasks = slurm::tasks_of(&counts, node).filter(|tasks| tasks.end <= size);
        let tasks = tasks.ok_or_else(|| {
            Error::Launch(format!(
                "SLURM_STEP_TASKS_PER_NODE is {counts:?}, which does not place node {node} among {size} tasks"
            ))
        })?;
        let numbers = [tasks.start.saturating_add(local_rank), size, local_rank, tasks.len()];
        let job = self.joined(&["SLURM_JOB_ID", "SLURM_STEP_ID"]);
        let first_host = self.text("SLURM_STEP_NODELIST").map(|list| slurm::first_host(&list));
        Ok(Placement { first_host, ..Placement::new(Starter::Srun, numbers, job) })
    }

    fn size_from(&self, name: &str) -> Result<Option<usize>> {
        match self.number::<u32>(name)? {
            Some(0) => Err(Error::Launch(format!("{name} is 0, but a job needs a rank"))),
            size => Ok(size.map(|size| size as usize)),
        }
    }

    fn rank_from(&self, name: &str, size_name: &str, size: usize) -> Result<usize> {
        match self.number(name)? {
            Some(rank) if rank < size => Ok(rank),
            Some(rank) => {
                Err(Error::Launch(format!("{name} is {rank}, but {size_name} is only {size}")))
            }
            None => Err(Error::Launch(format!("{size_name} is {size}, but {name} is not set"))),
        }
    }

    fn required<T: FromStr>(&self, name: &str) -> Result<T> {
        self.number(name)?.ok_or_else(|| {
            Error::Launch(format!("this is a task of mpirun or srun, but {name} is not set"))
        })
    }

    fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let parse = |text: String| {
            text.trim().parse().map_err(|_| {
                Error::Invalid(format!("{name} is {text:?}, which is not a valid number"))
            })
        };
        self.text(name).map(parse).transpose()
    }

    fn joined(&self, names: &[&str]) -> String {
        names.iter().map(|name| format!("/{}", self.text(name).unwrap_or_default())).collect()
    }

    fn text(&self, name: &str) -> Option<String> {
        (self.value_of)(name).filter(|text| !text.is_empty())
    }
}

pub(super) fn check_size(size: usize) -> Result<()> {
    match size {
        1..=MAX_RANKS => Ok(()),
        _ => Err(Error::Launch(format!("a host runs 1 to {MAX_RANKS} ranks, not {size}"))),
    }
}

/// How long a rank waits for another that is alive.
pub(super) fn timeout() -> Result<Duration> {
    Variables::OF_THIS_PROCESS.number::<f64>(TIMEOUT)?.map_or(Ok(DEFAULT_TIMEOUT), |seconds| {
        let valid = Duration::try_from_secs_f64(seconds).ok().filter(|limit| !limit.is_zero());
        valid.ok_or_else(|| {
            Error::Invalid(format!("{TIMEOUT} is {seconds}, not a positive number of seconds"))
        })
    })
}

pub(super) fn check_timeout(timeout: Duration) -> Result<Duration> {
    if timeout.is_zero() {
        Err(Error::Invalid("the timeout must be more than 0 s".into()))
    } else {
        Ok(timeout)
    }
}

pub(super) fn restarts() -> Result<usize> {
    Ok(Variables::OF_THIS_PROCESS.number(RESTARTS)?.unwrap_or(0))
}

pub(super) fn max_restarts() -> Result<usize> {
    Ok(Variables::OF_THIS_PROCESS.number(MAX_RESTARTS)?.unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SRUN: &str = "SLURM_STEP_NUM_TASKS=7 SLURM_STEP_TASKS_PER_NODE=2(x2),3 SLURM_NODEID=2 \
        SLURM_LOCALID=1 SLURM_STEP_NODELIST=gpu[07-09] SLURM_JOB_ID=41 SLURM_STEP_ID=0";
    const OPEN_MPI: &str = "OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=3 \
        OMPI_COMM_WORLD_LOCAL_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK=1";
    const MPICH: &str = "PMI_SIZE=6 PMI_RANK=3 MPI_LOCALNRANKS=3 MPI_LOCALRANKID=0";
    const TORCHRUN: &str =
        "WORLD_SIZE=16 RANK=9 LOCAL_WORLD_SIZE=8 LOCAL_RANK=1 MASTER_ADDR=head MASTER_PORT=29500";

    const POD: &str = "WORLD_SIZE=16 RANK=1 MASTER_ADDR=master-0 MASTER_PORT=23456 PET_NNODES=2 \
        PET_NODE_RANK=1 PET_NPROC_PER_NODE=8";
    const PTY: &str = "SLURM_PTY_PORT=1 SLURM_TASK_PID=1 TERMINAL=yes";

    /// Later settings win.
    fn placement(settings: &[&str]) -> Result<Option<Placement>> {
        let value = |name: &str| {
            let mut all = settings.iter().flat_map(|some| some.split_whitespace()).rev();
            all.find_map(|one| Some(one.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
        };
        Variables { value_of: &value, at_a_terminal: value("TERMINAL").is_some() }.placement()
    }

    fn placed(settings: &[&str]) -> Placement {
        placement(settings).unwrap().unwrap()
    }

    #[test]
    fn the_innermost_launcher_places_a_rank() {
        for (settings, starter, numbers) in [
            (&[SRUN, "PMI_SIZE=7"][..], Starter::Srun, [5, 7, 1, 3]),
            (&[SRUN, OPEN_MPI], Starter::Mpirun, [3, 4, 1, 2]),
            (&[SRUN, MPICH], Starter::Mpirun, [3, 6, 0, 3]),
            (&[SRUN, OPEN_MPI, TORCHRUN], Starter::Torchrun, [9, 16, 1, 8]),
            (&[SRUN, "WORLD_SIZE=7"], Starter::Srun, [5, 7, 1, 3]),
            (
                &[SRUN, "WORLD_SIZE=7 RANK=5 MASTER_ADDR=a MASTER_PORT=1"],
                Starter::Srun,
                [5, 7, 1, 3],
            ),
            (&[SRUN, "SLURM_PTY_PORT=1"], Starter::Srun, [5, 7, 1, 3]),
            (
                &[SRUN, PTY, &format!("SLURM_TASK_PID={}", std::process::id())],
                Starter::Srun,
                [5, 7, 1, 3],
            ),
            (&[POD], Starter::Kubeflow { nproc: Some(8) }, [1, 2, 0, 1]),
            (&[POD, "PET_NPROC_PER_NODE=auto"], Starter::Kubeflow { nproc: None }, [1, 2, 0, 1]),
            (&[POD, TORCHRUN], Starter::Torchrun, [9, 16, 1, 8]),
        ] {
            let got = placed(settings);
            assert_eq!(got.starter, starter);
            assert_eq!([got.rank, got.size, got.local_rank, got.local_size], numbers);
        }
        assert!(placement(&[]).unwrap().is_none());
        assert!(placement(&[SRUN, PTY, "PMI_SIZE=7"]).unwrap().is_none());
        assert!(placement(&["SLURM_STEP_NUM_TASKS=1"]).unwrap().is_none());
    }

    #[test]
    fn a_job_has_a_name_and_a_place_to_meet() {
        let (step, next) = (placed(&[SRUN]), placed(&[SRUN, "SLURM_STEP_ID=1"]));
        assert_eq!(step.first_host.as_deref(), Some("gpu07"));
        assert!(step.job != next.job && step.port != next.port);
        assert_eq!(placed(&[SRUN, "CANDLE_FSDP_TOKEN=secret"]).token.unwrap(), "secret");
        for starter in [TORCHRUN, MPICH] {
            assert_ne!(placed(&[starter]).job, placed(&[starter, "SLURM_JOB_ID=7"]).job);
        }
        assert_eq!(
            placed(&[TORCHRUN]).job,
            placed(&[TORCHRUN, "TORCHELASTIC_RESTART_COUNT=1"]).job
        );
        let chosen = placed(&[SRUN, "MASTER_ADDR=gpu07-ib MASTER_PORT=1234"]);
        assert_eq!((chosen.first_host.as_deref(), chosen.port), (Some("gpu07-ib"), 1234));

        let agent = "TORCHELASTIC_USE_AGENT_STORE=True";
        assert_eq!(placed(&[TORCHRUN]).port, 29500);
        assert_eq!(placed(&[TORCHRUN, agent]).port, 30500);
        assert_eq!(placed(&[TORCHRUN, agent, "MASTER_PORT=65000"]).port, 64000);
    }

    #[test]
    fn variables_that_do_not_add_up_are_named() {
        for (settings, message) in [
            (&["WORLD_SIZE=2"][..], "RANK is not set"),
            (&[TORCHRUN, "LOCAL_WORLD_SIZE="], "may span hosts"),
            (&["PMI_SIZE=2"], "unknown launcher"),
            (&[TORCHRUN, "LOCAL_RANK=8"], "local rank 8 of 8"),
            (&[TORCHRUN, "LOCAL_WORLD_SIZE=0"], "not 0"),
            (&[TORCHRUN, "MASTER_PORT=70000"], "MASTER_PORT is \"70000\""),
            (&[OPEN_MPI, "OMPI_COMM_WORLD_LOCAL_SIZE="], "LOCAL_SIZE is not set"),
            (&[SRUN, "SLURM_NODEID=3"], "does not place node 3"),
        ] {
            let error = placement(settings).err().unwrap().to_string();
            assert!(error.contains(message), "{error}");
        }
    }
}
