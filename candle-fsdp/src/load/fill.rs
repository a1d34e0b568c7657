//! Filling shards from a checkpoint, a few megabytes at a time.

use candle_core::{Device, Shape, Tensor};

use candle_nn::Init;

use super::catalog::{Catalog, Entry};
use crate::error::{refuse, some_of};
use crate::memory::{Float, dtype_of, float_of};
use crate::shard::{Blueprint, Layout, Param, Supply};
use crate::{Mesh, Result};

/// Elements that rank 0 reads at a time, for all ranks together.
const CHUNK: usize = 1 << 20;

/// The weights of a model's files.
pub(super) struct Checkpoint {
    pub name: String,
    pub catalog: Catalog,
    pub mesh: Mesh,
    /// Whether every rank can open the files that rank 0 found.
    pub shared_disk: bool,
}

impl Checkpoint {
    fn entry(&self, name: &str, shape: &Shape) -> candle_core::Result<&Entry> {
        let Some(entry) = self.catalog.entries.get(name) else {
            refuse!("{} has no tensor `{name}`", self.name);
        };
        if entry.shape != shape.dims() {
            refuse!(
                "`{name}` is {:?} in {}, but the model needs {shape:?}",
                entry.shape,
                self.name
            );
        }
        Ok(entry)
    }

    pub fn warn_of_extras(&self, blueprint: &Blueprint) {
        let extras: Vec<&String> =
            self.catalog.entries.keys().filter(|name| !blueprint.has(name)).collect();
        if !extras.is_empty() && self.mesh.all().rank() == 0 {
            tracing::warn!(
                "{} has tensors that the model does not use: {}",
                self.name,
                some_of(&extras)
            );
        }
    }

    /// Goes through the files in their order, so that they are read from front to back.
    pub fn fill(&self, params: &[Param]) -> Result<()> {
        let entry = |param: &Param| self.entry(&param.name, param.whole.shape());
        let mut order =
            params.iter().map(|param| Ok((entry(param)?, param))).collect::<Result<Vec<_>>>()?;
        order.sort_by_key(|(entry, _)| entry.position());
        order.into_iter().try_for_each(|(entry, param)| self.fill_one(entry, param))
    }

    fn fill_one(&self, entry: &Entry, param: &Param) -> Result<()> {
        let shards = param.layout.mesh.shard_group();
        let sharding = crate::comm::Sharding {
            len: param.layout.shape.elem_count(),
            shard_len: param.layout.shard_len(),
        };
        let step = CHUNK / shards.size();
        for start in (0..sharding.shard_len).step_by(step) {
            let within = start..sharding.shard_len.min(start + step);
            let (own, len) =
                (sharding.place(shards.rank(), within.clone()), within.len() * param.stored.size());
            let bytes = if self.shared_disk {
                let mut bytes = vec![0; len];
                self.catalog.read(entry, own.clone(), &mut bytes).map(|()| bytes)?
            } else {
                let mut bytes =
                    vec![0; if self.mesh.all().rank() == 0 { shards.size() * len } else { 0 }];
                for (shard, bytes) in bytes.chunks_exact_mut(len).enumerate() {
                    self.catalog.read(entry, sharding.place(shard, within.clone()), bytes)?;
                }
                Self::spread(&param.layout, len, bytes)?
            };
            // What lies past the tensor's end was not read, and stays zero.
            if !own.is_empty() {
                let bytes = &bytes[..own.len() * param.stored.size()];
                param.fill(
                    start,
                    &Tensor::from_raw_buffer(
                        bytes,
                        dtype_of(param.stored),
                        &[own.len()],
                        &Device::Cpu,
                    )?,
                )?;
            }
        }
        Ok(())
    }

    /// Rank 0 scatters to the first copy of the model, whose ranks pass their parts on to their replicas.
    fn spread(
        Layout { name, mesh, .. }: &Layout,
        len: usize,
        mut bytes: Vec<u8>,
    ) -> Result<Vec<u8>> {
        let (shards, replicas) = (mesh.shard_group(), mesh.replicate_group());
        if replicas.rank() == 0 && shards.size() > 1 {
            bytes =
                shards.receive_from_first(format!("the loading of `{name}`"), true, len, bytes)?;
        }
        if replicas.size() > 1 {
            bytes = replicas.receive_from_first(
                format!("the copying of `{name}` to replicas"),
                false,
                len,
                bytes,
            )?;
        }
        Ok(bytes)
    }
}

impl Supply for Checkpoint {
    fn shape_of(&self, name: &str) -> Option<Shape> {
        self.catalog.entries.get(name).map(|entry| Shape::from_dims(&entry.shape))
    }

    fn check(&self, name: &str, shape: &Shape) -> candle_core::Result<Float> {
        let entry = self.entry(name, shape)?;
        match entry.candle_dtype().and_then(float_of) {
            Ok(float) => Ok(float),
            Err(_) => refuse!(
                "`{name}` is stored as {} in {}; weights must be F32, BF16 or F16",
                entry.dtype,
                self.name
            ),
        }
    }

    fn buffer(&self, name: &str, shape: &Shape, _: Init) -> candle_core::Result<Tensor> {
        let (entry, all) = (self.entry(name, shape)?, self.mesh.all());
        let dtype = entry
            .candle_dtype()
            .map_err(|error| error.context(format!("the dtype of `{name}`")))?;
        let mut bytes = vec![0; shape.elem_count() * dtype.size_in_bytes()];
        all.share(|| self.catalog.read(entry, 0..shape.elem_count(), &mut bytes))?;
        let bytes =
            all.receive_from_first(format!("the loading of `{name}`"), false, bytes.len(), bytes)?;
        Tensor::from_raw_buffer(&bytes, dtype, shape.dims(), &Device::Cpu)
    }
}
