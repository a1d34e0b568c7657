//! The side stream as a [`Transport`], for the host's own small messages and for loading.

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use candle_fsdp_kernels::gpu::Gpu;

use super::staging::Staging;
use super::{Fabric, Transfer};
use crate::comm::Members;
use crate::comm::link::Route;
use crate::comm::transport::{ALIGNMENT, Alarm, Call, Header, Payload, Transport};
use crate::{Error, Result};

/// Bytes that pass through the GPU at a time, each way.
const STAGE: usize = 8 << 20;
/// A collective that has been aborted is given this long to let go of its memory.
const WIND_DOWN: Duration = Duration::from_secs(3);

pub(in crate::comm) struct GpuTransport {
    pub(super) side: Arc<dyn Gpu>,
    pub(super) fabric: Box<dyn Fabric>,
    pub(super) staging: Staging,
    world: Members,
    alarm: Arc<dyn Alarm>,
    timeout: Duration,
    /// What is sent, then what is received.
    stage: (u64, Box<dyn Any + Send>),
}

impl GpuTransport {
    pub(super) fn new(
        side: Arc<dyn Gpu>,
        fabric: Box<dyn Fabric>,
        world: Members,
        alarm: Arc<dyn Alarm>,
        timeout: Duration,
    ) -> Result<Self> {
        Ok(Self {
            stage: side.allocate(2 * STAGE)?,
            staging: Staging::default(),
            side,
            fabric,
            world,
            alarm,
            timeout,
        })
    }

    /// Fails unless every member is at this call. The fabric itself would hang, or mix up their data.
    pub(super) fn agree(&mut self, call: &Call) -> Result<()> {
        let headers = self.stage(call, Route::default(), size_of::<Header>(), &call.header())?;
        call.check(bytemuck::cast_slice(&headers))
    }

    /// Waits until the side stream has run all that is queued on it.
    pub(super) fn finish(&self, call: &Call) -> Result<()> {
        let (done, start) = (self.side.record()?, Instant::now());
        while !done.is_done()? {
            let mut outcome = self.alarm.check();
            if outcome.is_ok() && !call.patient && start.elapsed() > self.timeout {
                let (rank, seconds) = (self.world.me, self.timeout.as_secs_f64());
                let peers =
                    call.members.ranks.iter().copied().filter(|peer| *peer != rank).collect();
                outcome =
                    Err(Error::Timeout { rank, peers, seconds, call: call.description.clone() });
            }
            outcome.inspect_err(|error| self.wind_down(error))?;
            nap(start);
        }
        // One that was aborted ends too, with anything in its buffers.
        self.alarm.check()
    }

    /// Fails the job, and gives the side stream a while to let go of its memory.
    pub(super) fn wind_down(&self, cause: &Error) {
        self.alarm.raise(&cause.to_string());
        let (Ok(done), start) = (self.side.record(), Instant::now()) else { return };
        while done.is_done().is_ok_and(|done| !done) && start.elapsed() < WIND_DOWN {
            nap(start);
        }
    }

    /// `Link::move_bytes` through the GPU. The result is aligned for any float.
    fn stage(&mut self, call: &Call, route: Route, len: usize, input: &[u8]) -> Result<Vec<u64>> {
        let senders = if route.root.is_some() { 1 } else { call.members.size() };
        let (sent, received) = (self.stage.0, self.stage.0 + STAGE as u64);
        assert!(input.len().max(senders * len) <= STAGE);
        let mut output = vec![0; (senders * len).div_ceil(size_of::<u64>())];
        // SAFETY: the stage is this transport's own, and long enough. Only the side stream uses it.
        unsafe {
            self.side.upload(input, sent)?;
            self.fabric.queue(
                call.members,
                vec![Transfer::Move { route, len, input: sent, output: received }],
            )?;
            self.finish(call)?;
            self.side.download(received, bytemuck::cast_slice_mut(&mut output))?;
        }
        Ok(output)
    }
}

fn nap(waiting_since: Instant) {
    let (least, most) = (Duration::from_micros(10), Duration::from_millis(1));
    std::thread::sleep((waiting_since.elapsed() / 16).clamp(least, most));
}

impl Transport for GpuTransport {
    fn exchange(&mut self, call: &Call, payload: &mut dyn Payload) -> Result<()> {
        let (me, size) = (call.members.me, call.members.size());
        // A rank that is a group by itself needs no communicator for that.
        if size == 1 && self.world.size() > 1 {
            payload.read(0..call.len, &[&[]]);
            return Ok(());
        }
        self.agree(call)?;
        let route = Route { personal: call.personal, root: call.root, patient: call.patient };
        let senders = call.root.map_or(0..size, |root| root..root + 1);
        let streams = usize::from(senders.contains(&me)) * if call.personal { size } else { 1 };
        let step = STAGE / size / ALIGNMENT * ALIGNMENT;
        for chunk in (0..call.len).step_by(step).map(|at| at..call.len.min(at + step)) {
            let padded = chunk.len().next_multiple_of(ALIGNMENT);
            let mut input = vec![0u64; streams * padded / size_of::<u64>()];
            let input: &mut [u8] = bytemuck::cast_slice_mut(&mut input);
            for (to, out) in input.chunks_exact_mut(padded).enumerate() {
                payload.write(to, chunk.start, &mut out[..chunk.len()]);
            }
            let output = self.stage(call, route, padded, input)?;
            let mut streams: Vec<&[u8]> = vec![&[]; size];
            for (sender, bytes) in senders
                .clone()
                .zip(bytemuck::cast_slice(&output).chunks_exact(padded))
                .filter(|(sender, _)| *sender != me)
            {
                streams[sender] = &bytes[..chunk.len()];
            }
            payload.read(chunk, &streams);
        }
        Ok(())
    }

    fn on_gpu(&mut self) -> Option<&mut GpuTransport> {
        Some(self)
    }
}

impl Drop for GpuTransport {
    /// A fabric does not notice a rank that leaves, so ranks leave together. One that is still at a
    /// collective then gets an error at once, not after the timeout.
    fn drop(&mut self) {
        let world = self.world.clone();
        let call = Call { patient: true, ..Call::new(&world, "the end of its program".into(), 0) };
        if let Err(error) = self.alarm.check().and_then(|()| self.agree(&call)) {
            self.alarm.raise(&error.to_string());
        }
    }
}
