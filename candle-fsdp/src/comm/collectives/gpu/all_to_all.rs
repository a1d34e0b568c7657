//! An all-to-all that stays on the GPU, as one group of sends and receives.

use candle_core::Tensor;
use candle_fsdp_kernels::gpu::Gpu;

use super::link::SideStreamWork;
use crate::comm::backend::Transfer;
use crate::comm::collectives::all_to_all::AllToAllPlan;
use crate::comm::collectives::group::Group;
use crate::comm::profile::Collective;
use crate::error::Result;
use crate::memory::{Buffer, read};

/// Fills `output` with the rows that come to this member. `rows` must be contiguous.
pub(crate) fn send_rows(
    group: &Group,
    compute: &dyn Gpu,
    plan: AllToAllPlan,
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
    for (member, (sent, received)) in plan.sent.iter().zip(&plan.received).enumerate() {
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
    let mut under_way = SideStreamWork::start(group, plan.description, move |link, call| {
        // SAFETY: both buffers are held until the compute stream has been told to wait for this.
        link.counted(call.members, Collective::AllToAll, |link| unsafe {
            link.transfer(call, Some(&ready), transfers)
        })
    });
    under_way.make_compute_wait()?;
    Ok(output)
}
