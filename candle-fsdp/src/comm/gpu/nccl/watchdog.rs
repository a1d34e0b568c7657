//! A thread that ends NCCL's waiting when the job has failed. NCCL itself would wait for ever.

use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use candle_core::cuda::cudarc::driver::CudaStream;
use parking_lot::Mutex;

use super::communicator::Communicator;
use crate::comm::Members;
use crate::comm::transport::Alarm;
use crate::{Error, Result};

const PULSE: Duration = Duration::from_millis(50);

const FAREWELL: Duration = Duration::from_secs(10);

pub(super) struct Watchdog {
    shared: Arc<Shared>,
    /// Dropping the sender ends the thread.
    running: Option<(Sender<()>, JoinHandle<()>)>,
}

struct Shared {
    alarm: Arc<dyn Alarm>,
    timeout: Duration,
    communicators: Mutex<Vec<Arc<Communicator>>>,
    /// When the call that is blocking the queue's thread began.
    blocked_since: Mutex<Option<Instant>>,
}

impl Shared {
    fn patrol(&self) {
        let communicators = self.communicators.lock().clone();
        if let Err(error) =
            communicators.iter().try_for_each(|communicator| communicator.check_health())
        {
            self.alarm.raise(&error.to_string());
        }
        if self.blocked_since.lock().is_some_and(|since| since.elapsed() > self.timeout) {
            self.alarm.raise(&format!(
                "NCCL waited {:?} to reach the other ranks; CANDLE_FSDP_TIMEOUT sets this limit",
                self.timeout
            ));
        }
        if self.alarm.raised().is_some() {
            // Together: an abort waits for the stream, on which another's collective may be stuck.
            std::thread::scope(|scope| {
                communicators
                    .iter()
                    .for_each(|communicator| drop(scope.spawn(|| communicator.abort())))
            });
            self.communicators.lock().clear();
        }
    }
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    std::thread::Builder::new()
        .name(name.into())
        .stack_size(crate::comm::queue::STACK)
        .spawn(work)
        .map_err(|cause| Error::Launch(format!("cannot start a thread for NCCL: {cause}")))
}

impl Watchdog {
    pub fn start(alarm: Arc<dyn Alarm>, timeout: Duration) -> Result<Self> {
        let shared = Arc::new(Shared {
            alarm,
            timeout,
            communicators: Mutex::default(),
            blocked_since: Mutex::default(),
        });
        let (watched, (stop, stopped)) = (shared.clone(), channel());
        let thread = spawn("nccl-watchdog", move || {
            while stopped.recv_timeout(PULSE) == Err(RecvTimeoutError::Timeout) {
                watched.patrol();
            }
            watched.patrol();
            // In the order that they were made in, which is the same on all their ranks.
            watched.communicators.lock().drain(..).for_each(|communicator| communicator.destroy());
        })?;
        Ok(Self { shared, running: Some((stop, thread)) })
    }

    /// Runs a call that may block, and aborts it after the timeout.
    pub fn timed<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        *self.shared.blocked_since.lock() = Some(Instant::now());
        let result = call();
        *self.shared.blocked_since.lock() = None;
        // If it was aborted, the reason for that is the one to tell.
        self.shared.alarm.check().and(result)
    }

    /// A new communicator, which is watched from then on. Connecting cannot be aborted, so it runs on a
    /// thread that is left behind if the job fails.
    pub fn connect(
        &self,
        stream: &Arc<CudaStream>,
        members: &Members,
        id: &[u8],
    ) -> Result<Arc<Communicator>> {
        let (stream, members, id, (done, outcome)) =
            (stream.clone(), members.clone(), id.to_vec(), channel());
        spawn("nccl-connect", move || {
            drop(done.send(Communicator::connect(&stream, members, &id)))
        })?;
        let communicator = Arc::new(self.timed(|| {
            loop {
                match outcome.recv_timeout(PULSE) {
                    Ok(connected) => return connected,
                    Err(RecvTimeoutError::Timeout) => self.shared.alarm.check()?,
                    Err(RecvTimeoutError::Disconnected) => {
                        return Err(Error::Launch("connecting NCCL's ranks panicked".into()));
                    }
                }
            }
        })?);
        self.shared.communicators.lock().push(communicator.clone());
        Ok(communicator)
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            // NCCL has been known to hang as it ends, and the process must still be able to.
            let start = Instant::now();
            while !thread.is_finished() && start.elapsed() < FAREWELL {
                std::thread::sleep(PULSE / 10);
            }
        }
    }
}
