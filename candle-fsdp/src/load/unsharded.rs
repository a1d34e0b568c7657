//! Whole weights on every rank, for a model that is small or is run a layer at a time.

use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};
use sha2::{Digest, Sha256};

use super::{Catalog, ModelFiles};
use crate::comm::Group;
use crate::error::{Error, Result};
use crate::memory::to_bytes;

impl ModelFiles {
    /// A `VarBuilder` whose weights are whole, constant, and on the group's device. Each `get` is a collective in
    /// which rank 0 reads that one tensor, so every rank must ask for the same tensors in the same order.
    pub fn var_builder(&self, dtype: DType) -> Result<VarBuilder<'static>> {
        let backend = Unsharded { catalog: Catalog::of(self)?, group: self.group.clone() };
        Ok(VarBuilder::from_backend(Box::new(backend), dtype, self.group.device()))
    }

    /// These rows of a stored matrix, such as an embedding, on the CPU of every rank. Rank 0 reads only them.
    pub fn rows(&self, name: &str, rows: &[u32]) -> Result<Tensor> {
        let (catalog, mut picked) = (Catalog::of(self)?, None);
        self.group.share(|| {
            let shape = catalog.key(name).map(|key| catalog.entries[&key].shape.clone());
            let shape = Shape::from(shape.unwrap_or_default());
            let (stored, (count, width)) = (catalog.get(name, &shape)?, shape.dims2()?);
            let read = |row: &u32| match *row as usize {
                row if row < count => stored.part(row * width..(row + 1) * width),
                row => {
                    Err(Error::Invalid(format!("`{name}` has {count} rows, and so no row {row}")))
                }
            };
            picked = Some(Tensor::stack(&rows.iter().map(read).collect::<Result<Vec<_>>>()?, 0)?);
            Result::Ok(())
        })?;
        self.group.broadcast(picked.as_ref(), 0)
    }

    /// A digest of the config, of every tensor's name and shape, and of the values at its start, middle and end.
    /// It tells one model from another, wherever their files are, without reading them whole.
    #[doc(hidden)]
    pub fn digest(&self) -> Result<[u8; 32]> {
        const SAMPLE: usize = 1024;
        let catalog = Catalog::of(self)?;
        self.group.share(|| {
            // The config beside a single file may be another model's.
            let config = self.config_text().ok().filter(|_| self.naming.file.is_none());
            let mut digest = Sha256::new().chain_update(config.unwrap_or_default());
            for (name, entry) in &catalog.entries {
                digest.update(format!("{name} {:?} {}", entry.shape, entry.dtype));
                // A tensor that candle cannot read is not used either.
                let Ok(stored) = catalog.get(name, &entry.shape.clone().into()) else { continue };
                let len = entry.len().min(SAMPLE);
                for start in [0, 1, 2].map(|half| (entry.len() - len) * half / 2) {
                    digest.update(to_bytes(&stored.part(start..start + len)?)?);
                }
            }
            Result::Ok(digest.finalize().into())
        })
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
