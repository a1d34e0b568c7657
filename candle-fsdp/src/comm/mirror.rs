//! The ranks of a rehearsal. Only the first exists; the others seem to say what it says, and send no tensors.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use candle_fsdp_kernels::gpu::Idle;

use super::gpu::GpuTransport;
use super::queue::Queue;
use super::transport::{AbortSignal, Call, Payload, Transport};
use super::{Group, Hardware, Members, Traffic, World};
use crate::error::Result;
use crate::memory::{Place, emulate};

struct FakeTransport(Option<GpuTransport>);

impl Transport for FakeTransport {
    fn exchange(&mut self, call: &Call, payload: &mut dyn Payload) -> Result<()> {
        if payload.is_bulk() {
            return Ok(());
        }
        let (mut stream, me) = (vec![0; call.len], call.members.me);
        if call.root.is_none_or(|root| root == me) {
            payload.write(me, 0, &mut stream);
        }
        payload.read(0..call.len, &vec![&*stream; call.members.size()]);
        Ok(())
    }

    fn on_gpu(&mut self) -> Option<&mut GpuTransport> {
        self.0.as_mut()
    }
}

#[derive(Default)]
struct OwnAlarm {
    cause: OnceLock<String>,
    reported: AtomicBool,
}

impl AbortSignal for OwnAlarm {
    fn raise(&self, cause: &str) {
        self.cause.get_or_init(|| cause.into());
    }

    fn raised(&self) -> Option<(usize, String)> {
        self.cause.get().map(|cause| (0, cause.clone()))
    }

    fn claim_report(&self) -> bool {
        !self.reported.swap(true, Ordering::Relaxed)
    }
}

/// Runs `body` as the first of `size` ranks, whose collectives all run on this thread.
pub(crate) fn as_first_rank<T>(
    size: usize,
    hardware: Hardware,
    body: impl FnOnce(&World) -> Result<T>,
) -> Result<T> {
    let alarm = Arc::new(OwnAlarm::default());
    let ranks =
        |gpu| Group::of_all(Queue::at_once(Box::new(FakeTransport(gpu)), alarm.clone()), 0, size);
    if hardware == Hardware::Cpu {
        return body(&World::of(ranks(None)));
    }
    let members = Members { ranks: (0..size).collect(), me: 0 };
    let (transport, gpu) = (GpuTransport::idle(members, alarm.clone()), Arc::new(Idle));
    emulate(gpu.clone(), || body(&World::of(ranks(Some(transport)).at(Place::Emulated(gpu)))))
}

impl Group {
    /// What this rank has sent in groups that are not all on the first host.
    pub(crate) fn traffic_past(&self, ranks_per_host: usize) -> Result<Traffic> {
        self.start(move |link, _| {
            let spans_hosts = |ranks: &[usize]| ranks.iter().any(|rank| *rank >= ranks_per_host);
            let far = link.traffic.iter().filter(|(ranks, _)| spans_hosts(ranks));
            Ok(far.fold(Traffic::default(), |sum, (_, one)| sum + *one))
        })
        .wait()
    }
}
