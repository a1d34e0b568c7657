//! SIGTERM and Ctrl-C as a request to stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::{Error, Group, Result};

/// A handler cannot be taken back, so flags say when it is to act as if there were none.
#[derive(Default)]
struct Handlers {
    listeners: usize,
    requested: Arc<AtomicBool>,
    interrupt_kills: Arc<AtomicBool>,
    terminate_kills: Arc<AtomicBool>,
}

static HANDLERS: Mutex<Option<Handlers>> = Mutex::new(None);

impl Handlers {
    fn install() -> std::io::Result<Self> {
        let handlers = Self::default();
        // They run in this order, so a Ctrl-C arms the next one, not itself.
        flag::register_conditional_default(SIGINT, handlers.interrupt_kills.clone())?;
        flag::register(SIGINT, handlers.interrupt_kills.clone())?;
        flag::register(SIGINT, handlers.requested.clone())?;
        flag::register_conditional_default(SIGTERM, handlers.terminate_kills.clone())?;
        flag::register(SIGTERM, handlers.requested.clone())?;
        Ok(handlers)
    }

    fn reset(&self, signals_kill: bool) {
        self.requested.store(false, SeqCst);
        self.interrupt_kills.store(signals_kill, SeqCst);
        self.terminate_kills.store(signals_kill, SeqCst);
    }
}

/// While it lives, SIGTERM and a first Ctrl-C ask the job to stop, and do not end this process. A
/// second Ctrl-C ends it at once.
///
/// ```
/// # fn main() -> candle_fsdp::Result<()> {
/// # let world = candle_fsdp::World::single()?;
/// let stop = candle_fsdp::StopSignal::listen()?;
/// for step in 0..10 {
///     // Train for a step.
///     if stop.is_requested(&world)? {
///         break; // Every rank leaves after the same step, so they can save.
///     }
/// }
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct StopSignal(Arc<AtomicBool>);

impl StopSignal {
    /// Starts to listen. Do so once the model is loaded, as until then there is nothing to save.
    pub fn listen() -> Result<Self> {
        let mut installed = HANDLERS.lock();
        let handlers = installed.take().map_or_else(Handlers::install, Ok);
        let handlers = handlers
            .map_err(|cause| Error::Launch(format!("cannot listen for signals: {cause}")))?;
        let handlers = installed.insert(handlers);
        // A request stands for the rest of the process, or a loop over jobs would go on to the next.
        if handlers.listeners == 0 && !handlers.requested.load(SeqCst) {
            handlers.reset(false);
        }
        handlers.listeners += 1;
        Ok(Self(handlers.requested.clone()))
    }

    /// Whether any of `ranks` has had the signal. All of them must call it, and all get the same answer.
    pub fn is_requested(&self, ranks: &Group) -> Result<bool> {
        let own = [u8::from(self.has_come())];
        let all = ranks.start(move |link, members| {
            link.all_gather_bytes(members, "the check for a stop signal".into(), &own)
        });
        Ok(all.wait()?.contains(&1))
    }

    pub(super) fn has_come(&self) -> bool {
        self.0.load(SeqCst)
    }
}

impl Drop for StopSignal {
    fn drop(&mut self) {
        if let Some(handlers) = &mut *HANDLERS.lock() {
            handlers.listeners -= 1;
            // After a Ctrl-C, the launcher's SIGTERM may still be on its way.
            if handlers.listeners == 0 && !self.has_come() {
                handlers.reset(true);
            }
        }
    }
}
