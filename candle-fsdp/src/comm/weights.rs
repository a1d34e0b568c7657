//! Gathering weights and reducing gradients, beside the computation. On a GPU, `gpu::weights` does it.

use std::sync::Arc;

use candle_core::{Result, Tensor};
use candle_fsdp_kernels::cpu::Values;

use super::gpu::{self, Arriving};
use super::link::Link;
use super::shards::{Piece, Summand};
use super::{Group, Members, Pending};
use crate::accumulator::Accumulator;
use crate::memory::{Buffer, Float, read};

/// This rank's shard of a weight of `len` elements that is wanted as `float`.
pub(crate) struct Weight {
    pub shard: Tensor,
    pub len: usize,
    pub float: Float,
}

/// This rank's whole gradient of a weight, if it has one, and where its shard of the sum is added.
pub(crate) struct Gradient {
    pub whole: Option<Buffer>,
    pub shard: Arc<Accumulator>,
}

/// A sum over a group and then over `replicas`, times `factor`.
pub(crate) struct Reduction {
    pub name: String,
    pub wire: Float,
    pub replicas: Members,
    pub factor: f32,
}

/// Whole weights on their way.
pub(crate) enum Gathering {
    Cpu(Pending<Vec<Buffer>>),
    Gpu(Arriving),
}

impl Gathering {
    /// A buffer may have padding after its weight.
    pub fn wait(self) -> crate::Result<Vec<Buffer>> {
        match self {
            Self::Cpu(pending) => pending.wait(),
            Self::Gpu(arriving) => arriving.wait(),
        }
    }
}

impl Group {
    pub(crate) fn start_gather(&self, name: String, weights: Vec<Weight>) -> Result<Gathering> {
        if let Some(compute) = self.place().gpu() {
            return gpu::start_gather(self, compute, &name, &weights).map(Gathering::Gpu);
        }
        Ok(Gathering::Cpu(self.start(move |link, members| {
            let shards =
                weights.iter().map(|weight| read(&weight.shard)).collect::<Result<Vec<_>>>()?;
            let pieces =
                (weights.iter().zip(&shards)).map(|(&Weight { len, float, .. }, shard)| {
                    Ok(Piece { shard: shard.input().on_cpu()?, len, float })
                });
            link.gather(members, &name, &pieces.collect::<Result<Vec<_>>>()?)
        })))
    }

    pub(crate) fn start_reduce(
        &self,
        reduction: Reduction,
        gradients: Vec<Gradient>,
    ) -> Result<()> {
        if let Some(compute) = self.place().gpu() {
            return gpu::start_reduce(self, compute, reduction, gradients);
        }
        self.start(move |link, members| reduce(link, members, &reduction, gradients));
        Ok(())
    }
}

fn reduce(
    link: &mut Link,
    members: &Members,
    reduction: &Reduction,
    gradients: Vec<Gradient>,
) -> crate::Result<()> {
    let Reduction { name, wire, replicas, factor } = reduction;
    let (wholes, shards): (Vec<_>, Vec<_>) =
        gradients.into_iter().map(|gradient| (gradient.whole, gradient.shard)).unzip();
    let mut scatter_into = |sums: &[Arc<Accumulator>], wholes: Vec<Option<Buffer>>| {
        let mut terms = sums.iter().map(|sum| sum.term()).collect::<Result<Vec<_>>>()?;
        let summands = wholes.iter().zip(&mut terms).map(|(whole, term)| {
            let whole =
                whole.as_ref().map_or(Ok(Values::F32(&[])), |whole| whole.input().on_cpu())?;
            Ok(Summand { whole, shard: term.output().on_cpu()? })
        });
        link.reduce_scatter(
            members,
            name,
            *wire,
            *factor,
            &mut summands.collect::<Result<Vec<_>>>()?,
        )
    };
    if replicas.size() == 1 {
        return scatter_into(&shards, wholes);
    }
    // These sums are not complete until the replicas have added theirs, so they are kept apart till then.
    let sums: Vec<_> = shards.iter().map(|shard| Arc::new(shard.empty_like())).collect();
    scatter_into(&sums, wholes)?;
    let partials =
        sums.iter().filter_map(|sum| sum.take().transpose()).collect::<Result<Vec<_>>>()?;
    let partials =
        partials.iter().map(|partial| partial.input().on_cpu()).collect::<Result<Vec<_>>>()?;
    let totals = link.all_reduce(replicas, name, *wire, &partials)?;
    Ok(shards.iter().zip(totals).try_for_each(|(shard, total)| shard.add(total))?)
}
