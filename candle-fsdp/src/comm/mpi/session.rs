//! The thread that starts MPI, carries the alarm while the rank is busy elsewhere, and ends MPI,
//! which only the thread that started it may do.

use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::library::{Buffers, Library, Operation, Tag};
use crate::comm::relay::{MAX_NOTE, Note, Relay, Wire};
use crate::comm::transport::AbortSignal;
use crate::error::{Error, Result};

const PULSE: Duration = Duration::from_millis(20);
/// mpirun kills every rank when one exits in failure, so the last notes need time to be delivered,
/// and the cause to be printed.
const LINGER: Duration = Duration::from_millis(300);

pub(super) struct Notes(Arc<Library>);

impl Wire for Notes {
    fn send(&self, note: &[u8]) {
        let world = self.0.world;
        for to in if world.rank == 0 { 1..world.size } else { 0..1 } {
            let send = Operation::Send { to, tag: Tag::Note };
            // Notes are sent only by a job that has failed, and mpirun ends that in any case.
            let _ = self.0.start(send, world, note.len(), Buffers::sending(note));
        }
    }
}

pub(super) struct Session {
    pub library: Arc<Library>,
    pub alarm: Arc<Relay<Notes>>,
    running: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Session {
    pub fn start() -> Result<Self> {
        let ((started, start), (finish, finished)) = (channel(), channel());
        let run = move || {
            let library = match Library::initialize() {
                Ok(library) => Arc::new(library),
                Err(error) => return drop(started.send(Err(error))),
            };
            let alarm = Arc::new(Relay::new(library.world.rank, Notes(library.clone())));
            let _ = started.send(Ok((library.clone(), alarm.clone())));
            loop {
                match finished.recv_timeout(PULSE) {
                    Ok(()) => return drop(library.finalize()),
                    Err(RecvTimeoutError::Timeout) => deliver(&alarm),
                    Err(RecvTimeoutError::Disconnected) => return linger(&alarm),
                }
            }
        };
        let thread = std::thread::Builder::new().name("mpi".into()).spawn(run);
        let thread =
            thread.map_err(|cause| Error::Launch(format!("cannot start MPI's thread: {cause}")))?;
        let (library, alarm) = start.recv().map_err(candle_core::Error::wrap)??;
        Ok(Self { library, alarm, running: Some((finish, thread)) })
    }

    /// Every rank must call it, or none: finalizing waits for all.
    pub fn finalize(&self) {
        if let Some((finish, _)) = &self.running {
            let _ = finish.send(());
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Some((finish, thread)) = self.running.take() {
            drop(finish);
            let _ = thread.join();
        }
    }
}

fn deliver(alarm: &Relay<Notes>) {
    loop {
        match alarm.wire.0.try_receive(Tag::Note, MAX_NOTE) {
            Ok(Some(bytes)) => {
                Note::decode(&bytes).into_iter().for_each(|note| alarm.receive(note))
            }
            Ok(None) => return,
            Err(error) => return alarm.raise_error(&error),
        }
    }
}

fn linger(alarm: &Relay<Notes>) {
    let start = Instant::now();
    while start.elapsed() < LINGER {
        deliver(alarm);
        std::thread::sleep(PULSE);
    }
}
