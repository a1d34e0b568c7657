//! All the ranks of a job.

use std::sync::Arc;
use std::time::Duration;

use candle_fsdp_kernels::gpu::Idle;

use super::backend::rendezvous::{self, ControlSockets};
use super::backend::shm::{self, SegmentHandles};
use super::backend::{fake, mpi, nccl};
use super::collectives::Group;
use super::cores;
use super::env::{self, LauncherKind, RankEnv};
use crate::error::{Error, Result};
use crate::memory::emulate;

/// What ranks compute on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Hardware {
    /// Each rank has a share of its host's cores.
    #[default]
    Cpu,
    /// Each rank has the GPU of its local rank, and they talk through NCCL. It needs the `cuda` feature.
    Cuda,
}

/// All the ranks of a job, as one of them sees it. It dereferences to their [`Group`].
#[derive(Clone, Debug)]
pub struct World(Group);

impl World {
    /// Joins the ranks that `candle-fsdp-run`, `torchrun`, `mpirun` or `srun` started beside this
    /// process, or is the only rank if nothing launched it.
    ///
    /// Unless `RAYON_NUM_THREADS` is set, the ranks of a host share its cores equally.
    pub fn from_env() -> Result<Self> {
        Self::on(Hardware::Cpu)
    }

    /// [`from_env`](Self::from_env), for ranks that compute on `hardware`.
    pub fn on(hardware: Hardware) -> Result<Self> {
        Self::with_timeout(hardware, env::timeout()?)
    }

    /// [`on`](Self::on), where a rank waits at most this long for another that is alive, in place of the
    /// seconds in `CANDLE_FSDP_TIMEOUT` or else half an hour. A wait in [`Group::share`] has no limit.
    pub fn with_timeout(hardware: Hardware, timeout: Duration) -> Result<Self> {
        Ok(Self::join_job(hardware, timeout)?.timed(timeout))
    }

    fn timed(mut self, timeout: Duration) -> Self {
        self.0.timeout = timeout;
        self
    }

    fn join_job(hardware: Hardware, timeout: Duration) -> Result<Self> {
        let (rank_env, timeout) = (RankEnv::from_env()?, env::check_timeout(timeout)?);
        if let Some(RankEnv {
            launcher: LauncherKind::Kubeflow { nproc: Some(nproc @ 2..) }, ..
        }) = rank_env
        {
            return Err(Error::Launch(format!(
                "PET_NPROC_PER_NODE asks for {nproc} ranks on this host; start them with candle-fsdp-run"
            )));
        }
        candle_fsdp_kernels::cpu::Isa::from_env().map_err(Error::Invalid)?;
        let world = match (hardware, &rank_env) {
            (Hardware::Cuda, _) => {
                let rank_env = rank_env.clone().unwrap_or_else(RankEnv::alone);
                Self::join_gpus(&rank_env, timeout, || rendezvous::meet(&rank_env, timeout))?
            }
            (_, Some(rank_env)) => Self::join_cpus(rank_env, timeout)?,
            (_, None) => Self::single()?,
        };
        // GPU ranks compute on the host too: they read data there, and take the steps of offloaded shards.
        rank_env.iter().try_for_each(|rank_env| cores::take_share(&world, rank_env))?;
        Ok(world)
    }

    fn join_cpus(rank_env: &RankEnv, timeout: Duration) -> Result<Self> {
        Ok(match (rank_env.launcher, rank_env.is_on_one_host()) {
            (LauncherKind::Mpirun, true) if mpi::IS_BUILT => {
                Self(Group::new(mpi::connect(rank_env, timeout)?)?)
            }
            (_, true) => Self::over_shared_memory(shm::rendezvous(rank_env, timeout)?, timeout)?,
            (LauncherKind::Mpirun | LauncherKind::Srun, false) => {
                Self(Group::new(mpi::connect(rank_env, timeout)?)?)
            }
            (LauncherKind::Torchrun | LauncherKind::Kubeflow { .. }, false) => {
                return Err(Error::Launch(format!(
                    "only {} of this job's {} ranks are on this host; between hosts, CPU ranks need a \
                     build with the `mpi` feature, started by mpirun or srun",
                    rank_env.local_size, rank_env.size
                )));
            }
        })
    }

    fn join_gpus(
        rank_env: &RankEnv,
        timeout: Duration,
        meet: impl FnOnce() -> Result<Arc<ControlSockets>>,
    ) -> Result<Self> {
        let connection = nccl::connect(rank_env, timeout, meet)?;
        let abort_signal = connection.abort_signal.clone();
        Group::new(connection)
            .and_then(|group| group.connect_gpus().map(|()| Self(group)))
            .inspect_err(|error| abort_signal.raise_error(error))
    }

