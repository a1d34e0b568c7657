//! How ranks are arranged: which share a copy of the model, and which repeat each other's shards.

mod collectives;
mod experts;
mod sequence;
#[cfg(test)]
mod tests;

use crate::comm::Group;
use crate::error::{Error, Result};

/// The ranks of a [`World`](crate::World), or of a [`Group::subgroup`] of it, as `replicas × shard size`.
///
/// Each run of `shard size` consecutive ranks holds one copy of the model between them. Every rank
/// has its own data, unless there is a [sequence axis](Self::with_sequence). Gradients are averaged over all ranks.
#[derive(Clone, Debug)]
pub struct Mesh {
    all: Group,
    shard: Group,
    replicate: Group,
    /// The size of the expert axis.
    experts: usize,
    /// The size of the sequence axis. A mesh that is only a weight's has none.
    sequence: usize,
}

impl Mesh {
    /// One copy of the model, spread over every rank.
    pub fn sharded(ranks: &impl AsRef<Group>) -> Result<Self> {
        Self::hybrid(ranks, ranks.as_ref().size())
    }

    /// A copy of the model on every `shard_size` ranks.
    pub fn hybrid(ranks: &impl AsRef<Group>, shard_size: usize) -> Result<Self> {
        let ranks = ranks.as_ref();
        let (rank, size) = (ranks.rank(), ranks.size());
        if shard_size == 0 || !size.is_multiple_of(shard_size) {
            let divisors: Vec<usize> = (1..=size).filter(|k| size.is_multiple_of(*k)).collect();
            return Err(Error::Invalid(format!(
                "a shard size of {shard_size} does not divide the mesh's {size} rank(s); the sizes that do are {divisors:?}"
            )));
        }
        Ok(Self {
            all: ranks.clone(),
            shard: ranks.strided(rank - rank % shard_size, 1, shard_size),
            replicate: ranks.strided(rank % shard_size, shard_size, size / shard_size),
            experts: 1,
            sequence: 1,
        })
    }

    /// The same ranks, each with a whole copy.
    pub(crate) fn replicated(&self) -> Self {
        let alone = self.all.strided(self.all.rank(), 1, 1);
        Self {
            all: self.all.clone(),
            shard: alone,
            replicate: self.all.clone(),
            experts: 1,
            sequence: 1,
        }
    }

    /// This rank's copy of the model, as if there were no other.
    pub(crate) fn without_replicas(&self) -> Self {
        let alone = self.all.strided(self.all.rank(), 1, 1);
        Self {
            all: self.shard.clone(),
            shard: self.shard.clone(),
            replicate: alone,
            experts: 1,
            sequence: 1,
        }
    }

    /// Every rank of the mesh.
    pub fn all(&self) -> &Group {
        &self.all
    }

    /// The ranks that hold one copy of the model together with this one.
    pub fn shard_group(&self) -> &Group {
        &self.shard
    }

    /// The ranks that hold the same shards as this one.
    pub fn replicate_group(&self) -> &Group {
        &self.replicate
    }
}
