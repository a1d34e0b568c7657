//! Reducing gradients, beside the computation. On a GPU, `gpu::reduce` does it.

use std::sync::Arc;

use candle_core::Result;
use candle_fsdp_kernels::cpu::{Values, sum_in_order};

use super::fp8::{Fp8Reducer, Term};
use super::gpu;
use super::options::{Fp8, TransferOptions};
use crate::comm::backend::Members;
use crate::comm::collectives::{Group, Link, Summand};
use crate::comm::profile::Collective;
use crate::memory::{Accumulator, Buffer, Float, Place};

/// This rank's unsharded gradient of a weight, if it has one, and the accumulator that its shard of the sum
/// is added to. On a GPU rank the accumulator may be on the host.
pub(crate) struct Gradient {
    pub unsharded: Option<Buffer>,
    pub shard: Arc<Accumulator>,
    pub transfer_options: TransferOptions,
}

/// A sum over a group and then over `replicas`, times `factor`.
pub(crate) struct Reduction {
    pub name: String,
    pub reduce_dtype: Float,
    pub replicas: Members,
    pub factor: f32,
}

impl Reduction {
    /// Splits `factor` in two: a factor for each term, and one for the sum.
    ///
    /// In f16, dividing the terms by the number of ranks would lose the small ones, and dividing only the
    /// sum would overflow it. So, as in FSDP2, the terms are divided by a power of two near the square root
    /// of that number.
    pub(super) fn factors(&self, members: &Members) -> [f32; 2] {
        let (ranks, mut early) = (members.size() * self.replicas.size(), 1);
        while self.reduce_dtype == Float::F16
            && ranks.is_multiple_of(early)
            && early * early < ranks
        {
            early *= 2;
        }
        [1. / early as f32, self.factor * early as f32]
    }

    /// The settings, if `gradient` travels in fp8.
    pub(super) fn fp8_of(&self, gradient: &Gradient, members: &Members) -> Option<Fp8> {
        let (travels, len) =
            (members.size() * self.replicas.size() > 1, members.size() * gradient.shard.len());
        gradient.transfer_options.fp8.filter(|fp8| travels && fp8.gradients && fp8.takes(len))
    }
}

impl Group {
    pub(crate) fn start_reduce(
        &self,
        reduction: Reduction,
        gradients: Vec<Gradient>,
    ) -> Result<()> {
        if let Some(compute) = self.place().gpu() {
            return gpu::start_reduce(self, compute, reduction, gradients);
        }
        self.start(move |link, members| {
            let (narrow, plain): (Vec<_>, Vec<_>) = gradients
                .into_iter()
                .partition(|gradient| reduction.fp8_of(gradient, members).is_some());
            reduce_in_fp8(link, members, &reduction, narrow)?;
            reduce(link, members, &reduction, plain)
        });
        Ok(())
    }
}

/// Adds `factor * values` to `sum`. It runs on this thread alone, since the thread pool belongs to the
/// computation.
pub(super) fn add_scaled(values: Values, factor: f32, sum: &Accumulator) -> Result<()> {
    sum_in_order(&[values], factor, sum.term()?.output().on_cpu()?);
    Ok(())
}

fn reduce_in_fp8(
    link: &mut Link,
    members: &Members,
    reduction: &Reduction,
    gradients: Vec<Gradient>,
) -> crate::error::Result<()> {
    let terms = gradients.iter().filter_map(|gradient| {
        let (fp8, unsharded) = (reduction.fp8_of(gradient, members)?, gradient.unsharded.as_ref());
        Some(Term { fp8, unsharded: unsharded.map(Buffer::input), len: gradient.shard.len() })
    });
    let sums = Fp8Reducer { link, side: None, reduction }.sum(members, terms.collect())?;
    for (sum, gradient) in sums.iter().zip(&gradients) {
        add_scaled(sum.input().on_cpu()?, reduction.factor, &gradient.shard)?;
    }
    Ok(())
}

fn reduce(
    link: &mut Link,
    members: &Members,
    reduction: &Reduction,
    gradients: Vec<Gradient>,
) -> crate::error::Result<()> {
    if gradients.is_empty() {
        return Ok(());
    }
    let (Reduction { name, reduce_dtype, replicas, .. }, [early, late]) =
        (reduction, reduction.factors(members));
    let (mut tensors, shards): (Vec<_>, Vec<_>) =
        gradients.into_iter().map(|gradient| (gradient.unsharded, gradient.shard)).unzip();
    for unsharded in tensors.iter_mut().flatten().filter(|_| early != 1.) {
        *unsharded = Buffer::filled(&Place::Cpu, *reduce_dtype, unsharded.len(), |out| {
            sum_in_order(&[unsharded.input().on_cpu()?], early, out.on_cpu()?);
            Ok(())
        })?;
    }
    let mut scatter_into = |sums: &[Arc<Accumulator>], factor, tensors: Vec<Option<Buffer>>| {
        let mut terms = sums.iter().map(|sum| sum.term()).collect::<Result<Vec<_>>>()?;
        let summands = tensors.iter().zip(&mut terms).map(|(unsharded, term)| {
            let unsharded = unsharded
                .as_ref()
                .map_or(Ok(Values::F32(&[])), |unsharded| unsharded.input().on_cpu())?;
            Ok(Summand { unsharded, shard: term.output().on_cpu()? })
        });
        let mut summands = summands.collect::<Result<Vec<_>>>()?;
        link.counted(members, Collective::ReduceScatter, |link| {
            link.reduce_scatter(members, name, *reduce_dtype, factor, &mut summands)
        })
    };
    if replicas.size() == 1 {
        return scatter_into(&shards, late, tensors);
    }
    // These sums are not complete until the replicas have added theirs, so they are kept apart till then.
    let sums: Vec<_> = shards.iter().map(|shard| Arc::new(shard.empty_like())).collect();
    // Dividing now saves a pass over the sums, but f16 has too little range for it.
    let [now, last] = if *reduce_dtype == Float::F16 { [1., late] } else { [late, 1.] };
    scatter_into(&sums, now, tensors)?;
    let partials =
        sums.iter().filter_map(|sum| sum.take().transpose()).collect::<Result<Vec<_>>>()?;
    let partials =
        partials.iter().map(|partial| partial.input().on_cpu()).collect::<Result<Vec<_>>>()?;
    let totals = link.counted(replicas, Collective::AllReduce, |link| {
        link.all_reduce(replicas, name, *reduce_dtype, &partials)
    })?;
    for (shard, total) in shards.iter().zip(totals) {
        if last == 1. {
            shard.add(total)?
        } else {
            add_scaled(total.input().on_cpu()?, last, shard)?
        }
    }
    Ok(())
}
