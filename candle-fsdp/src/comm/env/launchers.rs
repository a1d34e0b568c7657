//! How each launcher (torchrun, mpirun, srun, Kubeflow) tells a process which rank it is.

use std::io::IsTerminal;
use std::net::IpAddr;

use super::rank::{LauncherKind, RankEnv};
use super::settings::{DEFAULT_PORT, TOKEN, check_size};
use super::slurm;
use super::variables::Variables;
use crate::error::{Error, Result};

/// The offset of our port from a `MASTER_PORT` that torchrun's agent holds. It is not 1, as jobs often take
/// consecutive ports.
const PAST_THE_AGENT: u16 = 1000;

impl RankEnv {
    /// `None` if no launcher started this process, or if it is the only task of mpirun or srun,
    /// which leaves it free to start ranks of its own.
    pub fn from_env() -> Result<Option<Self>> {
        Variables { at_a_terminal: std::io::stdin().is_terminal(), ..Variables::OF_THIS_PROCESS }
            .rank_env()
    }
}

impl Variables<'_> {
    /// Launchers nest, and each leaves its variables, so the innermost is tried first.
    pub(super) fn rank_env(&self) -> Result<Option<RankEnv>> {
        let is_pod = self.text("PET_NODE_RANK").is_some() && self.text("LOCAL_RANK").is_none();
        let mut rank_env = match self.size_from("WORLD_SIZE")? {
            _ if is_pod => self.kubeflow()?,
            Some(size) if self.text("RANK").is_some() => self.torchrun(size)?,
            // A batch script may export the size alone, and srun passes it on.
            size => match (self.task()?, size) {
                (Some(rank_env), _) if rank_env.size > 1 => rank_env,
                (_, Some(size @ 2..)) if self.text("SLURM_STEP_NUM_TASKS").is_none() => {
                    self.torchrun(size)?
                }
                _ => return Ok(None),
            },
        };
        let RankEnv { size, local_rank, local_size, .. } = rank_env;
        check_size(local_size)?;
        if local_rank >= local_size || local_size > size {
            return Err(Error::Launch(format!(
                "this cannot be local rank {local_rank} of {local_size} in a job of {size} rank(s)"
            )));
        }
        rank_env.first_host = self.text("MASTER_ADDR").or(rank_env.first_host);
        if let Some(port) = self.number::<u16>("MASTER_PORT")? {
            rank_env.port = match self.text("TORCHELASTIC_USE_AGENT_STORE").as_deref() {
                Some("True") => {
                    port.checked_add(PAST_THE_AGENT).unwrap_or_else(|| port - PAST_THE_AGENT)
                }
                _ => port,
            };
        }
        rank_env.job += &self.joined(&["MASTER_PORT", "SLURM_JOB_ID"]);
        rank_env.token = self.text(TOKEN);
        Ok(Some(rank_env))
    }

    fn torchrun(&self, size: usize) -> Result<RankEnv> {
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
        // The job's name leaves out the count of restarts, in which torchrun's agents can differ.
        let job = self.joined(&["TORCHELASTIC_RUN_ID"]);
        Ok(RankEnv::new(LauncherKind::Torchrun, [rank, size, local_rank, local_size], job))
    }

    /// Kubeflow's `RANK` numbers pods, and its `WORLD_SIZE` counts ranks, so neither is read.
    fn kubeflow(&self) -> Result<RankEnv> {
        let size = self.size_from("PET_NNODES")?.unwrap_or(1);
        let numbers = [self.rank_from("PET_NODE_RANK", "PET_NNODES", size)?, size, 0, 1];
        // The variable may also be a word, such as `auto`.
        let nproc = self.number("PET_NPROC_PER_NODE").unwrap_or_default();
        Ok(RankEnv {
            first_host: self.text("PET_MASTER_ADDR"),
            port: self.number("PET_MASTER_PORT")?.unwrap_or(DEFAULT_PORT),
            ..RankEnv::new(LauncherKind::Kubeflow { nproc }, numbers, String::new())
        })
    }

    /// The shell of `srun --pty` is a task, and what is typed in it inherits its variables.
    fn is_in_a_shell_of_srun(&self) -> bool {
        self.at_a_terminal
            && self.text("SLURM_PTY_PORT").is_some()
            && self.text("SLURM_TASK_PID") != Some(std::process::id().to_string())
    }

    /// This process's place, if it is a task of mpirun or srun.
    fn task(&self) -> Result<Option<RankEnv>> {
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

    fn open_mpi(&self, size: usize) -> Result<RankEnv> {
        let numbers = [
            self.rank_from("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", size)?,
            size,
            self.required("OMPI_COMM_WORLD_LOCAL_RANK")?,
            self.required("OMPI_COMM_WORLD_LOCAL_SIZE")?,
        ];
        let job = self.joined(&["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"]);
        Ok(RankEnv::new(LauncherKind::Mpirun, numbers, job))
    }

    fn mpich(&self, size: usize, local_size: usize) -> Result<RankEnv> {
        let rank = self.rank_from("PMI_RANK", "PMI_SIZE", size)?;
        let numbers = [rank, size, self.required("MPI_LOCALRANKID")?, local_size];
        // MPICH's launcher gives the job no name, but is the parent of every rank of a host.
        let job = match local_size == size && self.text("MASTER_PORT").is_none() {
            true => std::os::unix::process::parent_id().to_string(),
            false => String::new(),
        };
        Ok(RankEnv::new(LauncherKind::Mpirun, numbers, job))
    }

    /// Ranks are numbered host by host, however srun dealt its tasks out.
    fn srun(&self, size: usize) -> Result<RankEnv> {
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
        Ok(RankEnv { first_host, ..RankEnv::new(LauncherKind::Srun, numbers, job) })
    }
}
