//! Running one check as processes of its own. A CUDA error spoils the whole process that it happens in.

use std::io::{Read, Seek};
use std::net::TcpListener;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use clap::ValueEnum;

use crate::Check;

/// How NCCL refuses two ranks on one GPU, before 2.30 and since.
const REFUSALS: [&str; 2] = ["Duplicate GPU detected", "Multiple Ranks are using the same GPU"];

pub enum Job {
    /// This many ranks, with a GPU each.
    Apart(usize),
    /// Two ranks on one GPU, which NCCL takes for two hosts.
    SharingAsHosts,
    /// Two ranks on one GPU, which NCCL allows from 2.30.
    Sharing,
}

pub struct Outcome {
    pub passed: bool,
    output: String,
    seconds: f64,
}

impl Job {
    pub fn run(&self, check: Check, small: bool, limit: Duration) -> Outcome {
        let (start, mut ranks, mut output) = (Instant::now(), Vec::new(), String::new());
        let mut attempt = || {
            let mut log = tempfile::tempfile()?;
            let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
            for rank in 0..self.size() {
                let mut command = self.command(rank, port)?;
                command
                    .arg("--as-rank")
                    .args(check.to_possible_value().map(|name| name.get_name().to_owned()))
                    .args(small.then_some("--small"));
                ranks.push(command.stdout(log.try_clone()?).stderr(log.try_clone()?).spawn()?);
            }
            let ended = wait(&mut ranks, limit);
            log.rewind().and_then(|()| log.read_to_string(&mut output))?;
            ended
        };
        let result = attempt();
        for rank in &mut ranks {
            let _ = (rank.kill(), rank.wait());
        }
        Outcome::of(start, result, output)
    }

    fn size(&self) -> usize {
        if let Self::Apart(ranks) = self { *ranks } else { 2 }
    }

    fn command(&self, rank: usize, port: u16) -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        let numbers = [
            ("RANK", rank),
            ("LOCAL_RANK", rank),
            ("WORLD_SIZE", self.size()),
            ("LOCAL_WORLD_SIZE", self.size()),
            ("MASTER_PORT", port.into()),
        ];
        command.envs(numbers.map(|(name, number)| (name, number.to_string())));
        command.envs([
            ("MASTER_ADDR", "127.0.0.1"),
            ("NCCL_SOCKET_IFNAME", "lo"),
            ("NCCL_IB_DISABLE", "1"),
            ("NCCL_DEBUG", "WARN"),
        ]);
        let over_sockets = ["NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"].map(|name| (name, "1"));
        match self {
            Self::Apart(_) => &mut command,
            Self::SharingAsHosts => {
                command.env("NCCL_HOSTID", format!("host-{rank}")).envs(over_sockets)
            }
            Self::Sharing => command.env("NCCL_MULTI_RANK_GPU_ENABLE", "1"),
        };
        Ok(command)
    }
}

fn wait(ranks: &mut [Child], limit: Duration) -> Result<()> {
    let start = Instant::now();
    for (rank, child) in ranks.iter_mut().enumerate() {
        while child.try_wait()?.is_none() && start.elapsed() < limit {
            std::thread::sleep(Duration::from_millis(20));
        }
        match child.try_wait()? {
            Some(status) if status.success() => {}
            Some(status) => bail!("rank {rank} ended with {status}"),
            None => bail!("rank {rank} did not end within {limit:.0?}"),
        }
    }
    Ok(())
}

impl std::fmt::Display for Job {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Apart(ranks) => write!(f, "{ranks} rank(s)"),
            Self::SharingAsHosts => write!(f, "2 ranks on one GPU, with an NCCL_HOSTID each"),
            Self::Sharing => write!(f, "2 ranks on one GPU, with NCCL_MULTI_RANK_GPU_ENABLE"),
        }
    }
}

impl Outcome {
    fn of(start: Instant, result: Result<()>, mut output: String) -> Self {
        output.extend(result.as_ref().err().map(|error| format!("{error:#}")));
        Self { passed: result.is_ok(), output, seconds: start.elapsed().as_secs_f64() }
    }

    /// Prints it, and returns whether it passed.
    pub fn report(&self, what: &str) -> bool {
        println!("{:4} {what} ({:.1} s)", if self.passed { "ok" } else { "FAIL" }, self.seconds);
        self.output.lines().for_each(|line| println!("     {line}"));
        self.passed
    }

    /// NCCL's refusal of two ranks on one GPU, which is no fault of ours. Any other failure to connect may be.
    pub fn refusal_to_share(&self) -> Option<&str> {
        self.output.lines().find(|line| REFUSALS.iter().any(|refusal| line.contains(refusal)))
    }
}
