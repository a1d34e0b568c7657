//! The two collectives of sharded training, started now and finished beside the computation.

use std::sync::Arc;

use candle_core::Tensor;
use candle_fsdp_kernels::Values;

use super::Mesh;
use crate::accumulator::Accumulator;
use crate::comm::{Pending, Piece, Summand};
use crate::host::{self, Buffer, Float};

/// This rank's shard of a weight of `len` elements that is wanted as `float`.
pub(crate) struct Weight {
    pub shard: Tensor,
    pub len: usize,
    pub float: Float,
}

/// This rank's whole gradient of a weight, if it has one, and where its shard of the mean is added.
pub(crate) struct Gradient {
    pub whole: Option<Buffer>,
    pub shard: Arc<Accumulator>,
}

impl Mesh {
    pub(crate) fn start_gather(&self, name: String, weights: Vec<Weight>) -> Pending<Vec<Buffer>> {
        self.shard.start(move |link, members| {
            let shards = weights
                .iter()
                .map(|weight| host::read(&weight.shard))
                .collect::<Result<Vec<_>, _>>()?;
            let pieces: Vec<Piece> = (weights.iter().zip(&shards))
                .map(|(weight, shard)| Piece {
                    shard: shard.values(),
                    len: weight.len,
                    float: weight.float,
                })
                .collect();
            link.gather(members, &name, &pieces)
        })
    }

    /// Nothing needs to wait for it by name: it ends before any later collective starts, frees the
    /// whole gradients as it does, and makes that collective fail if it has.
    pub(crate) fn start_reduce(&self, name: String, wire: Float, gradients: Vec<Gradient>) {
        let (replicas, ranks) = (self.replicate.members().clone(), self.all.size());
        self.shard.start(move |link, members| {
            if ranks == 1 {
                for gradient in gradients {
                    gradient.whole.into_iter().for_each(|whole| gradient.shard.add(whole));
                }
                return Ok(());
            }
            // With replicas, a mean is not complete until a second sum, so it cannot be added yet.
            let hybrid = replicas.size() > 1;
            let sums: Vec<Arc<Accumulator>> = (gradients.iter())
                .map(|gradient| {
                    if hybrid {
                        Arc::new(gradient.shard.empty_like())
                    } else {
                        gradient.shard.clone()
                    }
                })
                .collect();
            let mut terms: Vec<_> = sums.iter().map(|sum| sum.term()).collect();
            let mut summands: Vec<Summand> = (gradients.iter().zip(&mut terms))
                .map(|(gradient, term)| Summand {
                    whole: gradient.whole.as_ref().map_or(Values::F32(&[]), Buffer::values),
                    shard: term.target(),
                })
                .collect();
            link.reduce_scatter(members, &name, wire, 1. / ranks as f32, &mut summands)?;
            drop(terms);
            if hybrid {
                let shards: Vec<_> = gradients.into_iter().map(|gradient| gradient.shard).collect();
                let partials: Vec<Buffer> = sums.iter().filter_map(|sum| sum.take()).collect();
                let partials: Vec<Values> = partials.iter().map(Buffer::values).collect();
                for (shard, mean) in
                    shards.iter().zip(link.all_reduce(&replicas, &name, wire, &partials)?)
                {
                    shard.add(mean);
                }
            }
            Ok(())
        });
    }
}
