//! The one ordered queue that a rank's collectives leave from, and the thread that runs it.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;
use std::time::Instant;

use candle_fsdp_kernels::memory::ledger::Scope;
use parking_lot::Mutex;

use super::gpu::Reductions;
use super::link::Link;
use crate::comm::backend::{AbortSignal, STACK, Transport};
use crate::comm::profile::Recorder;
use crate::error::{Error, Result};

type Job = Box<dyn FnOnce(&mut Link, &dyn AbortSignal) + Send>;

pub(super) struct Queue {
    running: Option<(Sender<Job>, JoinHandle<()>)>,
    /// In a rehearsal there is no thread, and each job runs on this link as it is pushed.
    at_once: Option<Mutex<Link>>,
    pub abort_signal: Arc<dyn AbortSignal>,
    pub recorder: Arc<Recorder>,
    pub reductions: Reductions,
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
    pub fn start(
        transport: Box<dyn Transport>,
        abort_signal: Arc<dyn AbortSignal>,
    ) -> Result<Self> {
        let (sender, jobs) = channel::<Job>();
        let (mut link, shared_signal) = (Link::new(transport), abort_signal.clone());
        let thread = std::thread::Builder::new()
            .name("collectives".into())
            .stack_size(STACK)
            .spawn(move || jobs.into_iter().for_each(|job| job(&mut link, &*shared_signal)))
            .map_err(|cause| {
                Error::Launch(format!("cannot start the communication thread: {cause}"))
            })?;
        Ok(Self {
            running: Some((sender, thread)),
            at_once: None,
            abort_signal,
            recorder: Arc::default(),
            reductions: Reductions::default(),
        })
    }

    pub fn at_once(transport: Box<dyn Transport>, abort_signal: Arc<dyn AbortSignal>) -> Self {
        let at_once = Some(Mutex::new(Link::new(transport)));
        Self {
            running: None,
            at_once,
            abort_signal,
            recorder: Arc::default(),
            reductions: Reductions::default(),
        }
    }

    /// `job` must not own a handle to this queue: dropping the last one waits for the queue's thread.
    pub fn push<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Link) -> Result<T> + Send + 'static,
    ) -> Pending<T> {
        let ((done, result), recorder) = (channel(), self.recorder.if_on());
        let job: Job = Box::new(move |link, abort_signal| {
            let outcome = abort_signal
                .check()
                .and_then(|()| match recorder {
                    Some(recorder) => run_recorded(&recorder, link, job),
                    None => job(link),
                })
                .inspect_err(|error| abort_signal.raise_error(error));
            let _ = done.send(outcome);
        });
        if let Some((sender, _)) = &self.running {
            // If the thread has ended, the job is dropped and `wait` says so.
            let _ = sender.send(job);
        } else if let Some(link) = &self.at_once {
            let _scope = Scope::of_collective();
            job(&mut link.lock(), &*self.abort_signal);
        }
        Pending(result)
    }
}

impl Drop for Queue {
    /// Finishes what is queued, since other ranks count on it.
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.running.take() {
            if std::thread::panicking() {
                self.abort_signal.raise("it panicked");
            }
            drop(sender);
            let _ = thread.join();
        }
    }
}

/// Runs `job`, and records it under the description of its first call, if it makes one.
fn run_recorded<T>(recorder: &Recorder, link: &mut Link, job: impl FnOnce(&mut Link) -> T) -> T {
    let (start, sent_before) = (Instant::now(), link.sent);
    link.first_call = Some(String::new());
    let result = job(link);
    if let Some(name) = link.first_call.take().filter(|name| !name.is_empty()) {
        recorder.add(name, start, Some(link.sent - sent_before));
    }
    result
}
