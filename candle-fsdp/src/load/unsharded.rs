//! Whole weights on every rank, for a model that is small or is run a layer at a time.

use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

use super::{Catalog, ModelFiles};
use crate::comm::Group;
use crate::error::Result;

impl ModelFiles {
    /// A `VarBuilder` whose weights are whole, constant, and on the group's device. Each `get` is a collective in
    /// which rank 0 reads that one tensor, so every rank must ask for the same tensors in the same order.
    pub fn var_builder(&self, dtype: DType) -> Result<VarBuilder<'static>> {
        let backend = Unsharded { catalog: Catalog::of(self)?, group: self.group.clone() };
        Ok(VarBuilder::from_backend(Box::new(backend), dtype, self.group.device()))
    }
}

struct Unsharded {
    catalog: Catalog,
    group: Group,
}

impl SimpleBackend for Unsharded {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        _: Init,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        let stored = self.catalog.get(name, &shape)?;
        if dtype.is_float() {
            stored.float()?;
        }
        stored.broadcast(&shape, &self.group)?.to_dtype(dtype)?.to_device(device)
    }

    fn get_unchecked(
        &self,
        name: &str,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        // A tensor that is missing is reported by `get`, whatever the shape.
        let shape = self.catalog.key(name).map(|key| self.catalog.entries[&key].shape.clone());
        self.get(shape.unwrap_or_default().into(), name, Init::Const(0.), dtype, device)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.catalog.key(name).is_some()
    }
}
