//! The expert axes of a mesh.

use super::Mesh;
use crate::comm::Group;
use crate::error::{Error, Result};

impl Mesh {
    /// The same mesh, with each shard group also seen as `expert-FSDP × expert`.
    ///
    /// Each run of `size` consecutive ranks shares out the experts of a [`crate::ParallelPlan`], and
    /// exchanges tokens. The ranks of a shard group that have the same experts shard them. Other weights
    /// and replicas are as before.
    pub fn with_experts(self, size: usize) -> Result<Self> {
        let shards = self.shard.size();
        if size == 0 || !shards.is_multiple_of(size) {
            let divisors: Vec<usize> = (1..=shards).filter(|k| shards.is_multiple_of(*k)).collect();
            return Err(Error::Invalid(format!(
                "an expert-parallel size of {size} does not divide the shard size of {shards} ({} rank(s) in {} \
                 replica(s)); the sizes that do are {divisors:?}",
                self.all.size(),
                self.replicate.size()
            )));
        }
        Ok(Self { experts: size, ..self })
    }

    /// The expert axis: the ranks that have all the experts between them, and exchange tokens with this one.
    pub fn expert_group(&self) -> Group {
        let rank = self.shard.rank();
        self.shard.strided(rank - rank % self.experts, 1, self.experts)
    }

    /// The expert-FSDP axis: the ranks that hold one copy of this rank's experts between them.
    pub fn expert_shard_group(&self) -> Group {
        self.with_the_same_experts(&self.shard)
    }

    /// The mesh that this rank's experts are sharded over.
    pub(crate) fn of_own_experts(&self) -> Self {
        Self {
            all: self.with_the_same_experts(&self.all),
            shard: self.expert_shard_group(),
            replicate: self.replicate.clone(),
            experts: 1,
            sequence: 1,
        }
    }

    /// The mesh of experts that are not sharded further: each expert group holds a copy of all.
    pub(crate) fn of_whole_experts(&self) -> Self {
        Self {
            shard: self.expert_group(),
            replicate: self.with_the_same_experts(&self.all),
            all: self.all.clone(),
            experts: self.experts,
            sequence: 1,
        }
    }

    fn with_the_same_experts(&self, ranks: &Group) -> Group {
        ranks.strided(ranks.rank() % self.experts, self.experts, ranks.size() / self.experts)
    }
}
