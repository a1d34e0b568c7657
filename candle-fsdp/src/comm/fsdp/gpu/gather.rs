//! Gathering weights on the GPU: one grouped collective for each unit, in place.

use candle_core::Result;
use candle_fsdp_kernels::Output;
use candle_fsdp_kernels::cpu::{Target, ValuesMut};
use candle_fsdp_kernels::gpu::Gpu;

use crate::comm::backend::{GpuTransport, Route, Transfer};
use crate::comm::collectives::{Group, SideStreamWork};
use crate::comm::fsdp::gather::{Packing, Weight};
use crate::comm::profile::Collective;
use crate::memory::{Buffer, Place, read};

/// Unsharded weights that the side stream may still be writing.
pub(crate) struct GpuGathering {
    /// This field is dropped first: a prefetch that turns out not to be needed still writes its buffers.
    under_way: SideStreamWork,
    packed: Vec<(Packing, Buffer)>,
}

impl GpuGathering {
    pub fn wait(mut self) -> crate::error::Result<Vec<Buffer>> {
        self.under_way.make_compute_wait()?;
        let tensors = self.packed.into_iter().map(|(packing, packed)| packing.unpack(packed));
        Ok(tensors.collect::<Result<_>>()?)
    }
}

/// A shard on the host, and the address of its place in the unsharded weight.
struct Upload(Weight, Packing, u64);

pub(crate) fn start_gather(
    group: &Group,
    compute: &dyn Gpu,
    name: &str,
    weights: Vec<Weight>,
) -> Result<GpuGathering> {
    let packings: Vec<_> =
        weights.iter().map(|weight| Packing::of(weight, group.members())).collect();
    let (mut packed, mut uploads, mut transfers, mut bytes) =
        (Vec::new(), Vec::new(), Vec::new(), 0);
    for (weight, &packing) in weights.into_iter().zip(&packings) {
        let own = group.rank() * packing.len..(group.rank() + 1) * packing.len;
        let mut unsharded =
            Buffer::unfilled(group.place(), packing.float, group.size() * packing.len)?;
        let span = unsharded.input().on_gpu()?;
        let (output, input, len) =
            (span.address(), span.slice(own.clone()).address(), packing.len * packing.float.size());
        if Place::holding(&weight.shard)?.gpu().is_some() {
            // The shard is copied to this rank's part here, so the side stream never reads a shard, and the
            // shard may change afterwards.
            packing.pack(read(&weight.shard)?.input(), unsharded.output(false).narrow(own))?;
        } else {
            uploads.push(Upload(weight, packing, input));
        }
        transfers.extend((len > 0).then_some(Transfer::Move {
            route: Route::default(),
            len,
            input,
            output,
        }));
        packed.push((packing, unsharded));
        bytes += len;
    }
    if group.size() == 1 && uploads.is_empty() {
        return Ok(GpuGathering { under_way: SideStreamWork::nothing(), packed });
    }
    let description =
        format!("the all-gather of {} ({bytes} bytes a rank)", Packing::describe(name, &packings));
    let ready = compute.record()?;
    let under_way = SideStreamWork::start(group, description, move |link, call| {
        if !uploads.is_empty() {
            link.gpu()?.side.wait(&ready)?;
            // SAFETY: `GpuGathering` owns the buffers, and lets go of them only behind the side stream.
            unsafe { link.gpu()?.upload(uploads)? };
        }
        if call.members.size() == 1 {
            return Ok(());
        }
        // SAFETY: as above.
        link.counted(call.members, Collective::AllGather, |link| unsafe {
            link.transfer(call, Some(&ready), transfers)
        })
    });
    Ok(GpuGathering { under_way, packed })
}

impl GpuTransport {
    /// Packs each shard on the CPU and copies it to the GPU. Packing first means that no more bytes cross
    /// to the GPU than will leave it, and it overlaps with the copy of the shard before.
    ///
    /// # Safety
    /// As for `DeviceBackend::queue`, of each packed shard at its address.
    unsafe fn upload(&mut self, uploads: Vec<Upload>) -> Result<()> {
        for (Upload(weight, packing, address), memory) in
            self.staging.lend(uploads, |upload| upload.1.len)
        {
            let pinned_for = weight.transfer_options.pins_memory().then_some(&*self.side);
            let bytes = memory.resize(packing.len * packing.float.size(), pinned_for)?;
            let out = Target::new(ValuesMut::from_bytes(packing.float, bytes), false);
            packing.pack(read(&weight.shard)?.input(), Output::Cpu(out))?;
            // SAFETY: the caller's promise.
            unsafe { memory.start_upload(&*self.side, address)? };
        }
        Ok(())
    }
}
