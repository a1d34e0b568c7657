//! Reducing gradients on the GPU: one grouped collective for each unit, in place.

use std::sync::Arc;

use candle_core::Result;
use candle_fsdp_kernels::cpu::Values;
use candle_fsdp_kernels::gpu::{Event, Gpu, Span};
use candle_fsdp_kernels::{self as kernels, Input, Output};

use crate::comm::backend::{Call, Transfer};
use crate::comm::collectives::{Group, Link, SideStreamWork};
use crate::comm::fsdp::fp8::{Fp8Reducer, Term};
use crate::comm::fsdp::reduce::{Gradient, Reduction, add_scaled};
use crate::comm::profile::Collective;
use crate::memory::{Buffer, Float, Place, dtype_of};

/// A reduction on the side stream. Its terms are complete at the event `ready`, and it owns them until the
/// side stream is done.
struct GpuReduction {
    reduction: Reduction,
    /// The terms that do not travel in fp8, in the reduce dtype, with a part for each member.
    plain: Vec<(Buffer, Gradient)>,
    in_fp8: Vec<Gradient>,
    ready: Arc<dyn Event>,
}

/// This rank's part of a sum, which is yet to be multiplied and added to the gradient's shard.
struct Part<'a> {
    sum: Span<'a>,
    float: Float,
    factor: f32,
    gradient: &'a Gradient,
}

pub(crate) fn start_reduce(
    group: &Group,
    compute: &dyn Gpu,
    mut reduction: Reduction,
    gradients: Vec<Gradient>,
) -> Result<()> {
    if group.size() * reduction.replicas.size() == 1 {
        // Nothing travels between ranks, so nothing is to be rounded.
        reduction.reduce_dtype = Float::F32;
    }
    let (mut plain, mut in_fp8, [early, _]) =
        (Vec::new(), Vec::new(), reduction.factors(group.members()));
    for mut gradient in gradients.into_iter().filter(|gradient| gradient.shard.len() > 0) {
        if gradient.shard.place().gpu().is_some() {
            // The sum is allocated here, ahead of the event, not on the queue's thread.
            gradient.shard.add_in_place(|_| Ok(()))?;
        }

        if reduction.fp8_of(&gradient, group.members()).is_some() {
            in_fp8.push(gradient);
        } else {
            let len = group.size() * gradient.shard.len();
            plain.push((
                term(group.place(), gradient.unsharded.take(), early, reduction.reduce_dtype, len)?,
                gradient,
            ));
        }
    }
    let (name, reduce_dtype) = (&reduction.name, reduction.reduce_dtype);
    let bytes: usize =
        plain.iter().map(|(_, gradient)| gradient.shard.len() * reduce_dtype.size()).sum();
    let description = format!(
        "the reduce-scatter of {name} in {} ({bytes} bytes a rank)",
        dtype_of(reduce_dtype).as_str()
    );
    let gpu_reduction =
        Arc::new(GpuReduction { reduction, plain, in_fp8, ready: compute.record()? });
    let queued = gpu_reduction.clone();
    let under_way =
        SideStreamWork::start(group, description, move |link, call| queued.run(link, call));
    let held = gpu_reduction.bytes();
    Ok(group.reductions().push(under_way, gpu_reduction, held)?)
}

/// A gradient times `factor`, as `len` elements of `reduce_dtype`. The buffer is reused if it needs no
/// change, and a missing gradient becomes zeros.
fn term(
    place: &Place,
    gradient: Option<Buffer>,
    factor: f32,
    reduce_dtype: Float,
    len: usize,
) -> Result<Buffer> {
    match gradient {
        Some(unsharded)
            if unsharded.float() == reduce_dtype && unsharded.len() == len && factor == 1. =>
        {
            Ok(unsharded)
        }
        gradient => Buffer::filled(place, reduce_dtype, len, |mut out| {
            let filled = gradient.as_ref().map_or(0, Buffer::len);
            kernels::clear(out.slice(filled..len))?;
            gradient.map_or(Ok(()), |unsharded| {
                kernels::scale(factor, unsharded.input(), out.narrow(0..filled))
            })
        }),
    }
}

impl GpuReduction {
    /// The memory that the terms hold.
    fn bytes(&self) -> usize {
        let plain = self.plain.iter().map(|(term, _)| term);
        let terms =
            plain.chain(self.in_fp8.iter().filter_map(|gradient| gradient.unsharded.as_ref()));
        terms.map(|term| term.len() * term.float().size()).sum()
    }

