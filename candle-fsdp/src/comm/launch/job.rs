//! A program that starts its own ranks, and is each of them.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::report::Report;
use super::{BYSTANDER, Launcher};
use crate::comm::environment::{self, Placement};
use crate::{Error, Hardware, Result, World};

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
    /// `nproc` CPU ranks on this host, unless a launcher has started this process and so decides.
    pub fn new(nproc: usize) -> Self {
        Self { nproc, hardware: Hardware::Cpu, timeout: None, max_restarts: 0 }
    }

    /// What the ranks compute on.
    pub fn hardware(self, hardware: Hardware) -> Self {
        Self { hardware, ..self }
    }

    /// As in [`World::with_timeout`].
    pub fn timeout(self, timeout: impl Into<Option<Duration>>) -> Self {
        Self { timeout: timeout.into(), ..self }
    }

    /// As [`Launcher::max_restarts`]. Under another launcher it is an error, unless that has the same setting.
    pub fn max_restarts(self, max_restarts: usize) -> Self {
        Self { max_restarts, ..self }
    }

    /// The whole `main`. Under a launcher it runs `body` as one rank. Otherwise it starts this same
    /// command line as the job's ranks. The job's first error is printed once, with its rank.
    pub fn run<E: Display>(
        self,
        body: impl FnOnce(&World) -> std::result::Result<(), E>,
    ) -> ExitCode {
        let failed = |error: Error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        };
        let (rank, size) = match Placement::from_env() {
            Ok(Some(placement)) => (placement.rank, placement.size),
            Ok(None) if self.nproc == 1 && self.max_restarts == 0 => (0, 1),
            Ok(None) => {
                return self.launcher().map_or_else(failed, |launcher| launcher.run_as_main());
            }
            Err(error) => return failed(error),
        };
        match self.join() {
            Ok(world) => run_rank(&world, body),
            Err(error) => {
                Report { rank, cause: error.to_string() }.tell(size);
                ExitCode::FAILURE
            }
        }
    }

    fn launcher(self) -> Result<Launcher> {
        let program = std::env::current_exe().map_err(Error::io("this program"))?;
        let launcher = Launcher::new(self.nproc, program).args(std::env::args_os().skip(1));
        Ok(launcher.max_restarts(self.max_restarts).timeout(self.timeout))
    }

    fn join(self) -> Result<World> {
        if ![0, environment::max_restarts()?].contains(&self.max_restarts) {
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
            Ok(()) => return ExitCode::SUCCESS,
            Err(error) => error.to_string(),
        },
        Ok(Err(error)) => format!("{error:#}"),
        Err(_) => panic.get().map_or("it panicked".into(), |panic| format!("it {panic}")),
    };
    world.abort(&own_cause);
    let (rank, cause) = world.alarm().raised().unwrap_or((world.rank(), own_cause));
    if world.alarm().claim_report() {
        Report { rank, cause }.tell(world.size());
    }
    if rank == world.rank() { ExitCode::FAILURE } else { ExitCode::from(BYSTANDER) }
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
