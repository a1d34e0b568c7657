//! The thread that starts MPI, carries the abort signal while the rank is busy elsewhere, and ends MPI,
//! which only the thread that started it may do.

use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::library::{Buffers, Library, Operation, Tag};
use crate::comm::backend::abort::AbortSignal;
use crate::comm::backend::relay::{MAX_NOTE, Note, NoteChannel, Relay};
use crate::error::{Error, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How long a failed rank stays. mpirun kills every rank when one exits in failure, so the last notes need
/// time to be delivered, and the cause to be printed.
const LINGER: Duration = Duration::from_millis(300);

pub(super) struct Notes(Arc<Library>);

impl NoteChannel for Notes {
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
    pub abort_signal: Arc<Relay<Notes>>,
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
            let abort_signal = Arc::new(Relay::new(library.world.rank, Notes(library.clone())));
            let _ = started.send(Ok((library.clone(), abort_signal.clone())));
            loop {
                match finished.recv_timeout(POLL_INTERVAL) {
                    Ok(()) => return drop(library.finalize()),
                    Err(RecvTimeoutError::Timeout) => deliver(&abort_signal),
                    Err(RecvTimeoutError::Disconnected) => return linger(&abort_signal),
                }
            }
        };
        let thread = std::thread::Builder::new().name("mpi".into()).spawn(run);
        let thread =
            thread.map_err(|cause| Error::Launch(format!("cannot start MPI's thread: {cause}")))?;
        let (library, abort_signal) = start.recv().map_err(candle_core::Error::wrap)??;
        Ok(Self { library, abort_signal, running: Some((finish, thread)) })
    }

    /// Ends MPI. Every rank must call this, or none: finalizing waits for all.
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

fn deliver(abort_signal: &Relay<Notes>) {
    loop {
        match abort_signal.channel.0.try_receive(Tag::Note, MAX_NOTE) {
            Ok(Some(bytes)) => {
                Note::decode(&bytes).into_iter().for_each(|note| abort_signal.receive(note))
            }
            Ok(None) => return,
            Err(error) => return abort_signal.raise_error(&error),
        }
    }
}

fn linger(abort_signal: &Relay<Notes>) {
    let start = Instant::now();
    while start.elapsed() < LINGER {
        deliver(abort_signal);
        std::thread::sleep(POLL_INTERVAL);
    }
}
