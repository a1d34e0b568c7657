//! A model whose weights are spread over a mesh.

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_core::backprop::GradStore;
use candle_core::{Module, Tensor, Var};
use candle_nn::VarMap;

use super::engine::Engine;
use super::network::{Handle, Network};
use super::sharder::ROOT;
use super::unit::Binding;
use super::usage::CURE;
use super::{Blueprint, Param, ShardConfig, Sharder, Unit};
use crate::error::refuse;
use crate::memory::Float;
use crate::{Error, Mesh, Result};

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
    /// Bytes of this rank's shards of them.
    pub shard_bytes: usize,
    /// Bytes of weights that this rank read from files.
    pub bytes_read: u64,
    /// The most bytes of whole weights that this rank has held at once, prefetched ones included.
    pub peak_gathered_bytes: usize,
    /// All-gathers started, one for each unit each time.
    pub gathers: usize,
    /// How many of those were started before their unit needed them.
    pub prefetched_gathers: usize,
    /// Reduce-scatters started.
    pub reductions: usize,
}

impl<M> Sharded<M> {
    /// The shards are still zeros. `origin` says what will fill them, for the ranks to compare.
    pub(crate) fn new(
        model: M,
        choose: impl FnOnce(&M, &mut Sharder) -> candle_core::Result<()>,
        blueprint: Blueprint,
        mesh: &Mesh,
        config: &ShardConfig,
        origin: &str,
    ) -> Result<Self> {
        let root = Unit::around(model, ROOT.into());
        let mut sharder = Sharder::new(&blueprint, config);
        choose(root.module(), &mut sharder)?;
        let (plans, bindings): (_, Vec<_>) =
            sharder.finish(root.binding.clone())?.into_iter().unzip();
        let engine = Engine::new(mesh, config, blueprint, plans, origin)?;
        for (unit, binding) in bindings.iter().enumerate() {
            binding.get_or_init(|| Binding { engine: engine.clone(), unit });
        }
        Ok(Self { root, engine, bytes_read: 0, report: Default::default() })
    }
}

impl<M> Sharded<M> {
    /// Calls a method of the model whose arguments need no gradient, as most batches do not.
    pub fn run<O: super::Tensors>(
        &self,
        body: impl FnOnce(&M) -> candle_core::Result<O>,
    ) -> candle_core::Result<O> {
        self.root.call((), |model, ()| body(model))
    }

    /// This rank's shards of the trainable weights, in the order of their names. Each is a flat f32
    /// tensor, padded with zeros to the same length on every rank.
    pub fn vars(&self) -> Vec<Var> {
        self.trainable().into_values().collect()
    }

    /// The same shards, under the names of their weights.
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
        self.engine.progress.lock().accumulating = true;
        let finished = || self.engine.progress.lock().finished;
        let others = self.engine.ending_job_on_error(|| {
            let (before, others) = (finished(), loss.backward()?);
            if finished() == before && self.engine.anchor.get().is_some() {
                refuse!("no gradient reached the model from this loss. {CURE}; and a rank with no data must call `skip`");
            }
            Ok(others)
        });
        self.engine.progress.lock().accumulating = false;
        Ok(others?)
    }

    /// The gradients that have accumulated, moved out without a copy. A weight that no rank used has none.
    pub fn take_gradients(&self) -> Result<GradStore> {
        self.mesh().all().check_not_failed()?;
        self.engine.progress.lock().check_not_broken_off()?;
        let mut store = GradStore::default();
        for (at, param) in self.params().iter().enumerate() {
            if let Some(gradient) = self.engine.take_gradient(at)? {
                store.insert(&param.shard, gradient.into_tensor(param.shard.shape()));
            }
        }
        Ok(store)
    }

    /// The whole of one weight, in f32, or a buffer. Every rank must ask for it.
    pub fn full_tensor(&self, name: &str) -> Result<Tensor> {
        match (self.params().iter().find(|param| param.name == name), self.buffers().get(name)) {
            (Some(param), _) => self.gather(param, Float::F32),
            (None, Some(buffer)) => Ok(buffer.detach()),
            (None, None) => Err(Error::Invalid(format!("the model has no tensor `{name}`"))),
        }
    }

    /// The mesh that it is spread over.
    pub fn mesh(&self) -> &Mesh {
        &self.engine.mesh
    }

    /// Sizes and counts for this rank.
    pub fn stats(&self) -> Stats {
        let counts = self.engine.residency.lock().counts;
        Stats {
            parameters: self.params().iter().map(|param| param.layout.shape.elem_count()).sum(),
            shard_bytes: self
                .params()
                .iter()
                .map(|param| param.layout.shard_len() * Float::F32.size())
                .sum(),
            bytes_read: self.bytes_read,
            peak_gathered_bytes: counts.peak_bytes,
            gathers: counts.gathers,
            prefetched_gathers: counts.prefetched,
            reductions: self.engine.progress.lock().reductions,
        }
    }

    pub(crate) fn gather(&self, param: &Param, float: Float) -> Result<Tensor> {
        param.layout.gather(&param.shard, float)
    }

    pub(crate) fn params(&self) -> &[Param] {
        &self.engine.params
    }

    pub(crate) fn buffers(&self) -> &BTreeMap<String, Tensor> {
        &self.engine.buffers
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
