//! Signals as a request to stop.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};

use parking_lot::Mutex;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::flag;

use crate::comm::Group;
use crate::error::{Error, Result};

/// The signals that ask for a stop. Schedulers announce the end of a job's time with the last two.
const SIGNALS: [i32; 5] = [SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2];
/// A process that a signal stopped exits with this plus the signal's number, as shells have it.
const STOPPED: u8 = 128;

/// The state of the signal handlers. A handler cannot be removed, so flags say when it is to act as if
/// there were none.
#[derive(Default)]
struct Handlers {
    listeners: usize,
    /// The number of the last signal, or 0.
    received: Arc<AtomicUsize>,
    interrupt_kills: Arc<AtomicBool>,
    others_kill: Arc<AtomicBool>,
}

static HANDLERS: Mutex<Option<Handlers>> = Mutex::new(None);
/// The signal that this process's ranks have agreed to stop for, or 0.
static AGREED: AtomicU8 = AtomicU8::new(0);

impl Handlers {
    fn install() -> std::io::Result<Self> {
        let handlers = Self::default();
        // `nohup` ignores SIGHUP, so that the job outlives its terminal.
        for signal in SIGNALS.into_iter().filter(|signal| *signal != SIGHUP || !is_ignored(SIGHUP))
        {
            let kills =
                if signal == SIGINT { &handlers.interrupt_kills } else { &handlers.others_kill };
            flag::register_conditional_default(signal, kills.clone())?;
            flag::register_usize(signal, handlers.received.clone(), signal as usize)?;
        }
        // Handlers run in this order, so a Ctrl-C arms the next one, not itself.
        flag::register(SIGINT, handlers.interrupt_kills.clone())?;
        Ok(handlers)
    }

    fn reset(&self, signals_kill: bool) {
        self.received.store(0, SeqCst);
        self.interrupt_kills.store(signals_kill, SeqCst);
        self.others_kill.store(signals_kill, SeqCst);
    }
}

fn is_ignored(signal: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok())
        .is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}

/// The exit status for the signal, if [`StopSignal::is_requested`] has told this rank to stop.
pub(super) fn agreed_status() -> Option<u8> {
    Some(AGREED.load(SeqCst)).filter(|signal| *signal > 0).map(|signal| STOPPED + signal)
}

pub(super) fn status_of(signal: i32) -> u8 {
    STOPPED + signal as u8
}

pub(super) fn is_status_of_a_stop(status: i32) -> bool {
    SIGNALS.contains(&(status - i32::from(STOPPED)))
}

/// While it lives, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2 and a first Ctrl-C ask the job to stop, and do not
/// end this process. A second Ctrl-C ends it at once.
///
/// A [`Job`](super::Job) whose ranks were told to stop exits with 128 plus the signal's number.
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
pub struct StopSignal(Arc<AtomicUsize>);

impl StopSignal {
    /// Starts to listen. Do so once the model is loaded, as until then there is nothing to save.
    pub fn listen() -> Result<Self> {
        let mut installed = HANDLERS.lock();
        let handlers = installed.take().map_or_else(Handlers::install, Ok);
        let handlers = handlers
            .map_err(|cause| Error::Launch(format!("cannot listen for signals: {cause}")))?;
        let handlers = installed.insert(handlers);
        // A request stands for the rest of the process, or a loop over jobs would go on to the next.
        if handlers.listeners == 0 && handlers.received.load(SeqCst) == 0 {
            handlers.reset(false);
        }
        handlers.listeners += 1;
        Ok(Self(handlers.received.clone()))
    }

    /// Whether any of `ranks` has had the signal. All of them must call it, and all get the same answer.
    pub fn is_requested(&self, ranks: &Group) -> Result<bool> {
        let own = [self.0.load(SeqCst) as u8];
        let all = ranks.start(move |link, members| {
            link.all_gather_bytes(members, "the check for a stop signal".into(), &own)
        });
        let signal = all.wait()?.into_iter().find(|signal| *signal > 0);
        Ok(signal.inspect(|signal| AGREED.store(*signal, SeqCst)).is_some())
    }

    /// The last signal that came to this process.
    pub(super) fn received(&self) -> Option<i32> {
        Some(self.0.load(SeqCst) as i32).filter(|signal| *signal > 0)
    }
}

impl Drop for StopSignal {
    fn drop(&mut self) {
        if let Some(handlers) = &mut *HANDLERS.lock() {
            handlers.listeners -= 1;
            // After a Ctrl-C, the launcher's SIGTERM may still be on its way.
            if handlers.listeners == 0 && self.received().is_none() {
                handlers.reset(true);
            }
        }
    }
}
