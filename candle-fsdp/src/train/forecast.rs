//! What a rehearsal finds.

use candle_fsdp_kernels::memory::ledger::{Amounts, Purpose};

use crate::comm::Traffic;
use crate::shard::UnitRecord;

/// What one rank of a run will hold and send, from [`super::Rehearsal::run`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Forecast {
    /// Elements in the whole model's weights, adapters included.
    pub parameters: usize,
    /// How many of those elements are trainable.
    pub trained_parameters: usize,
    /// The model's units.
    pub units: Vec<UnitRecord>,
    /// The memory of the rank's GPU or, if it has none, of its process, when that is fullest.
    pub peak: Footprint,
    /// The highest use of each kind at any time. These highs are not all reached at once.
    pub highest: Footprint,
    /// What a rank with a GPU keeps in its host's memory, when that is fullest.
    pub host: Option<Footprint>,
    /// What the rank sends in a step.
    pub traffic: Traffic,
    /// The part of that traffic in groups whose ranks are on several hosts.
    pub traffic_between_hosts: Traffic,
}

/// Bytes of memory, by their use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Footprint {
    /// Shards of the master weights.
    pub weights: usize,
    /// Sharded gradients, unsharded ones that wait to be reduced, and the buffers of reductions.
    pub gradients: usize,
    /// The optimizer's state, any moving average, and the copy that an asynchronous checkpoint is written from.
    pub optimizer: usize,
    /// Unsharded weights: in use, prefetched or kept.
    pub gathered: usize,
    /// What the passes save and work with, the inputs included.
    pub activations: usize,
    /// Gaps between the blocks of a [`crate::ReusingAllocator`]. The gaps in a GPU's pool are not known.
    pub fragmentation: usize,
}

impl Footprint {
    pub(super) fn new(amounts: Amounts, fragmentation: usize) -> Self {
        let of = |purpose: Purpose| amounts[purpose as usize];
        Self {
            weights: of(Purpose::Weights),
            gradients: of(Purpose::Gradients),
            optimizer: of(Purpose::Optimizer),
            gathered: of(Purpose::Gathered),
            activations: of(Purpose::Activations),
            fragmentation,
        }
    }

    /// The sum of all the kinds.
    pub fn total(&self) -> usize {
        let Self { weights, gradients, optimizer, gathered, activations, fragmentation } = self;
        weights + gradients + optimizer + gathered + activations + fragmentation
    }
}
