//! A read-only view of where each weight's elements live.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Device, Shape, Tensor, Var};

use super::{Layout, Placement, Sharded};
use crate::error::{Result, refuse};
use crate::memory::float_of;
use crate::mesh::Mesh;

/// How one weight is sharded. With it, an optimizer can go from a shard to the full tensor and back.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WeightRecord {
    /// The weight's name in the model.
    pub name: String,
    /// The shape of the full weight, before sharding.
    pub shape: Shape,
    /// The dimension along which the weight is split over the expert axis; `None` if it is replicated
    /// over that axis.
    pub expert_dim: Option<usize>,
    /// How the weight, or this rank's experts in it, is cut into shards.
    pub placement: Placement,
    /// The mesh that holds those shards: for experts, the ranks that have the same ones.
    pub mesh: Mesh,
    layout: Arc<Layout>,
    /// The shard's device, which under CPU offload is not the mesh's.
    device: Device,
}

impl WeightRecord {
    /// The record of the weight whose shard is `var`, one of a live model's [`vars`](Sharded::vars).
    pub fn of(var: &Var) -> Result<Self> {
        match Layout::of(var) {
            Some(layout) => Ok(Self::new(layout, var)),
            None => refuse!("a variable of shape {:?} is not a shard of a live model", var.shape()),
        }
    }

    fn new(layout: Arc<Layout>, shard: &Tensor) -> Self {
        Self {
            name: layout.name.clone(),
            shape: layout.shape.clone(),
            expert_dim: layout.expert_dim(),
            placement: layout.local().placement,
            mesh: layout.local().mesh.clone(),
            device: shard.device().clone(),
            layout,
        }
    }

    /// The shape of a shard with its padding, which is the same on every rank.
    pub fn shard_shape(&self) -> &Shape {
        &self.layout.shard_shape
    }

    /// The elements that this rank holds, as runs in ascending order. Each run is an offset in the flattened
    /// shard, and the range of the flattened weight that lies there. The rest of the shard is padding.
    pub fn region(&self) -> Vec<(usize, Range<usize>)> {
        self.layout.own_region().runs().collect()
    }

    /// All-gathers a tensor of the shard's shape, such as a gradient or a momentum, into one of the weight's
    /// [`shape`](Self::shape), on the mesh's device. It travels in its own dtype: f32, bf16 or f16.
    ///
    /// Every rank must make the same gathers in the same order, outside any call of the model.
    pub fn gather(&self, shard: &Tensor) -> Result<Tensor> {
        if shard.shape() != self.shard_shape() {
            refuse!(
                "a shard of `{}` is {:?}, so a tensor of {:?} cannot be gathered as one",
                self.name,
                self.shard_shape(),
                shard.shape()
            );
        }
        self.layout.gather(&shard.detach().contiguous()?, float_of(shard.dtype())?)
    }

    /// The inverse of [`gather`](Self::gather), which needs no communication: this rank's elements of
    /// `full`, padded with zeros, on the shard's device.
    pub fn shard_of(&self, full: &Tensor) -> Result<Tensor> {
        if *full.shape() != self.layout.shape {
            refuse!(
                "`{}` is {:?}, so a tensor of {:?} cannot be sharded like it",
                self.name,
                self.layout.shape,
                full.shape()
            );
        }
        // Cutting may give a view, which would keep all of `full` alive.
        let flat = self.layout.own_region().cut(full)?.force_contiguous()?;
        Ok(flat.reshape(self.shard_shape())?.to_device(&self.device)?)
    }
}

impl<M> Sharded<M> {
    /// A record for each sharded weight, in the order of their names.
    pub fn records(&self) -> Vec<WeightRecord> {
        let params = self.params().iter();
        let mut records: Vec<_> =
            params.map(|param| WeightRecord::new(param.layout.clone(), &param.shard)).collect();
        records.sort_by(|a, b| a.name.cmp(&b.name));
        records
    }
}
