//! A program that starts its own ranks, and is each of them.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::report::Report;
use super::{BYSTANDER, Launcher, stop};
use crate::comm::env::{self, LauncherKind, RankEnv};
use crate::comm::{Hardware, World};
use crate::error::{Error, Result};
use crate::say;

/// The whole `main` of a program with an `--nproc` option: a [`Job`] with no other settings.
pub fn run<E: Display>(
    nproc: usize,
    hardware: Hardware,
    body: impl FnOnce(&World) -> std::result::Result<(), E>,
) -> ExitCode {
    Job::new(nproc).hardware(hardware).run(body)
}

/// How a program runs itself as several ranks.
#[derive(Clone, Copy, Debug)]
pub struct Job {
    nproc: usize,
    hardware: Hardware,
    timeout: Option<Duration>,
    max_restarts: usize,
}

impl Job {
    /// A job of `nproc` CPU ranks on this host. If a launcher has started them already, its count must
    /// agree, or `nproc` must be 1. If it has started one process on each host, that process starts the
    /// host's ranks.
    pub fn new(nproc: usize) -> Self {
        Self { nproc, hardware: Hardware::Cpu, timeout: None, max_restarts: 0 }
    }

    /// What the ranks compute on.
    pub fn hardware(self, hardware: Hardware) -> Self {
        Self { hardware, ..self }
    }

    /// How long a rank waits for another that is alive, as in [`World::with_timeout`].
    pub fn timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        Self { timeout: timeout.into(), ..self }
    }

    /// How many times all ranks are started again after a failure; none by default. A job that a signal
    /// stopped is not restarted. Ranks can tell from [`World::restarts`]. Under another launcher this is an
    /// error, unless that launcher has the same setting.
    pub fn max_restarts(self, max_restarts: usize) -> Self {
        Self { max_restarts, ..self }
    }

    /// The whole `main`. Under a launcher it runs `body` as one rank. Otherwise it starts this same
    /// command line as the job's ranks. The job's first error is printed once, with its rank.
    pub fn run<E: Display>(
        self,
        body: impl FnOnce(&World) -> std::result::Result<(), E>,
    ) -> ExitCode {
        let rank_env = match RankEnv::from_env() {
            Ok(rank_env) => rank_env,
            Err(error) => {
                say(format_args!("error: {error}"));
                return ExitCode::FAILURE;
            }
        };
        let (rank, size) = rank_env.as_ref().map_or((0, 1), |own| (own.rank, own.size));
        let joined = match self.launcher(rank_env.as_ref()) {
            Ok(Some(launcher)) => return launcher.run_as_main(),
            outcome => outcome.and_then(|_| self.join()),
        };
        match joined {
            Ok(world) => run_rank(&world, body),
            Err(error) => {
                Report::new(rank, error.to_string()).tell(size);
                ExitCode::FAILURE
            }
        }
    }

    /// The launcher of this host's ranks, or `None` if this process is a rank itself.
    fn launcher(self, rank_env: Option<&RankEnv>) -> Result<Option<Launcher>> {
        let (nproc, started) = match rank_env.map(|own| (own.launcher, own.local_size)) {
            Some((LauncherKind::Kubeflow { nproc: Some(nproc) }, _)) if self.nproc == 1 => {
                (nproc, 1)
            }
            Some((LauncherKind::Kubeflow { nproc: Some(nproc @ 2..) }, _))
                if self.nproc != nproc =>
            {
                return Err(self.disagrees(format!("PET_NPROC_PER_NODE is {nproc}")));
            }
            Some((_, started)) => (self.nproc, started),
            None if self.nproc == 1 && self.max_restarts == 0 => return Ok(None),
            None => (self.nproc, 0),
        };
        if rank_env.is_some() && (nproc == 1 || nproc == started.max(1)) {
            return Ok(None);
        }
        let program = std::env::current_exe().map_err(Error::io("this program"))?;
        let launcher = Launcher {
            args: std::env::args_os().skip(1).collect(),
            timeout: self.timeout,
            max_restarts: self.max_restarts,
            ..Launcher::new(nproc, program)
        };
        let Some(own) = rank_env.filter(|own| own.size > 1) else { return Ok(Some(launcher)) };
        match &own.first_host {
            Some(host) if started == 1 => Ok(Some(Launcher {
                node_rank: own.rank,
                nnodes: own.size,
                master_addr: Some(host.clone()),
                master_port: Some(own.port),
                ..launcher
            })),
            None if started == 1 => Err(self.disagrees(
                "MASTER_ADDR does not say where the ranks of several hosts are to meet".into(),
            )),
            _ => Err(self.disagrees(format!(
                "the launcher has started {} processes, {started} of them here",
                own.size
            ))),
        }
    }

    fn disagrees(self, fact: String) -> Error {
        Error::Launch(format!("an nproc of {} is asked for, but {fact}", self.nproc))
    }

    fn join(self) -> Result<World> {
        if ![0, env::max_restarts()?].contains(&self.max_restarts) {
            return Err(Error::Invalid(format!(
                "{} restart(s) are asked for, but only the launcher that started this process could \
                 make them; give it --max-restarts, as candle-fsdp-run and torchrun take",
                self.max_restarts
            )));
        }
        match self.timeout {
            Some(timeout) => World::with_timeout(self.hardware, timeout),
            None => World::on(self.hardware),
        }
    }
}

fn run_rank<E: Display>(
    world: &World,
    body: impl FnOnce(&World) -> std::result::Result<(), E>,
) -> ExitCode {
    let panic = keep_first_panic();
    let own_cause = match catch_unwind(AssertUnwindSafe(|| body(world))) {
        Ok(Ok(())) => match world.flush() {
            Ok(()) => return stop::agreed_status().map_or(ExitCode::SUCCESS, ExitCode::from),
            Err(error) => error.to_string(),
        },
        Ok(Err(error)) => format!("{error:#}"),
        Err(_) => panic.get().map_or("it panicked".into(), |panic| format!("it {panic}")),
    };
    world.abort(&own_cause);
    let report =
        world.abort_signal().failure().map_or(Report::new(world.rank(), own_cause), Report::from);
    if world.abort_signal().claim_report() {
        report.tell(world.size());
    }
    if report.rank == world.rank() { ExitCode::FAILURE } else { ExitCode::from(BYSTANDER) }
}

/// This thread's first panic is kept for the report, not printed, unless a backtrace is wanted.
fn keep_first_panic() -> Arc<OnceLock<String>> {
    let (first, thread, print) =
        (Arc::new(OnceLock::new()), std::thread::current().id(), std::panic::take_hook());
    let kept = first.clone();
    std::panic::set_hook(Box::new(move |panic| {
        let is_kept = std::thread::current().id() == thread
            && kept.set(panic.to_string().replacen('\n', " ", 1)).is_ok();
        if !is_kept || Backtrace::capture().status() == BacktraceStatus::Captured {
            print(panic);
        }
    }));
    first
}
