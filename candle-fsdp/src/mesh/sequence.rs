//! The sequence axis of a mesh.

use super::Mesh;
use crate::comm::Group;
use crate::error::{Error, Result};

impl Mesh {
    /// The same mesh, in which each run of `size` consecutive ranks shares its samples. Each of those ranks
    /// computes on the tokens that a [`crate::nn::TokenSplit`] gives it.
    ///
    /// Weights are sharded and gradients averaged as before, so `size` need not divide the shard size.
    pub fn with_sequence(self, size: usize) -> Result<Self> {
        let ranks = self.all.size();
        if size == 0 || !ranks.is_multiple_of(size) {
            let divisors: Vec<usize> = (1..=ranks).filter(|k| ranks.is_multiple_of(*k)).collect();
            return Err(Error::Invalid(format!(
                "a sequence-parallel size of {size} does not divide the mesh's {ranks} rank(s); the sizes that \
                 do are {divisors:?}"
            )));
        }
        Ok(Self { sequence: size, ..self })
    }

    /// The sequence axis: the ranks that must be given the same samples as this one.
    pub fn sequence_group(&self) -> Group {
        let rank = self.all.rank();
        self.all.strided(rank - rank % self.sequence, 1, self.sequence)
    }

    /// The ranks that a batch is dealt out to: one of each sequence group. Without a sequence axis they are
    /// [`all`](Self::all).
    pub fn data_group(&self) -> Group {
        let (rank, size) = (self.all.rank(), self.all.size());
        self.all.strided(rank % self.sequence, self.sequence, size / self.sequence)
    }
}
