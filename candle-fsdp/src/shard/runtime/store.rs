//! The tensors of a sharded model.

use std::collections::{BTreeMap, HashMap, HashSet};

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, TensorId, Var};

use crate::memory::{Accumulator, Buffer, Float, Place};
use crate::shard::param::Param;

pub(crate) struct ParamStore {
    pub params: Vec<Param>,
    /// The tensors that are not sharded: buffers, and ignored weights.
    pub buffers: BTreeMap<String, Tensor>,
    /// The ignored weights that train, each with this rank's gradient.
    pub ignored: Vec<(Var, Accumulator)>,
    param_by_id: HashMap<TensorId, usize>,
    buffer_ids: HashSet<TensorId>,
}

/// Something that trains, by its index in `params` or in `ignored`.
#[derive(Clone, Copy)]
pub(crate) enum Variable {
    Shard(usize),
    Ignored(usize),
}

impl ParamStore {
    pub fn new(
        params: Vec<Param>,
        buffers: BTreeMap<String, Tensor>,
        ignored: impl Iterator<Item = Var>,
        place: &Place,
    ) -> Self {
        let with_gradient = |var: Var| {
            let sum = Accumulator::new(place, Float::F32, var.elem_count());
            (var, sum)
        };
        Self {
            param_by_id: params.iter().map(|param| param.unsharded.id()).zip(0..).collect(),
            buffer_ids: buffers.values().map(Tensor::id).collect(),
            ignored: ignored.map(with_gradient).collect(),
            params,
            buffers,
        }
    }

    /// The index of the weight whose unsharded tensor has this id.
    pub fn param_of(&self, id: &TensorId) -> Option<usize> {
        self.param_by_id.get(id).copied()
    }

    pub fn contains(&self, id: &TensorId) -> bool {
        self.param_by_id.contains_key(id) || self.buffer_ids.contains(id)
    }

    /// Everything that trains.
    pub fn variables(&self) -> impl Iterator<Item = (Variable, &Var)> {
        let shards = self.params.iter().enumerate().filter(|(_, param)| param.is_trainable());
        let ignored =
            self.ignored.iter().enumerate().map(|(at, (var, _))| (Variable::Ignored(at), var));
        shards.map(|(at, param)| (Variable::Shard(at), &param.shard)).chain(ignored)
    }

    /// Adds the gradients that candle's own ops left in `store` to those that our ops wrote directly.
    pub fn add_gradients(&self, store: GradStore) -> Result<()> {
        for id in store.get_ids() {
            let sums = self.param_of(id).and_then(|at| self.params[at].gradient.as_ref());
            if let Some((sums, gradient)) = sums.zip(store.get_id(*id)) {
                sums.unsharded.add(Buffer::take_from(gradient)?)?;
            }
        }
        for (var, sum) in &self.ignored {
            if let Some(gradient) = store.get(var) {
                sum.add(Buffer::take_from(gradient)?)?;
            }
        }
        Ok(())
    }
}
