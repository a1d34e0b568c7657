//! Gathering weights and reducing gradients without leaving the GPU: one grouped collective a unit,
//! in place.
//!
//! Every buffer is allocated, written and freed in the compute stream's order. So the side stream first
//! waits for an event that is recorded after the last of those writes, and a buffer is not handed back,
//! or dropped, until the compute stream or the host has waited for the collective.

use std::sync::Arc;

use candle_core::Result;
use candle_fsdp_kernels as kernels;
use candle_fsdp_kernels::gpu::{self, Event, Gpu};

use super::{GpuTransport, Transfer};
use crate::comm::link::{Link, Route};
use crate::comm::transport::Call;
use crate::comm::{Gradient, Group, Members, Pending, Reduction, Weight};
use crate::memory::{Buffer, Float, Place, dtype_of, read};

/// Whole weights that the side stream may still be writing.
pub(crate) struct Arriving {
    wholes: Vec<Buffer>,
    /// The end of the all-gather, once that is queued.
    done: Option<(Pending<Arc<dyn Event>>, Place)>,
}

impl Arriving {
    /// The host waits only until the all-gather is queued. The compute stream waits for the rest.
    pub fn wait(mut self) -> crate::Result<Vec<Buffer>> {
        self.hold_back_compute()?;
        Ok(std::mem::take(&mut self.wholes))
    }

    fn hold_back_compute(&mut self) -> crate::Result<()> {
        let Some((done, place)) = self.done.take() else { return Ok(()) };
        let done = done.wait()?;
        Ok(place.gpu().map_or(Ok(()), |compute| compute.wait(&done))?)
    }
}

impl Drop for Arriving {
    /// A prefetch that turns out not to be needed still writes its buffers.
    fn drop(&mut self) {
        let _ = self.hold_back_compute();
    }
}

fn transport(link: &mut Link) -> Result<&mut GpuTransport> {
    link.0
        .on_gpu()
        .ok_or_else(|| gpu::fault("a collective", "these ranks were not started on GPUs"))
}

fn call<'a>(members: &'a Members, what: &str, len: usize) -> Call<'a> {
    Call {
        members,
        description: format!("{what} ({len} bytes a rank)"),
        len,
        personal: false,
        root: None,
        patient: false,
    }
}

pub(in crate::comm) fn start_gather(
    group: &Group,
    compute: &dyn Gpu,
    name: &str,
    weights: &[Weight],
) -> Result<Arriving> {
    let (mut wholes, mut transfers, mut bytes) = (Vec::new(), Vec::new(), 0);
    for weight in weights {
        let shard_len = weight.shard.elem_count();
        let (own, len) = (
            group.rank() * shard_len..(group.rank() + 1) * shard_len,
            shard_len * weight.float.size(),
        );
        // The cast writes this rank's part, so the side stream never reads a shard, which may then change.
        let whole =
            Buffer::filled(group.place(), weight.float, group.size() * shard_len, |whole| {
                kernels::copy(read(&weight.shard)?.input(), whole.narrow(own.clone()))
            })?;
        let span = whole.input().on_gpu()?;
        let transfer = Transfer::Move {
            route: Route::default(),
            len,
            input: span.slice(own).address(),
            output: span.address(),
        };
        transfers.extend((len > 0).then_some(transfer));
        wholes.push(whole);
        bytes += len;
    }
    if group.size() == 1 {
        return Ok(Arriving { wholes, done: None });
    }
    let (ready, what) = (compute.record()?, format!("the all-gather of {name}"));
    let same = what.clone();
    let done = group.start(move |link, members| {
        let transport = transport(link)?;
        transport.agree(&call(members, &what, bytes))?;
        // SAFETY: `Arriving` owns the buffers, and lets go of them only behind the event.
        unsafe { transport.queue(members, &ready, transfers) }
    });
    group.start(move |link, members| transport(link)?.finish(&call(members, &same, bytes)));
    Ok(Arriving { wholes, done: Some((done, group.place().clone())) })
}

pub(in crate::comm) fn start_reduce(
    group: &Group,
    compute: &dyn Gpu,
    reduction: Reduction,
    gradients: Vec<Gradient>,
) -> Result<()> {
    let mut terms = Vec::new();
    for Gradient { whole, shard } in
        gradients.into_iter().filter(|gradient| gradient.shard.len() > 0)
    {
        // The sum is allocated here, ahead of the event, not on the queue's thread.
        shard.add_in_place(|_| Ok(()))?;
        terms.push((
            padded(group.place(), whole, reduction.wire, group.size() * shard.len())?,
            shard,
        ));
    }
    let ready = compute.record()?;
    group.start(move |link, members| {
        let Reduction { name, wire: float, replicas, factor } = reduction;
        let (mut scatters, mut sums, mut own_parts) = (Vec::new(), Vec::new(), Vec::new());
        for (term, shard) in &terms {
            let (whole, len) = (term.input().on_gpu()?, shard.len());
            let own = whole.slice(members.me * len..(members.me + 1) * len);
            scatters.push(Transfer::ReduceScatter { float, len, whole: whole.address() });
            sums.push(Transfer::AllReduce { float, len, values: own.address() });
            own_parts.push((own, shard));
        }
        let bytes = terms.iter().map(|(_, shard)| shard.len() * float.size()).sum();
        let what = format!("the reduce-scatter of {name} in {}", dtype_of(float).as_str());
        let transport = transport(link)?;
        let stages = [(members, scatters), (&replicas, sums)]
            .into_iter()
            .filter(|(members, _)| members.size() > 1);
        let queued = stages.into_iter().try_for_each(|(members, transfers)| {
            transport.agree(&call(members, &what, bytes))?;
            // SAFETY: this job owns the terms, and does not end before `finish`, even on an error.
            unsafe { transport.queue(members, &ready, transfers) }.map(drop)
        });
        let added = queued.and_then(|()| {
            let side = &*transport.side;
            // SAFETY: the side stream has waited for `ready`. The compute stream does not touch a shard's
            // sum again until the end of backward, which waits for this job.
            let add = |own: gpu::Span, sum: gpu::SpanMut| unsafe {
                gpu::scale(own.on(side), factor, sum.on(side))
            };
            Ok(own_parts
                .into_iter()
                .try_for_each(|(own, shard)| shard.add_in_place(|sum| add(own, sum.on_gpu()?)))?)
        });
        added.and(transport.finish(&call(members, &what, bytes)))
    });
    Ok(())
}

/// A gradient as `len` elements of `wire`: itself if it can be, and zeros if there is none.
fn padded(place: &Place, gradient: Option<Buffer>, wire: Float, len: usize) -> Result<Buffer> {
    match gradient {
        Some(whole) if whole.float() == wire && whole.len() == len => Ok(whole),
        gradient => Buffer::filled(place, wire, len, |mut out| {
            let filled = gradient.as_ref().map_or(0, Buffer::len);
            kernels::clear(out.slice(filled..len))?;
            gradient.map_or(Ok(()), |whole| kernels::copy(whole.input(), out.narrow(0..filled)))
        }),
    }
}
