//! Starting a program as several ranks on this host, and ending them all when one fails.

use std::ffi::{OsStr, OsString};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::environment::{self, Placement};
use super::{Hardware, World, cores};
use crate::{Error, Result};

/// The exit status of a rank that stopped because another one failed.
const BYSTANDER: u8 = 75;
/// How long the other ranks have to end by themselves, and to say why, after one has failed.
const GRACE: Duration = Duration::from_secs(2);
/// The same as torchrun's.
const DEFAULT_PORT: u16 = 29500;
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
        Ok(Ok(())) => match world.flush() {
            Ok(()) => return ExitCode::SUCCESS,
            Err(error) => error.to_string(),
        },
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
    node_rank: usize,
    nnodes: usize,
    master_addr: Option<String>,
    master_port: Option<u16>,
}

impl Launcher {
    /// A job of `nproc` ranks of `program`.
    pub fn new(nproc: usize, program: impl AsRef<OsStr>) -> Self {
        Self {
            nproc,
            program: program.as_ref().into(),
            args: Vec::new(),
            node_rank: 0,
            nnodes: 1,
            master_addr: None,
            master_port: None,
        }
    }

    /// Adds arguments, which every rank gets.
    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.args.extend(args.into_iter().map(|arg| arg.as_ref().into()));
        self
    }

    /// Makes these ranks those of host `node_rank` among `nnodes`, each of which runs a launcher
    /// with the same `nproc`.
    pub fn node(self, node_rank: usize, nnodes: usize) -> Self {
        Self { node_rank, nnodes, ..self }
    }

    /// The name or address of host 0, which a job of several hosts needs.
    pub fn master_addr(self, address: impl Into<String>) -> Self {
        Self { master_addr: Some(address.into()), ..self }
    }

    /// The port of host 0 that ranks meet on. By default 29500, or a free one if there is one host.
    pub fn master_port(self, port: u16) -> Self {
        Self { master_port: Some(port), ..self }
    }

    /// Runs the job to its end. The error names the rank that failed first, and how.
    pub fn run(&self) -> Result<()> {
        self.first_failure()?.map_or(Ok(()), |ended| Err(ended.error()))
    }

    fn first_failure(&self) -> Result<Option<Ended>> {
        self.check()?;
        let (port, run_id) = self.meeting();
        let mut ranks = Ranks(Vec::new());
        for rank in (0..self.nproc).map(|local_rank| self.node_rank * self.nproc + local_rank) {
            let child = self.command(rank, port, &run_id).spawn();
            ranks.0.push((rank, child.map_err(Error::io(&self.program))?));
        }
        ranks.watch().map_err(|cause| Error::Launch(format!("cannot wait for the ranks: {cause}")))
    }

    fn check(&self) -> Result<()> {
        let Self { nproc, node_rank, nnodes, .. } = *self;
        environment::check_size(nproc)?;
        let complaint = if node_rank >= nnodes {
            format!("a node rank of {node_rank} needs more than {nnodes} node(s)")
        } else if u32::try_from(nnodes.saturating_mul(nproc)).is_err() {
            format!("{nnodes} nodes are too many")
        } else if nnodes > 1 && self.master_addr.is_none() {
            format!("a job of {nnodes} nodes needs a master address: that of node 0")
        } else if self.master_port == Some(0) {
            "the master port cannot be 0, as every rank must know it".into()
        } else {
            return Ok(());
        };
        Err(Error::Launch(complaint))
    }

    /// The port and the name of the job. Several launchers must arrive at the same without talking.
    fn meeting(&self) -> (u16, String) {
        if self.nnodes > 1 {
            return (self.master_port.unwrap_or(DEFAULT_PORT), "none".into());
        }
        let free =
            || Some(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).ok()?.local_addr().ok()?.port());
        let port = self.master_port.or_else(free).unwrap_or(DEFAULT_PORT);
        (port, format!("{:032x}", rand::random::<u128>()))
    }

    fn command(&self, rank: usize, port: u16, run_id: &str) -> Command {
        let mut command = Command::new(&self.program);
        command
            .args(&self.args)
            .env("MASTER_ADDR", self.master_addr.as_deref().unwrap_or("127.0.0.1"))
            .env("TORCHELASTIC_RUN_ID", run_id)
            .env_remove("TORCHELASTIC_USE_AGENT_STORE");
        let numbers = [
            ("RANK", rank),
            ("LOCAL_RANK", rank % self.nproc),
            ("WORLD_SIZE", self.nnodes * self.nproc),
            ("LOCAL_WORLD_SIZE", self.nproc),
            ("GROUP_RANK", self.node_rank),
            ("MASTER_PORT", port.into()),
        ];
        command.envs(numbers.map(|(name, number)| (name, number.to_string())));
        for name in ["RAYON_NUM_THREADS", "OMP_NUM_THREADS"] {
            if std::env::var_os(name).is_none() {
                command.env(name, cores::threads_per_rank(self.nproc).to_string());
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
            false if self.status.code() == Some(BYSTANDER.into()) => ", as another rank had failed",
            false => "",
        };
        Error::Launch(format!("rank {} ended with {}{hint}", self.rank, self.status))
    }
}
