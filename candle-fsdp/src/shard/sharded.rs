//! A model whose weights are spread over a mesh.

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_core::backprop::GradStore;
use candle_core::{Module, Tensor, Var};
use candle_nn::VarMap;

use super::build::{ModelSpec, build_engine};
use super::network::{Handle, Network};
use super::runtime::Engine;
use super::{Param, Sharder, Unit};
use crate::error::{Error, Result};
use crate::memory::Float;
use crate::mesh::Mesh;

/// A model built by a [`crate::ShardedVarBuilder`]. It dereferences to its root [`Unit`], through
/// which all its methods are called.
///
/// `loss.backward()` returns the gradients of [`vars`](Self::vars), averaged over the mesh, so any
/// candle optimizer works on them.
pub struct Sharded<M> {
    root: Unit<M>,
    engine: Arc<Engine>,
    pub(crate) bytes_read: u64,
    pub(crate) report: super::LoadReport,
}

/// What one rank holds, and what it has done since the model was built.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Elements in the whole model's weights. A tied weight counts once.
    pub parameters: usize,
    /// Bytes of this rank's shards of the weights.
    pub shard_bytes: usize,
    /// Bytes of weights that this rank read from files.
    pub bytes_read: u64,
    /// Bytes of gradients that this rank holds now: shards, or whole ones under [`crate::no_sync`].
    pub gradient_bytes: usize,
    /// Bytes of gathered weights that this rank holds now.
    pub gathered_bytes: usize,
    /// The most bytes of whole weights that this rank has held at once, prefetched ones included.
    pub peak_gathered_bytes: usize,
    /// All-gathers of weights that this rank has started with other ranks.
    pub gathers: usize,
    /// How many of those all-gathers were started before their unit needed them.
    pub prefetched_gathers: usize,
    /// Reductions of gradients that this rank has started with other ranks.
    pub reductions: usize,
}

impl<M> Sharded<M> {
    /// The shards are still zeros. `origin` says what will fill them, for the ranks to compare.
    pub(crate) fn new(
        model: M,
        choose: impl FnOnce(&M, &mut Sharder) -> candle_core::Result<()>,
        mut spec: ModelSpec,
        origin: &str,
    ) -> Result<Self> {
        let root = Unit::root(model, spec.modules.all[0].binding.clone());
        let mut sharder = Sharder::new(&mut spec);
        choose(root.module(), &mut sharder)?;
        let roles = sharder.finish()?;
        let engine = build_engine(spec, &roles, origin)?;
        Ok(Self { root, engine, bytes_read: 0, report: Default::default() })
    }

    /// Calls a method of the model whose arguments need no gradient, as most batches do not.
    pub fn run<O: super::Tensors>(
        &self,
        body: impl FnOnce(&M) -> candle_core::Result<O>,
    ) -> candle_core::Result<O> {
        self.root.call((), |model, ()| body(model))
    }

    /// This rank's shards of the trainable weights, in the order of their names. Each is an f32
    /// tensor, flat unless its [`crate::Placement`] says otherwise, padded with zeros to the same size on every rank.
    pub fn vars(&self) -> Vec<Var> {
        self.trainable().into_values().collect()
    }

    /// The weights that [`crate::ShardConfig::ignore`] names and that train, in the order of their names. They
    /// are whole, and their gradients, which come with those of the shards, are this rank's alone.
    pub fn ignored_vars(&self) -> Vec<Var> {
        self.engine.store.ignored.iter().map(|(var, _)| var.clone()).collect()
    }

    /// The shards of [`vars`](Self::vars), under the names of their weights.
    pub fn var_map(&self) -> VarMap {
        let map = VarMap::new();
        map.data()
            .lock()
            .unwrap_or_else(std::sync::PoisonError::into_inner)
            .extend(self.trainable());
        map
    }

    fn trainable(&self) -> BTreeMap<String, Var> {
        let trainable = self.params().iter().filter(|param| param.is_trainable());
        trainable.map(|param| (param.name.clone(), param.shard.clone())).collect()
    }

