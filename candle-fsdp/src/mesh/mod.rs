//! How ranks are arranged: which share a copy of the model, and which repeat each other's shards.

mod traffic;

use crate::{Error, Group, Result, World};

/// The ranks of a job as `replicas × shard size`.
///
/// Each run of `shard size` consecutive ranks holds one copy of the model between them. Every rank
/// has its own data, and gradients are averaged over all of them.
#[derive(Clone, Debug)]
pub struct Mesh {
    all: Group,
    shard: Group,
    replicate: Group,
}

impl Mesh {
    /// One copy of the model, spread over every rank.
    pub fn sharded(world: &World) -> Result<Self> {
        Self::hybrid(world, world.size())
    }

    /// A copy of the model on every `shard_size` ranks.
    pub fn hybrid(world: &World, shard_size: usize) -> Result<Self> {
        let (rank, size) = (world.rank(), world.size());
        if shard_size == 0 || !size.is_multiple_of(shard_size) {
            let divisors: Vec<usize> = (1..=size).filter(|k| size.is_multiple_of(*k)).collect();
            return Err(Error::Invalid(format!(
                "a shard size of {shard_size} does not divide the world's {size} rank(s); the sizes that do are {divisors:?}"
            )));
        }
        Ok(Self {
            all: Group::clone(world),
            shard: world.strided(rank - rank % shard_size, 1, shard_size),
            replicate: world.strided(rank % shard_size, shard_size, size / shard_size),
        })
    }

    /// The same ranks, each with a whole copy.
    pub(crate) fn replicated(&self) -> Self {
        let alone = self.all.strided(self.all.rank(), 1, 1);
        Self { all: self.all.clone(), shard: alone, replicate: self.all.clone() }
    }

    /// This rank's copy of the model, as if there were no other.
    #[allow(dead_code)]
    pub(crate) fn without_replicas(&self) -> Self {
        let alone = self.all.strided(self.all.rank(), 1, 1);
        Self { all: self.shard.clone(), shard: self.shard.clone(), replicate: alone }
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
