//! Sharded models of different types, side by side.

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_core::Tensor;

use super::Param;
use super::engine::Engine;
use crate::{Mesh, Result};

/// Any [`crate::Sharded`] model, whatever it holds, for calls that take several.
pub trait Network {
    #[doc(hidden)]
    fn handle(&self) -> Handle;
}

/// It cannot be named outside the crate, which keeps [`Network`] ours to change.
pub struct Handle(pub(super) Arc<Engine>);

impl Handle {
    pub(crate) fn name(&self) -> &str {
        &self.0.name
    }

    pub(crate) fn mesh(&self) -> &Mesh {
        &self.0.mesh
    }

    pub(crate) fn params(&self) -> &[Param] {
        &self.0.params
    }

    pub(crate) fn buffers(&self) -> &BTreeMap<String, Tensor> {
        &self.0.buffers
    }

    /// Every rank must call it after shards have been written.
    pub(crate) fn forget_gathered(&self) -> Result<()> {
        Ok(())
    }
}
