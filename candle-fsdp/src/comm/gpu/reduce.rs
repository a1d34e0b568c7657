//! Reducing gradients on the GPU: one grouped collective a unit, in place.

use std::sync::Arc;

use candle_core::Result;
use candle_fsdp_kernels::cpu::Values;
use candle_fsdp_kernels::gpu::{Event, Gpu, Span};
use candle_fsdp_kernels::{self as kernels, Input, Output};

use super::Transfer;
use crate::comm::fp8::{Summing, Term};
use crate::comm::link::Link;
use crate::comm::reduce::add_scaled;
use crate::comm::transport::Call;
use crate::comm::{Collective, Gradient, Group, Members, Reduction};
use crate::memory::{Buffer, Float, Place, dtype_of};

/// A reduction whose terms are ready when the event is. It owns them until the side stream is done.
struct Reducing {
    reduction: Reduction,
    /// In the wire's dtype, with a part for each member.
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

pub(in crate::comm) fn start_reduce(
    group: &Group,
    compute: &dyn Gpu,
    mut reduction: Reduction,
    gradients: Vec<Gradient>,
) -> Result<()> {
    if group.size() * reduction.replicas.size() == 1 {
        // Nothing travels between ranks, so nothing is to be rounded.
        reduction.wire = Float::F32;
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
                term(group.place(), gradient.whole.take(), early, reduction.wire, len)?,
                gradient,
            ));
        }
    }
    let reducing = Reducing { reduction, plain, in_fp8, ready: compute.record()? };
    group.start(move |link, members| {
        reducing
            .run(link, members)
            .inspect_err(|error| drop(link.gpu().map(|transport| transport.wind_down(error))))
    });
    Ok(())
}

/// A gradient times `factor`, as `len` elements of `wire`: itself if it can be, and zeros if there is none.
fn term(
    place: &Place,
    gradient: Option<Buffer>,
    factor: f32,
    wire: Float,
    len: usize,
) -> Result<Buffer> {
    match gradient {
        Some(whole) if whole.float() == wire && whole.len() == len && factor == 1. => Ok(whole),
        gradient => Buffer::filled(place, wire, len, |mut out| {
            let filled = gradient.as_ref().map_or(0, Buffer::len);
            kernels::clear(out.slice(filled..len))?;
            gradient.map_or(Ok(()), |whole| {
                kernels::scale(factor, whole.input(), out.narrow(0..filled))
            })
        }),
    }
}

impl Reducing {
    fn run(&self, link: &mut Link, members: &Members) -> crate::Result<()> {
        let (reduction, side) = (&self.reduction, link.gpu()?.side.clone());
        let bytes: usize = self
            .plain
            .iter()
            .map(|(_, gradient)| gradient.shard.len() * reduction.wire.size())
            .sum();
        let (name, wire) = (&reduction.name, dtype_of(reduction.wire).as_str());
        let call = Call::new(
            members,
            format!("the reduce-scatter of {name} in {wire} ({bytes} bytes a rank)"),
            0,
        );
        let mut parts = self.sum_plain(link, &call, &*side)?;
        side.wait(&self.ready)?;

        let mut terms = Vec::new();
        for gradient in &self.in_fp8 {
            let whole = gradient.whole.as_ref().map(|whole| whole.input().on_gpu()).transpose()?;
            // SAFETY: the side stream has waited for `ready`, and `self` outlives its work.
            let whole = whole.map(|whole| Input::Gpu(unsafe { whole.on(&*side) }));
            terms.extend(gradient.transit.fp8.map(|fp8| Term {
                fp8,
                whole,
                len: gradient.shard.len(),
            }));
        }
        let sums = Summing { link, side: Some(&*side), reduction }.sum(members, terms)?;
        for (sum, gradient) in sums.iter().zip(&self.in_fp8) {
            parts.push(Part {
                sum: sum.input().on_gpu()?,
                float: Float::F32,
                factor: reduction.factor,
                gradient,
            });
        }
        deliver(link, &call, parts)
    }

    /// The parts are for use behind `ready`.
    fn sum_plain<'a>(
        &'a self,
        link: &mut Link,
        call: &Call,
        side: &'a dyn Gpu,
    ) -> crate::Result<Vec<Part<'a>>> {
        let (members, float, [_, factor]) =
            (call.members, self.reduction.wire, self.reduction.factors(call.members));
        let (mut scatters, mut all_reduces, mut parts) = (Vec::new(), Vec::new(), Vec::new());
        for (term, gradient) in &self.plain {
            let (whole, len) = (term.input().on_gpu()?, gradient.shard.len());
            let own = whole.slice(members.me * len..(members.me + 1) * len);
            scatters.push(Transfer::ReduceScatter { float, len, whole: whole.address() });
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

/// Adds each part to its shard, on the GPU or on the host, and returns when all is done.
fn deliver(link: &mut Link, call: &Call, parts: Vec<Part>) -> crate::Result<()> {
    let transport = link.gpu()?;
    let (resident, offloaded): (Vec<_>, Vec<_>) =
        parts.into_iter().partition(|part| part.gradient.shard.place().gpu().is_some());
    for Part { sum, factor, gradient, .. } in resident {
        gradient.shard.add_in_place(|shard| {
            // SAFETY: the side stream has waited for `ready`. The compute stream does not touch a shard's
            // sum again until the end of backward, which waits for this job.
            let shard = unsafe { shard.on_gpu()?.on(&*transport.side) };
            kernels::scale(factor, Input::Gpu(sum), Output::Gpu(shard))
        })?;
    }
    // Only this waits under the timeout, and a copy's wait is safe once the collectives have ended.
    transport.finish(call)?;
    let mut copies = transport.staging.lend(offloaded, |part| part.gradient.shard.len());
    for (part, memory) in &mut copies {
        memory.start_download(part.sum, part.gradient.transit.pins_memory())?;
    }
    for (Part { float, factor, gradient, .. }, memory) in copies {
        add_scaled(Values::from_bytes(float, memory.bytes()?), factor, &gradient.shard)?;
    }
    Ok(())
}
