//! Where each weight of a model has been put.

use candle_core::Shape;

use super::{Placement, Sharded};
use crate::mesh::Mesh;

/// Where one weight lives.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WeightRecord {
    /// Its name in the model.
    pub name: String,
    /// That of all of it.
    pub shape: Shape,
    /// The dimension that it is split along over the expert axis; `None` if it is replicated over that axis.
    pub expert_dim: Option<usize>,
    /// How it, or this rank's part of it, is cut into shards.
    pub placement: Placement,
    /// The mesh that holds those shards: for experts, the ranks that have the same ones.
    pub mesh: Mesh,
}

impl<M> Sharded<M> {
    /// A record for each sharded weight, in the order of their names.
    pub fn records(&self) -> Vec<WeightRecord> {
        let record = |param: &super::Param| WeightRecord {
            name: param.name.clone(),
            shape: param.layout.shape.clone(),
            expert_dim: param.layout.expert_dim(),
            placement: param.layout.local().placement,
            mesh: param.layout.local().mesh.clone(),
        };
        let mut records: Vec<_> = self.params().iter().map(record).collect();
        records.sort_by(|a, b| a.name.cmp(&b.name));
        records
    }
}
