//! Starting a program as several ranks on this host, and ending them all when one fails.

use std::ffi::{OsStr, OsString};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::environment::{self, Placement};
use super::{Hardware, World};
use crate::{Error, Result};

/// The exit status of a rank that stopped because another one failed.
const BYSTANDER: u8 = 75;
/// How long the other ranks have to end by themselves, and to say why, after one has failed.
const GRACE: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(20);

/// The whole `main` of a program with an `--nproc` option.
///
/// Under a launcher it runs `body` as one rank, and `nproc` is not used. Otherwise it starts this
/// same command line as `nproc` ranks. The job's first error is printed once, with its rank.
pub fn run<E: std::fmt::Display>(
    nproc: usize,
    hardware: Hardware,
    body: impl FnOnce(&World) -> std::result::Result<(), E>,
) -> ExitCode {
    let outcome = Placement::from_env().and_then(|placement| {
        if placement.is_some() || nproc == 1 {
            return Ok(run_rank(&World::on(hardware)?, body));
        }
        let program = std::env::current_exe().map_err(Error::io("this program"))?;
        match Launcher::new(nproc, program).args(std::env::args_os().skip(1)).first_failure()? {
            None => Ok(ExitCode::SUCCESS),
            Some(ended) if [1, BYSTANDER.into()].map(Some).contains(&ended.status.code()) => {
                Ok(ExitCode::FAILURE)
            }
            Some(ended) => Err(ended.error()),
        }
    });
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

fn run_rank<E: std::fmt::Display>(
    world: &World,
    body: impl FnOnce(&World) -> std::result::Result<(), E>,
) -> ExitCode {
    let own_cause = match catch_unwind(AssertUnwindSafe(|| body(world))) {
        Ok(Ok(())) => return ExitCode::SUCCESS,
        Ok(Err(error)) => format!("{error:#}"),
        Err(_) => "it panicked".to_owned(),
    };
    world.abort(&own_cause);
    let (rank, cause) = world.alarm().raised().unwrap_or((world.rank(), own_cause));
    if world.alarm().claim_report() {
        let whose = if world.size() > 1 { format!(" on rank {rank}") } else { String::new() };
        eprintln!("error{whose}: {cause}");
    }
    if rank == world.rank() { ExitCode::FAILURE } else { ExitCode::from(BYSTANDER) }
}

/// Runs a program as several ranks on this host, with the variables that `torchrun` sets.
///
/// When a rank fails the others are ended, and none outlives the launcher, even if it is killed.
#[derive(Clone, Debug)]
pub struct Launcher {
    nproc: usize,
    program: OsString,
    args: Vec<OsString>,
}

impl Launcher {
    /// A job of `nproc` ranks of `program`.
    pub fn new(nproc: usize, program: impl AsRef<OsStr>) -> Self {
        Self { nproc, program: program.as_ref().into(), args: Vec::new() }
    }

    /// Adds arguments, which every rank gets.
    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.args.extend(args.into_iter().map(|arg| arg.as_ref().into()));
        self
    }

    /// Runs the job to its end. The error names the rank that failed first, and how.
    pub fn run(&self) -> Result<()> {
        self.first_failure()?.map_or(Ok(()), |ended| Err(ended.error()))
    }

    fn first_failure(&self) -> Result<Option<Ended>> {
        environment::check_size(self.nproc)?;
        // Our own ranks open no port, but other programs expect to be given a free one.
        let port =
            TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|listener| listener.local_addr());
        let port = port.map_or(29500, |address| address.port());
        let run_id = format!("{:032x}", rand::random::<u128>());
        let mut ranks = Ranks(Vec::new());
        for rank in 0..self.nproc {
            let child = self.command(rank, port, &run_id).spawn();
            ranks.0.push((rank, child.map_err(Error::io(&self.program))?));
        }
        ranks.watch().map_err(|cause| Error::Launch(format!("cannot wait for the ranks: {cause}")))
    }

    fn command(&self, rank: usize, port: u16, run_id: &str) -> Command {
        let mut command = Command::new(&self.program);
        command.args(&self.args).env("MASTER_ADDR", "127.0.0.1").env("TORCHELASTIC_RUN_ID", run_id);
        let numbers = [
            ("RANK", rank),
            ("LOCAL_RANK", rank),
            ("WORLD_SIZE", self.nproc),
            ("LOCAL_WORLD_SIZE", self.nproc),
            ("GROUP_RANK", 0),
            ("MASTER_PORT", port.into()),
        ];
        command.envs(numbers.map(|(name, number)| (name, number.to_string())));
        for name in ["RAYON_NUM_THREADS", "OMP_NUM_THREADS"] {
            if std::env::var_os(name).is_none() {
                command.env(name, environment::threads_per_rank(self.nproc).to_string());
            }
        }
        if rank > 0 {
            command.stdin(Stdio::null());
        }
        let die_with_launcher =
            || Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?);
        #[allow(unsafe_code)]
        // SAFETY: between fork and exec the closure makes one system call, and takes no lock.
        unsafe {
            command.pre_exec(die_with_launcher)
        };
        command
    }
}

/// The ranks that are still running. Dropping it kills them.
struct Ranks(Vec<(usize, Child)>);

impl Ranks {
    fn watch(mut self) -> std::io::Result<Option<Ended>> {
        let (mut failures, mut first_seen) = (Vec::new(), None::<Instant>);
        while !self.0.is_empty() && first_seen.is_none_or(|seen| seen.elapsed() < GRACE) {
            std::thread::sleep(POLL);
            for at in (0..self.0.len()).rev() {
                if let Some(status) = self.0[at].1.try_wait()? {
                    let (rank, _) = self.0.remove(at);
                    if !status.success() {
                        first_seen.get_or_insert_with(Instant::now);
                        failures.push(Ended { rank, status });
                    }
                }
            }
        }
        // A large process takes a while to die, so those that it took down may be seen first.
        let blame = |ended: &Ended| {
            (ended.status.signal().is_none(), ended.status.code() == Some(BYSTANDER.into()))
        };
        Ok(failures.into_iter().min_by_key(blame))
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        for (_, child) in &mut self.0 {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

struct Ended {
    rank: usize,
    status: ExitStatus,
}

impl Ended {
    fn error(&self) -> Error {
        let hint = match self.status.signal() == Some(Signal::KILL.as_raw()) {
            true => "; the system may have run out of memory",
            false => "",
        };
        Error::Launch(format!("rank {} ended with {}{hint}", self.rank, self.status))
    }
}
