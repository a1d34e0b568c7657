//! The GPU collectives of a rehearsal, which move nothing.

use std::sync::Arc;

use candle_fsdp_kernels::gpu::Idle;

use super::{DeviceBackend, GpuTransport, Transfer};
use crate::comm::Members;
use crate::comm::transport::{AbortSignal, Call};
use crate::error::Result;

struct Nowhere;

impl DeviceBackend for Nowhere {
    fn agree(&mut self, _: &Call, _: &[u8]) -> Result<Vec<Vec<u8>>> {
        Ok(Vec::new())
    }

    unsafe fn queue(&mut self, _: &Call, _: Vec<Transfer>) -> Result<()> {
        Ok(())
    }
}

impl GpuTransport {
    pub(in crate::comm) fn idle(world: Members, alarm: Arc<dyn AbortSignal>) -> Self {
        Self::new(Arc::new(Idle), Box::new(Nowhere), world, alarm)
    }
}
