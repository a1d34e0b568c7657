//! A job's first failure, on its way from a rank to the user.
//!
//! Only the launcher knows how a rank that vanished has ended. So under it ranks print nothing, and
//! leave the cause in a file that has no name, which they reach through the launcher's descriptor.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;

use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use crate::comm::{Failure, KILLED};
use crate::error::Error;
use crate::say;

const VARIABLE: &str = "CANDLE_FSDP_REPORTS";

#[derive(Serialize, Deserialize)]
pub(super) struct Report {
    pub rank: usize,
    pub cause: String,
    /// The rank that has gone, if the report says no more than that.
    pub lost: Option<usize>,
}

impl From<Failure> for Report {
    fn from(Failure { rank, cause, error }: Failure) -> Self {
        let lost = match error {
            Some(Error::PeerGone { peer, .. }) => Some(peer),
            _ => (cause == KILLED).then_some(rank),
        };
        Self { rank, cause, lost }
    }
}

impl Report {
    pub fn new(rank: usize, cause: String) -> Self {
        Self { rank, cause, lost: None }
    }

    /// Hands the report to the launcher, or prints it if there is none.
    pub fn tell(&self, ranks: usize) {
        let send = |path| {
            OpenOptions::new().append(true).open(path)?.write_all(&serde_json::to_vec(self)?)
        };
        if std::env::var_os(VARIABLE).is_none_or(|path| send(path).is_err()) {
            self.print(ranks);
        }
    }

    pub fn print(&self, ranks: usize) {
        let whose = if ranks > 1 { format!(" on rank {}", self.rank) } else { String::new() };
        say(format_args!("error{whose}: {}", self.cause));
        // Any of candle's ops may be the one that fails, and its error gives only the driver's code.
        if self.cause.contains("CUDA_ERROR_OUT_OF_MEMORY") {
            say(
                "The GPU is out of memory. See with nvidia-smi whether another program holds it. If none does, \
                 use activation checkpointing, a smaller micro-batch, LoRA, offload, sequence parallelism or more GPUs.",
            );
        }
    }
}

/// The file in which ranks leave their reports, as the launcher holds it.
pub(super) struct Inbox(File);

impl Inbox {
    pub fn new() -> io::Result<Self> {
        Ok(Self(memfd_create("candle-fsdp-reports", MemfdFlags::CLOEXEC)?.into()))
    }

    /// The environment variable, and its value, that tell a rank where this file is.
    pub fn address(&self) -> (&'static str, String) {
        (VARIABLE, format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd()))
    }

    pub fn first(self) -> Option<Report> {
        serde_json::Deserializer::from_reader(io::BufReader::new(self.0)).into_iter().next()?.ok()
    }
}