    fn over_shared_memory(handles: SegmentHandles, timeout: Duration) -> Result<Self> {
        Ok(Self(Group::new(shm::connect(handles, timeout)?)?).timed(timeout))
    }

    /// A world of one rank, whatever the environment says.
    pub fn single() -> Result<Self> {
        Self::over_shared_memory(SegmentHandles::for_all(1)?.remove(0), env::timeout()?)
    }

    /// Runs `body` as `size` ranks that are threads of this process, over the same shared memory as
    /// processes use, and returns each rank's value. Meant for tests.
    ///
    /// If ranks fail, the error is that of the one that failed first.
    pub fn threads<T, E>(
        size: usize,
        body: impl Fn(&World) -> std::result::Result<T, E> + Sync,
    ) -> std::result::Result<Vec<T>, E>
    where
        T: Send,
        E: From<Error> + std::fmt::Display + Send,
    {
        Self::threads_on(Hardware::Cpu, size, body)
    }

    /// [`threads`](Self::threads) for ranks that compute on `hardware`. GPU ranks need a GPU each, and
    /// must return no tensor that is on it: another thread lacks the context in which to free it.
    pub fn threads_on<T, E>(
        hardware: Hardware,
        size: usize,
        body: impl Fn(&World) -> std::result::Result<T, E> + Sync,
    ) -> std::result::Result<Vec<T>, E>
    where
        T: Send,
        E: From<Error> + std::fmt::Display + Send,
    {
        type Join = Box<dyn FnOnce() -> Result<World> + Send>;
        /// The stack of a rank's thread is as large as a main thread's: walking and dropping candle's graph
        /// both recurse.
        const STACK: usize = 8 << 20;
        env::check_size(size)?;
        let timeout = env::timeout()?;
        let joins: Vec<Join> = match hardware {
            Hardware::Cpu => {
                Vec::from_iter(SegmentHandles::for_all(size)?.into_iter().map(|handles| -> Join {
                    Box::new(move || Self::over_shared_memory(handles, timeout))
                }))
            }
            Hardware::Cuda => Vec::from_iter(rendezvous::among_threads(size)?.into_iter().map(
                |(rank_env, sockets)| -> Join {
                    Box::new(move || {
                        Ok(Self::join_gpus(&rank_env, timeout, || Ok(sockets))?.timed(timeout))
                    })
                },
            )),
        };
        let rank = |join: Join| -> std::result::Result<T, (bool, E)> {
            let world = join().map_err(|error| (false, error.into()))?;
            body(&world).map_err(|error| {
                world.abort(&error);
                (
                    world.abort_signal().raised().is_some_and(|(first, _)| first != world.rank()),
                    error,
                )
            })
        };
        let outcomes = std::thread::scope(|scope| -> Result<Vec<_>> {
            let start = |join| {
                std::thread::Builder::new().stack_size(STACK).spawn_scoped(scope, || rank(join))
            };
            let threads: std::io::Result<Vec<_>> = joins.into_iter().map(start).collect();
            let threads = threads
                .map_err(|cause| Error::Launch(format!("cannot start a rank's thread: {cause}")))?;
            Ok(threads
                .into_iter()
                .map(|thread| {
                    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                })
                .collect())
        })?;
        let (mut values, mut errors) = (Vec::new(), Vec::new());
        for outcome in outcomes {
            match outcome {
                Ok(value) => values.push(value),
                Err(error) => errors.push(error),
            }
        }
        errors
            .into_iter()
            .min_by_key(|(bystander, _)| *bystander)
            .map_or(Ok(values), |(_, error)| Err(error))
    }

    /// How many times the launcher, ours or torchrun, has started this job again after a failure. torchrun
    /// does not count every restart, so a program should resume whenever it finds a checkpoint.
    pub fn restarts(&self) -> usize {
        env::restarts().unwrap_or(0)
    }
}

impl AsRef<Group> for World {
    fn as_ref(&self) -> &Group {
        &self.0
    }
}

impl std::ops::Deref for World {
    type Target = Group;

    fn deref(&self) -> &Group {
        &self.0
    }
}

/// Runs `body` as the first of `size` ranks, whose collectives all run on this thread and move nothing.
pub(crate) fn as_first_rank<T>(
    size: usize,
    hardware: Hardware,
    body: impl FnOnce(&World) -> Result<T>,
) -> Result<T> {
    let world = |gpu| World(Group::without_thread(fake::connect(size, gpu)));
    if hardware == Hardware::Cpu {
        return body(&world(None));
    }
    let gpu = Arc::new(Idle);
    emulate(gpu.clone(), || body(&world(Some(gpu))))
}
