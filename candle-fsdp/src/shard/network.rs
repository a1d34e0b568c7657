//! Sharded models of different types, side by side.

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_core::Tensor;

use super::runtime::Engine;
use super::{Lora, Param};
use crate::error::Result;
use crate::mesh::Mesh;

/// Any [`crate::Sharded`] model, whatever it holds, for calls that take several.
pub trait Network {
    #[doc(hidden)]
    fn handle(&self) -> Handle;
}

/// A network's engine. This type cannot be named outside the crate, which keeps [`Network`] ours to change.
pub struct Handle(pub(super) Arc<Engine>);

impl Handle {
    pub(crate) fn name(&self) -> &str {
        &self.0.plan.name
    }

    pub(crate) fn mesh(&self) -> &Mesh {
        &self.0.plan.mesh
    }

    pub(crate) fn params(&self) -> &[Param] {
        &self.0.store.params
    }

    pub(crate) fn buffers(&self) -> &BTreeMap<String, Tensor> {
        &self.0.store.buffers
    }

    /// The names of the ignored weights that train.
    pub(crate) fn trained_buffers(&self) -> Vec<String> {
        let trains =
            |buffer: &Tensor| self.0.store.ignored.iter().any(|(var, _)| var.id() == buffer.id());
        let trained = self.buffers().iter().filter(|(_, buffer)| trains(buffer));
        trained.map(|(name, _)| name.clone()).collect()
    }

    pub(crate) fn ties(&self) -> &[[String; 2]] {
        &self.0.plan.ties
    }

    pub(crate) fn lora(&self) -> Option<&Lora> {
        self.0.plan.lora.as_ref()
    }

    /// Every rank must call this when shards are written, so that no older copy of them is used.
    pub(crate) fn forget_gathered(&self) -> Result<()> {
        Ok(self.0.free(0..self.0.store.params.len())?)
    }
}
