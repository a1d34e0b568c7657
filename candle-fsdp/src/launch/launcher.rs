//! Starting a program as several ranks on this host, and ending them all when one fails.

use std::ffi::{OsStr, OsString};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};

use super::StopSignal;
use super::ranks::Ranks;
use super::report::{Inbox, Report};
use crate::comm::env::{self, DEFAULT_PORT};
use crate::comm::{new_token, threads_per_rank};
use crate::error::{Error, Result};
use crate::say;

/// Runs a program as several ranks on this host, with the variables that `torchrun` sets.
///
/// When a rank fails the others are ended, and none outlives the launcher, even if it is killed.
/// The signals of a [`StopSignal`] are passed on to the ranks; a second Ctrl-C ends all at once.
#[derive(Clone, Debug)]
pub struct Launcher {
    /// How many ranks to start on this host.
    pub nproc: usize,
    /// The program that each rank runs.
    pub program: OsString,
    /// The arguments that every rank gets.
    pub args: Vec<OsString>,
    /// This host's number among `nnodes`.
    pub node_rank: usize,
    /// How many hosts the job has. Each runs a launcher with the same `nproc`.
    pub nnodes: usize,
    /// The name or address of host 0, which a job of several hosts needs.
    pub master_addr: Option<String>,
    /// The port of host 0 that ranks meet on. By default 29500, or a free one if there is one host.
    pub master_port: Option<u16>,
    /// How long a rank waits for another that is alive. Ranks get it as `CANDLE_FSDP_TIMEOUT`.
    pub timeout: Option<Duration>,
    /// How many times all ranks are started again after a failure, unless a signal stopped the job.
    pub max_restarts: usize,
}

impl Launcher {
    /// A job of `nproc` ranks of `program`.
    pub(super) fn new(nproc: usize, program: impl AsRef<OsStr>) -> Self {
        Self {
            nproc,
            program: program.as_ref().into(),
            args: Vec::new(),
            node_rank: 0,
            nnodes: 1,
            master_addr: None,
            master_port: None,
            timeout: None,
            max_restarts: 0,
        }
    }

    /// Runs the job to its end, and returns 0 or, if a signal stopped it, 128 plus that signal's number.
    /// The error names the rank that failed first, and how.
    fn run(&self) -> Result<u8> {
        self.check()?;
        let stop = StopSignal::listen()?;
        for restarts in 0..self.max_restarts {
            match self.start(restarts).map(|(ranks, inbox)| ranks.watch(inbox, &stop))? {
                Err(error) if stop.received().is_none() => self.print(error),
                outcome => return outcome,
            }
            let (restart, most) = (restarts + 1, self.max_restarts);
            say(format_args!("starting the job again: restart {restart} of {most}"));
        }
        self.start(self.max_restarts).and_then(|(ranks, inbox)| ranks.watch(inbox, &stop))
    }

    /// Runs the job as the whole of a `main`, and prints its error.
    pub fn run_as_main(&self) -> ExitCode {
        self.run().map_err(|error| self.print(error)).map_or(ExitCode::FAILURE, ExitCode::from)
    }

    fn print(&self, error: Error) {
        match error {
            Error::Aborted { rank, cause } => {
                Report::new(rank, cause).print(self.nnodes * self.nproc)
            }
            other => say(format_args!("error: {other}")),
        }
    }

    fn start(&self, restarts: usize) -> Result<(Ranks, Inbox)> {
        let (port, run_id) = self.meeting(restarts);
        // The ranks of one host need no secret that other hosts know, and so no home folder.
        let token = (self.nnodes == 1).then(|| (env::TOKEN, new_token()));
        let (mut ranks, inbox) =
            (Ranks::default(), Inbox::new().map_err(Error::io("the ranks' reports"))?);
        for rank in (0..self.nproc).map(|local_rank| self.node_rank * self.nproc + local_rank) {
            let mut command = self.command(rank, port, &run_id, restarts);
            let child = command.envs([inbox.address()]).envs(token.clone()).spawn();
            ranks.0.push((rank, child.map_err(Error::io(&self.program))?));
        }
        Ok((ranks, inbox))
    }

    fn check(&self) -> Result<()> {
        let Self { nproc, node_rank, nnodes, .. } = *self;
        env::check_size(nproc)?;
        self.timeout.map(env::check_timeout).transpose()?;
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

    /// The port and the name of the job. Several launchers must arrive at the same ones without talking.
    fn meeting(&self, restarts: usize) -> (u16, String) {
        if self.nnodes > 1 {
            return (self.master_port.unwrap_or(DEFAULT_PORT), format!("attempt-{restarts}"));
        }
        let free =
            || Some(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).ok()?.local_addr().ok()?.port());
        let port = self.master_port.or_else(free).unwrap_or(DEFAULT_PORT);
        (port, format!("{:032x}", rand::random::<u128>()))
    }

    fn command(&self, rank: usize, port: u16, run_id: &str, restarts: usize) -> Command {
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
            (env::RESTARTS, restarts),
            (env::MAX_RESTARTS, self.max_restarts),
        ];
        command.envs(numbers.map(|(name, number)| (name, number.to_string())));
        command.envs(self.timeout.map(|limit| (env::TIMEOUT, limit.as_secs_f64().to_string())));
        for name in ["RAYON_NUM_THREADS", "OMP_NUM_THREADS"] {
            if std::env::var_os(name).is_none() {
                command.env(name, threads_per_rank(self.nproc).to_string());
            }
        }
        if rank > 0 {
            command.stdin(Stdio::null());
        }
        let launcher = getpid();
        let die_with_launcher = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            // If the launcher died before that, no signal will come.
            match getppid() == Some(launcher) {
                true => Ok(()),
                false => Err(std::io::ErrorKind::BrokenPipe.into()),
            }
        };
        #[allow(unsafe_code)]
        // SAFETY: between fork and exec the closure makes two system calls, and takes no lock.
        unsafe {
            command.pre_exec(die_with_launcher)
        };
        command
    }
}
