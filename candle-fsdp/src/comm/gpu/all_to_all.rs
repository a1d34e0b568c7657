//! An all-to-all that stays on the GPU, as one group of sends and receives.

use candle_core::Tensor;
use candle_fsdp_kernels::gpu::Gpu;

use super::Transfer;
use super::link::UnderWay;
use crate::comm::all_to_all::Shipment;
use crate::comm::{Collective, Group};
use crate::error::Result;
use crate::memory::{Buffer, read};

/// Fills `output`. The rows are contiguous.
pub(in crate::comm) fn send_rows(
    group: &Group,
    compute: &dyn Gpu,
    shipment: Shipment,
    rows: &Tensor,
    output: Buffer,
) -> Result<Buffer> {
    let rows = read(rows)?;
    if group.size() == 1 {
        let mut output = output;
        candle_fsdp_kernels::copy(rows.input(), output.output(false))?;
        return Ok(output);
    }
    let (from, to) = (rows.input().on_gpu()?.address(), output.input().on_gpu()?.address());
    let mut transfers = Vec::new();
    for (member, (sent, received)) in shipment.sent.iter().zip(&shipment.received).enumerate() {
        transfers.extend([
            Transfer::Send { to: member, len: sent.len(), input: from + sent.start as u64 },
            Transfer::Receive {
                from: member,
                len: received.len(),
                output: to + received.start as u64,
            },
        ]);
    }
    let ready = compute.record()?;
    let mut under_way = UnderWay::start(group, shipment.description, move |link, call| {
        // SAFETY: both buffers are held until the compute stream has been told to wait for this.
        link.counted(call.members, Collective::AllToAll, |link| unsafe {
            link.transfer(call, Some(&ready), transfers)
        })
    });
    under_way.hold_back_compute()?;
    Ok(output)
}
