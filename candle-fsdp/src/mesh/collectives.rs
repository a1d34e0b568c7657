//! The two collectives of sharded training, started now and finished beside the computation.

use candle_core::Result;

use super::Mesh;
use crate::comm::{Gathering, Gradient, Reduction, Weight};
use crate::memory::Float;

impl Mesh {
    pub(crate) fn start_gather(&self, name: &str, weights: Vec<Weight>) -> Result<Gathering> {
        self.shard.start_gather(name.into(), weights)
    }

    /// Adds this rank's shard of the sum over all ranks, divided by `divisor`, to each gradient's accumulator.
    ///
    /// No handle is returned, because none is needed: if it fails, so does every later collective. The sums
    /// may be read after `Group::finish_reductions`.
    pub(crate) fn start_reduce(
        &self,
        name: &str,
        reduce_dtype: Float,
        divisor: f64,
        gradients: Vec<Gradient>,
    ) -> Result<()> {
        let is_offloaded = |gradient: &Gradient| {
            gradient.shard.place().gpu().is_none() && self.all.place().gpu().is_some()
        };
        if self.all.size() == 1 && divisor == 1. && !gradients.iter().any(is_offloaded) {
            return gradients.into_iter().try_for_each(|Gradient { unsharded, shard, .. }| {
                unsharded.map_or(Ok(()), |unsharded| shard.add(unsharded))
            });
        }
        let (replicas, factor) = (self.replicate.members().clone(), 1. / divisor as f32);
        self.shard.start_reduce(
            Reduction { name: name.into(), reduce_dtype, replicas, factor },
            gradients,
        )
    }
}
