//! Watching the processes of one attempt at a job.

use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitStatus};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use super::report::{Inbox, Report};
use super::{BYSTANDER, StopSignal, stop};
use crate::error::{Error, Result};
use crate::say;

/// How long the other ranks have to end by themselves, and to say why, after one has failed.
const GRACE: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(20);

/// The ranks that are still running. Dropping it kills them.
#[derive(Default)]
pub(super) struct Ranks(pub Vec<(usize, Child)>);

struct Ended {
    rank: usize,
    status: ExitStatus,
}

impl Ranks {
    /// Returns when all have ended: with the first failure, or else the status to exit with.
    pub fn watch(mut self, inbox: Inbox, stop: &StopSignal) -> Result<u8> {
        let ended = self
            .wait(stop)
            .map_err(|cause| Error::Launch(format!("cannot wait for the ranks: {cause}")))?;
        drop(self);
        let (stopped, failures): (Vec<_>, Vec<_>) = ended.into_iter().partition(Ended::has_stopped);
        // A rank that does not listen for signals dies of the one that was passed on.
        let is_asked_for = |ended: &Ended| {
            ended.is_bystander()
                || ended
                    .status
                    .signal()
                    .is_some_and(|signal| stop::is_status_of_a_stop(stop::status_of(signal).into()))
        };
        if let Some(signal) = stop.received()
            && stopped.len() + failures.len() > 0
            && failures.iter().all(is_asked_for)
        {
            if let Some(ended) = failures.iter().find(|ended| !ended.is_bystander()) {
                say(ended.error());
            }
            return Ok(stop::status_of(signal));
        }
        // The launcher has sent no SIGKILL yet, so a rank that died of one is the cause, whatever the
        // others report. While ranks are still joining, they cannot even tell whom they have lost.
        let killed =
            failures.iter().find(|ended| ended.status.signal() == Some(Signal::KILL.as_raw()));
        let first = match inbox.first() {
            _ if killed.is_some() => killed,
            Some(report) => match failures.iter().find(|ended| report.lost == Some(ended.rank)) {
                None => return Err(report.into()),
                lost => lost,
            },
            // A large process takes a while to die, so those that it took down may be seen first.
            None => failures
                .iter()
                .min_by_key(|ended| (ended.status.signal().is_none(), ended.is_bystander())),
        };
        let status = stopped.first().and_then(|ended| ended.status.code()).unwrap_or(0);
        first.map_or(Ok(status as u8), |ended| Err(ended.error()))
    }

    /// Returns the ranks whose status was not 0.
    fn wait(&mut self, stop: &StopSignal) -> std::io::Result<Vec<Ended>> {
        let (mut failures, mut first_seen, mut passed_on) = (Vec::new(), None::<Instant>, false);
        while !self.0.is_empty() && first_seen.is_none_or(|seen| seen.elapsed() < GRACE) {
            std::thread::sleep(POLL);
            if let Some(signal) = stop.received().and_then(Signal::from_named_raw)
                && !std::mem::replace(&mut passed_on, true)
            {
                // SIGINT is passed on as SIGTERM: a terminal has sent SIGINT to the ranks too, and a second
                // would kill them.
                let signal = if signal == Signal::INT { Signal::TERM } else { signal };
                for (_, child) in &self.0 {
                    kill_process(Pid::from_child(child), signal)?;
                }
            }
            for at in (0..self.0.len()).rev() {
                if let Some(status) = self.0[at].1.try_wait()? {
                    let (rank, _) = self.0.remove(at);
                    if !status.success() {
                        let ended = Ended { rank, status };
                        first_seen = first_seen.or((!ended.has_stopped()).then(Instant::now));
                        failures.push(ended);
                    }
                }
            }
        }
        Ok(failures)
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        // Kill all before waiting for any, as each may take a while to give its memory back.
        self.0.iter_mut().for_each(|(_, child)| drop(child.kill()));
        self.0.iter_mut().for_each(|(_, child)| drop(child.wait()));
    }
}

impl From<Report> for Error {
    fn from(Report { rank, cause, .. }: Report) -> Self {
        Self::Aborted { rank, cause }
    }
}

impl Ended {
    /// Whether the rank ended by itself, at the request of a signal.
    fn has_stopped(&self) -> bool {
        self.status.code().is_some_and(stop::is_status_of_a_stop)
    }

    fn is_bystander(&self) -> bool {
        self.status.code() == Some(BYSTANDER.into())
    }

    fn error(&self) -> Error {
        let hint = match self.status.signal() == Some(Signal::KILL.as_raw()) {
            true => "; the system may have run out of memory",
            false if self.is_bystander() => ", as another rank had failed",
            false => "",
        };
        Error::Launch(format!("rank {} ended with {}{hint}", self.rank, self.status))
    }
}
