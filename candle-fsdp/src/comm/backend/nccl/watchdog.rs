//! A thread that aborts NCCL when the job has failed. A collective would otherwise wait for ever on the GPU,
//! and so would any thread that waits for the GPU.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use candle_fsdp_kernels::gpu::Event;
use parking_lot::Mutex;

use super::communicator::Communicator;
use crate::comm::backend::abort::AbortSignal;
use crate::comm::backend::stopwatch::Stopwatch;
use crate::comm::backend::transport::STACK;
use crate::error::{Error, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long to wait for NCCL to end. It has been known to hang then, and the process must still exit.
const SHUTDOWN_LIMIT: Duration = Duration::from_secs(10);

/// The handle of the watching thread. Dropping it aborts the communicators, which is also how they end
/// after a successful job.
pub(super) struct Watchdog {
    shared: Arc<Shared>,
    /// Dropping the sender ends the thread.
    running: Option<(Sender<()>, JoinHandle<()>)>,
}

struct Shared {
    abort_signal: Arc<dyn AbortSignal>,
    timeout: Duration,
    communicators: Mutex<Vec<Arc<Communicator>>>,
    /// The end of each collective that may still be running, oldest first, with its error if it is late.
    in_flight: Mutex<VecDeque<(Arc<dyn Event>, Error)>>,
}

impl Shared {
    /// `waiting_since` is when the oldest collective became the oldest.
    fn check(&self, waiting_since: &mut Option<Stopwatch>) -> Result<()> {
        let communicators = self.communicators.lock().clone();
        for communicator in communicators {
            communicator.check_health()?;
        }
        let mut in_flight = self.in_flight.lock();
        while let Some((end, _)) = in_flight.front() {
            if !end.is_done()? {
                let waited = waiting_since.get_or_insert_with(Stopwatch::start).elapsed();
                let late = (waited > self.timeout).then(|| in_flight.pop_front()).flatten();
                return late.map_or(Ok(()), |(_, error)| Err(error));
            }
            in_flight.pop_front();
            *waiting_since = None;
        }
        Ok(())
    }

    /// Aborts all communicators at once, since an abort waits for the stream, on which another communicator
    /// may be stuck.
    fn abort(&self) {
        let communicators = std::mem::take(&mut *self.communicators.lock());
        std::thread::scope(|scope| {
            for communicator in &communicators {
                let thread = std::thread::Builder::new().stack_size(STACK);
                // If no thread can be started, the communicator is aborted when it is dropped.
                let _ = thread.spawn_scoped(scope, || communicator.abort());
            }
        });
    }
}

impl Watchdog {
    pub fn start(abort_signal: Arc<dyn AbortSignal>, timeout: Duration) -> Result<Self> {
        let (communicators, in_flight) = (Mutex::default(), Mutex::default());
        let shared = Arc::new(Shared { abort_signal, timeout, communicators, in_flight });
        let (watched, (stop, stopped)) = (shared.clone(), channel());
        let patrol = move || {
            let mut waiting_since = None;
            while stopped.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                // The abort signal is raised before the abort, so that nobody trusts what an aborted
                // collective leaves behind.
                if watched.abort_signal.raised().is_some() {
                    watched.abort();
                } else if let Err(cause) = watched.check(&mut waiting_since) {
                    watched.abort_signal.raise_error(&cause);
                }
            }
            watched.abort();
        };
        let thread = std::thread::Builder::new()
            .name("nccl-watchdog".into())
            .stack_size(STACK)
            .spawn(patrol)
            .map_err(|cause| Error::Launch(format!("cannot start a thread for NCCL: {cause}")))?;
        Ok(Self { shared, running: Some((stop, thread)) })
    }

    pub fn watch(&self, communicator: Arc<Communicator>) {
        self.shared.communicators.lock().push(communicator);
    }

    /// Fails the job with `late` unless `end` comes within the timeout of the collective before it.
    pub fn expect(&self, end: Arc<dyn Event>, late: Error) {
        self.shared.in_flight.lock().push_back((end, late));
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let start = Instant::now();
            while !thread.is_finished() && start.elapsed() < SHUTDOWN_LIMIT {
                std::thread::sleep(POLL_INTERVAL / 50);
            }
        }
    }
}
