//! The one ordered queue that a rank's collectives leave from, and the thread that runs it.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;

use super::link::Link;
use super::transport::{Alarm, Transport};
use crate::{Error, Result};

type Job = Box<dyn FnOnce(&mut Link, &dyn Alarm) + Send>;

pub(super) struct Queue {
    running: Option<(Sender<Job>, JoinHandle<()>)>,
    pub alarm: Arc<dyn Alarm>,
}

/// The result of a job that has been queued. Dropping it does not cancel the job, and hides no
/// failure: a job that fails makes every later one fail.
pub(crate) struct Pending<T>(Receiver<Result<T>>);

impl<T> Pending<T> {
    pub fn ready(value: T) -> Self {
        let (done, result) = channel();
        let _ = done.send(Ok(value));
        Self(result)
    }

    pub fn wait(self) -> Result<T> {
        self.0
            .recv()
            .map_err(|_| Error::Launch("this rank's communication thread has ended".into()))?
    }
}

impl Queue {
    pub fn start(transport: Box<dyn Transport>, alarm: Arc<dyn Alarm>) -> Result<Self> {
        let (sender, jobs) = channel::<Job>();
        let (mut link, shared_alarm) = (Link::new(transport), alarm.clone());
        let thread = std::thread::Builder::new()
            .name("collectives".into())
            .spawn(move || jobs.into_iter().for_each(|job| job(&mut link, &*shared_alarm)))
            .map_err(|cause| {
                Error::Launch(format!("cannot start the communication thread: {cause}"))
            })?;
        Ok(Self { running: Some((sender, thread)), alarm })
    }

    /// `job` must not own a handle to this queue: dropping the last one waits for the queue's thread.
    pub fn push<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Link) -> Result<T> + Send + 'static,
    ) -> Pending<T> {
        let (done, result) = channel();
        let job: Job = Box::new(move |link, alarm| {
            let outcome = alarm
                .check()
                .and_then(|()| job(link))
                .inspect_err(|error| alarm.raise(&error.to_string()));
            let _ = done.send(outcome);
        });
        if let Some((sender, _)) = &self.running {
            // If the thread has ended, the job is dropped and `wait` says so.
            let _ = sender.send(job);
        }
        Pending(result)
    }
}

impl Drop for Queue {
    /// Finishes what is queued, since other ranks count on it.
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.running.take() {
            if std::thread::panicking() {
                self.alarm.raise("it panicked");
            }
            drop(sender);
            let _ = thread.join();
        }
    }
}