    fn run(&self, link: &mut Link, call: &Call) -> crate::error::Result<()> {
        let (reduction, members, side) = (&self.reduction, call.members, link.gpu()?.side.clone());
        let mut parts = self.sum_plain(link, call, &*side)?;
        side.wait(&self.ready)?;

        let mut terms = Vec::new();
        for gradient in &self.in_fp8 {
            let unsharded = gradient
                .unsharded
                .as_ref()
                .map(|unsharded| unsharded.input().on_gpu())
                .transpose()?;
            // SAFETY: the side stream has waited for `ready`, and `self` outlives its work.
            let unsharded = unsharded.map(|unsharded| Input::Gpu(unsafe { unsharded.on(&*side) }));
            terms.extend(gradient.transfer_options.fp8.map(|fp8| Term {
                fp8,
                unsharded,
                len: gradient.shard.len(),
            }));
        }
        let sums = Fp8Reducer { link, side: Some(&*side), reduction }.sum(members, terms)?;
        for (sum, gradient) in sums.iter().zip(&self.in_fp8) {
            parts.push(Part {
                sum: sum.input().on_gpu()?,
                float: Float::F32,
                factor: reduction.factor,
                gradient,
            });
        }
        deliver(link, parts)
    }

    /// Queues the sums of the terms that are not in fp8. The parts may be used only behind `ready`.
    fn sum_plain<'a>(
        &'a self,
        link: &mut Link,
        call: &Call,
        side: &'a dyn Gpu,
    ) -> crate::error::Result<Vec<Part<'a>>> {
        let (members, float, [_, factor]) =
            (call.members, self.reduction.reduce_dtype, self.reduction.factors(call.members));
        let (mut scatters, mut all_reduces, mut parts) = (Vec::new(), Vec::new(), Vec::new());
        for (term, gradient) in &self.plain {
            let (unsharded, len) = (term.input().on_gpu()?, gradient.shard.len());
            let own = unsharded.slice(members.me * len..(members.me + 1) * len);
            scatters.push(Transfer::ReduceScatter { float, len, unsharded: unsharded.address() });
            all_reduces.push(Transfer::AllReduce { float, len, values: own.address() });
            // SAFETY: the caller waits for `ready`, and `self` outlives the side stream's work.
            parts.push(Part { sum: unsafe { own.on(side) }, float, factor, gradient });
        }
        for (members, kind, transfers) in [
            (members, Collective::ReduceScatter, scatters),
            (&self.reduction.replicas, Collective::AllReduce, all_reduces),
        ] {
            if members.size() > 1 && !transfers.is_empty() {
                let call = Call::new(members, call.description.clone(), 0);
                // SAFETY: `self` owns the terms, and outlives the side stream's work, even on an error.
                link.counted(members, kind, |link| unsafe {
                    link.transfer(&call, Some(&self.ready), transfers)
                })?;
            }
        }
        Ok(parts)
    }
}

/// Adds each part to its shard, on the GPU or on the host. It waits for the GPU only if a shard is on the
/// host.
fn deliver(link: &mut Link, parts: Vec<Part>) -> crate::error::Result<()> {
    let transport = link.gpu()?;
    let (resident, offloaded): (Vec<_>, Vec<_>) =
        parts.into_iter().partition(|part| part.gradient.shard.place().gpu().is_some());
    for Part { sum, factor, gradient, .. } in resident {
        gradient.shard.add_in_place(|shard| {
            // SAFETY: the side stream has waited for `ready`. The compute stream does not touch a shard's
            // sum again until the end of backward, which holds it back for this.
            let shard = unsafe { shard.on_gpu()?.on(&*transport.side) };
            kernels::scale(factor, Input::Gpu(sum), Output::Gpu(shard))
        })?;
    }
    let mut copies = transport.staging.lend(offloaded, |part| part.gradient.shard.len());
    for (part, memory) in &mut copies {
        memory.start_download(part.sum, part.gradient.transfer_options.pins_memory())?;
    }
    for (Part { float, factor, gradient, .. }, memory) in copies {
        add_scaled(Values::from_bytes(float, memory.bytes()?), factor, &gradient.shard)?;
    }
    Ok(())
}
