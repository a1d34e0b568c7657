//! A rank's place in its job.

use crate::hash::stable_hash;

/// What started a rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LauncherKind {
    /// torchrun, or our own launcher, which sets the same variables.
    Torchrun,
    Mpirun,
    Srun,
    /// Kubeflow starts one process on each host. That process is to start `nproc` ranks, if Kubeflow sets
    /// it.
    Kubeflow {
        nproc: Option<usize>,
    },
}

/// A rank's place in a job of several processes.
#[derive(Clone)]
pub(crate) struct RankEnv {
    pub rank: usize,
    pub size: usize,
    pub local_rank: usize,
    pub local_size: usize,
    pub launcher: LauncherKind,
    /// A name that tells this job from others.
    pub job: String,
    /// The secret of the job's ranks, if it is not the one in the user's home.
    pub token: Option<String>,
    /// The host of rank 0, if the launcher names it.
    pub first_host: Option<String>,
    /// Where rank 0 listens, if the back end needs it to.
    pub port: u16,
}

impl RankEnv {
    /// The place of a process that no launcher started.
    pub fn alone() -> Self {
        Self::new(LauncherKind::Torchrun, [0, 1, 0, 1], String::new())
    }

    pub(super) fn new(launcher: LauncherKind, numbers: [usize; 4], job: String) -> Self {
        let [rank, size, local_rank, local_size] = numbers;
        // The default port is below those that Linux hands to outgoing connections.
        let port = 20_000 + (stable_hash(job.bytes()) % 9000) as u16;
        Self {
            rank,
            size,
            local_rank,
            local_size,
            launcher,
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