    /// The backward pass of one micro-batch. It adds to the shards' gradients in place, and keeps them
    /// until [`take_gradients`](Self::take_gradients) or the next plain `backward` hands out the sum.
    ///
    /// Returns the gradients of any variables that are not this model's.
    pub fn accumulate(&self, loss: &Tensor) -> Result<GradStore> {
        Ok(self.engine.accumulate(loss)?)
    }

    /// The gradients that have accumulated, moved out without a copy. A weight that no rank used has none.
    pub fn take_gradients(&self) -> Result<GradStore> {
        self.mesh().all().check_not_failed()?;
        self.engine.finish_accumulating()?;
        let mut store = GradStore::default();
        for (variable, var) in self.engine.store.variables() {
            if let Some(gradient) = self.engine.take_gradient(variable)? {
                store.insert(var, gradient.into_tensor(var.shape()));
            }
        }
        Ok(store)
    }

    /// The whole of one weight, in f32, or a buffer. Every rank must ask for it.
    pub fn full_tensor(&self, name: &str) -> Result<Tensor> {
        match (self.params().iter().find(|param| param.name == name), self.buffers().get(name)) {
            (Some(param), _) => param.gather(),
            (None, Some(buffer)) => Ok(buffer.detach()),
            (None, None) => Err(Error::Invalid(format!("the model has no tensor `{name}`"))),
        }
    }

    /// The whole gradient of one weight, from those of its shards, if it has one. Every rank must ask for it.
    pub fn full_gradient(&self, gradients: &GradStore, name: &str) -> Result<Option<Tensor>> {
        match (self.params().iter().find(|param| param.name == name), self.buffers().get(name)) {
            (Some(param), _) => gradients
                .get(&param.shard)
                .map(|shard| param.layout.gather(&shard.detach().contiguous()?, Float::F32))
                .transpose(),
            (None, Some(buffer)) => Ok(gradients.get(buffer).cloned()),
            (None, None) => Err(Error::Invalid(format!("the model has no tensor `{name}`"))),
        }
    }

    /// The mesh that the model is spread over.
    pub fn mesh(&self) -> &Mesh {
        &self.engine.plan.mesh
    }

    /// Sizes and counts for this rank.
    pub fn stats(&self) -> Stats {
        let state = self.engine.state();
        let counts = state.unsharder.counts();
        Stats {
            parameters: self.params().iter().map(|param| param.layout.shape.elem_count()).sum(),
            shard_bytes: self
                .params()
                .iter()
                .map(|param| param.shard.elem_count() * param.shard.dtype().size_in_bytes())
                .sum(),
            bytes_read: self.bytes_read,
            gradient_bytes: self
                .params()
                .iter()
                .filter_map(|param| param.gradient.as_ref())
                .map(|sums| sums.unsharded.bytes() + sums.partial.bytes() + sums.shard.bytes())
                .sum(),
            gathered_bytes: counts.bytes,
            peak_gathered_bytes: counts.peak_bytes,
            gathers: counts.gathers,
            prefetched_gathers: counts.prefetched,
            reductions: state.reducer.reductions,
        }
    }

    pub(crate) fn check_settings_are_used(&self) -> Result<()> {
        Ok(self.engine.check_settings_are_used()?)
    }

    pub(crate) fn params(&self) -> &[Param] {
        &self.engine.store.params
    }

    pub(crate) fn buffers(&self) -> &BTreeMap<String, Tensor> {
        &self.engine.store.buffers
    }
}

impl<M> Network for Sharded<M> {
    fn handle(&self) -> Handle {
        Handle(self.engine.clone())
    }
}

impl<M> std::ops::Deref for Sharded<M> {
    type Target = Unit<M>;

    fn deref(&self) -> &Unit<M> {
        &self.root
    }
}

impl<M> std::ops::DerefMut for Sharded<M> {
    fn deref_mut(&mut self) -> &mut Unit<M> {
        &mut self.root
    }
}

impl<M: Module> Module for Sharded<M> {
    fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        self.root.call(x.clone(), |model, x| model.forward(&x))
    }
}

impl<M> std::fmt::Debug for Sharded<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Sharded").field("mesh", self.mesh()).field("stats", &self.stats()).finish()
    }
}
