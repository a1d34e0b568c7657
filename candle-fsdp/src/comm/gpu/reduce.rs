//! Reducing gradients on the GPU: one grouped collective a unit, in place.

use std::collections::VecDeque;
use std::sync::Arc;

use candle_core::Result;
use candle_fsdp_kernels::cpu::Values;
use candle_fsdp_kernels::gpu::{Event, Gpu, Span};
use candle_fsdp_kernels::{self as kernels, Input, Output};
use parking_lot::Mutex;

use super::Transfer;
use super::link::UnderWay;
use crate::comm::fp8::{Summing, Term};
use crate::comm::link::Link;
use crate::comm::reduce::add_scaled;
use crate::comm::transport::Call;
use crate::comm::{Collective, Gradient, Group, Reduction};
use crate::memory::{Buffer, Float, Place, dtype_of};

/// A reduction stays in flight until later ones have this many bytes between them, so that it overlaps the
/// backward pass of a unit that is not tiny...
const OVERLAPPED: usize = 4 << 20;
/// ...or until there are this many later ones.
const MAX_LATER: usize = 8;

/// The reductions that the compute stream has not waited for, oldest first.
#[derive(Default)]
pub(in crate::comm) struct Reductions(Mutex<VecDeque<InFlight>>);

struct InFlight {
    /// It is dropped first, so the terms are freed behind the side stream's work.
    under_way: UnderWay,
    reducing: Arc<Reducing>,
}

impl Reductions {
    /// Holds back the compute stream until all have ended, and frees their terms.
    pub fn finish(&self) -> crate::error::Result<()> {
        self.0.lock().drain(..).try_for_each(|mut oldest| oldest.under_way.hold_back_compute())
    }

    fn push(&self, newest: InFlight) -> crate::error::Result<()> {
        let mut all = self.0.lock();
        all.push_back(newest);
        while all.len() > MAX_LATER + 1
            || all.iter().skip(1).map(|later| later.reducing.bytes()).sum::<usize>() >= OVERLAPPED
        {
            all.pop_front().map_or(Ok(()), |mut oldest| oldest.under_way.hold_back_compute())?;
        }
        Ok(())
    }
}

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
    let (name, wire) = (&reduction.name, reduction.wire);
    let bytes: usize = plain.iter().map(|(_, gradient)| gradient.shard.len() * wire.size()).sum();
    let description = format!(
        "the reduce-scatter of {name} in {} ({bytes} bytes a rank)",
        dtype_of(wire).as_str()
    );
    let reducing = Arc::new(Reducing { reduction, plain, in_fp8, ready: compute.record()? });
    let queued = reducing.clone();
    let under_way = UnderWay::start(group, description, move |link, call| queued.run(link, call));
    Ok(group.reductions().push(InFlight { under_way, reducing })?)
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
    /// The memory that it holds.
    fn bytes(&self) -> usize {
        let plain = self.plain.iter().map(|(term, _)| term);
        let terms = plain.chain(self.in_fp8.iter().filter_map(|gradient| gradient.whole.as_ref()));
        terms.map(|term| term.len() * term.float().size()).sum()
    }

    fn run(&self, link: &mut Link, call: &Call) -> crate::error::Result<()> {
        let (reduction, members, side) = (&self.reduction, call.members, link.gpu()?.side.clone());
        let mut parts = self.sum_plain(link, call, &*side)?;
        side.wait(&self.ready)?;

        let mut terms = Vec::new();
        for gradient in &self.in_fp8 {
            let whole = gradient.whole.as_ref().map(|whole| whole.input().on_gpu()).transpose()?;
            // SAFETY: the side stream has waited for `ready`, and `self` outlives its work.
            let whole = whole.map(|whole| Input::Gpu(unsafe { whole.on(&*side) }));
            terms.extend(gradient.transfer_options.fp8.map(|fp8| Term {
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
        deliver(link, parts)
    }

    /// The parts are for use behind `ready`.
    fn sum_plain<'a>(
        &'a self,
        link: &mut Link,
        call: &Call,
        side: &'a dyn Gpu,
    ) -> crate::error::Result<Vec<Part<'a>>> {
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

/// Adds each part to its shard, on the GPU or on the host. Only for those on the host does it wait.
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
