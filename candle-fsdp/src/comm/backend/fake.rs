//! The back end of a rehearsal. Only rank 0 exists. The other ranks seem to send the same small messages as
//! it does, and tensors are not moved.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use candle_fsdp_kernels::gpu::Idle;

use super::abort::AbortSignal;
use super::call::{Call, Members};
use super::gpu::{DeviceBackend, GpuTransport, Transfer};
use super::transport::{Connection, Payload, Transport};
use crate::error::Result;
use crate::memory::Place;

/// Connects as the first of `size` ranks. They are GPU ranks if `gpu`, which runs nothing, is given.
pub(crate) fn connect(size: usize, gpu: Option<Arc<Idle>>) -> Connection {
    let (world, abort_signal) = (Members::all(0, size), Arc::new(LocalAbortSignal::default()));
    let on_gpu = gpu.clone().map(|side| {
        GpuTransport::new(side, Box::new(FakeDeviceBackend), world.clone(), abort_signal.clone())
    });
    let place = gpu.map_or(Place::Cpu, |gpu| Place::Emulated(gpu));
    Connection { transport: Box::new(FakeTransport(on_gpu)), abort_signal, world, place }
}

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
struct LocalAbortSignal {
    cause: OnceLock<String>,
    reported: AtomicBool,
}

impl AbortSignal for LocalAbortSignal {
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

struct FakeDeviceBackend;

impl DeviceBackend for FakeDeviceBackend {
    fn agree(&mut self, _: &Call, _: &[u8]) -> Result<Vec<Vec<u8>>> {
        Ok(Vec::new())
    }

    unsafe fn queue(&mut self, _: &Call, _: Vec<Transfer>) -> Result<()> {
        Ok(())
    }
}
