//! One sharded weight.

use std::sync::Arc;

use candle_core::{DType, Result, Shape, Tensor, Var};
use candle_nn::Init;

use super::layout::{Layout, Listing, Placement};
use crate::Mesh;
use crate::accumulator::Accumulator;
use crate::autograd::{Edge, Registration, tap};
use crate::memory::{Buffer, Float, Place, leaf, read, swap_storage, update};

/// Whether `error` comes from using a weight that was not gathered.
pub(super) fn is_about_a_hollow_weight(error: &candle_core::Error) -> bool {
    let message = error.to_string();
    // Some of CUDA's ops do not name the dtype. The spelling is candle's.
    ["dtype mismatch in copy", "does not uspport this dtype"]
        .iter()
        .any(|text| message.contains(text))
        || message
            .split(|c: char| !c.is_alphanumeric())
            .any(|word| word.eq_ignore_ascii_case(DType::F4.as_str()))
}

pub(crate) struct Param {
    pub name: String,
    /// What the model holds: the full shape in the compute dtype, with data only while gathered.
    pub whole: Tensor,
    pub float: Float,
    /// The dtype of the file that it came from.
    pub stored: Float,
    /// How it starts if nothing is loaded.
    pub init: Init,
    /// Whether it is added to the model, as an adapter is, so that the model's files need not have it.
    pub is_new: bool,
    pub layout: Arc<Layout>,
    /// This rank's share of the f32 master weight.
    pub shard: Var,
    /// `None` if frozen.
    pub(super) gradient: Option<Gradients>,
    _listing: Listing,
}

/// Both in f32.
pub(super) struct Gradients {
    /// This rank's own, from the backward of a unit until its reduce-scatter.
    pub whole: Arc<Accumulator>,
    /// This rank's share of the mean over ranks, summed over micro-batches.
    pub shard: Arc<Accumulator>,
    /// Lets the layers of `nn` write straight into `whole`.
    _edge: Registration,
}

impl Param {
    pub(super) fn new(
        name: &str,
        shape: Shape,
        float: Float,
        stored: Float,
        init: Init,
        mesh: &Mesh,
        trainable: bool,
    ) -> Result<Self> {
        let (layout, place) =
            (Arc::new(Layout::new(name, &shape, mesh, Placement::Elements)?), mesh.all().place());
        // A tensor takes its dtype from its first storage, and keeps it.
        let whole = leaf(Buffer::unfilled(place, float, 0)?.into_storage(), shape, trainable);
        swap_storage(&whole, place.hollow()?)?;
        let gradient = trainable.then(|| {
            let [sum, shard] = [whole.elem_count(), layout.shard_len()]
                .map(|len| Arc::new(Accumulator::new(place, Float::F32, len)));
            let edge = Edge { core: tap(&whole, || Ok(None))?, sum: sum.clone() };
            Result::Ok(Gradients { whole: sum, shard, _edge: edge.register(&whole) })
        });
        let shard = Var::zeros(&layout.shard_shape, DType::F32, &place.device())?;
        Ok(Self {
            name: name.into(),
            whole,
            float,
            stored,
            init,
            is_new: false,
            _listing: layout.list(&shard),
            layout,
            shard,
            gradient: gradient.transpose()?,
        })
    }

    pub fn is_trainable(&self) -> bool {
        self.gradient.is_some()
    }

    /// Whether it can differ from what the model was built with.
    pub fn is_state(&self) -> bool {
        self.is_trainable()
    }

    pub(super) fn whole_bytes(&self) -> usize {
        self.whole.elem_count() * self.float.size()
    }

    /// Every view of the weight, and every edge of a graph that holds it, sees the change.
    pub(super) fn set_whole(&self, values: Option<Buffer>) -> Result<()> {
        let storage = values.map_or_else(
            || Place::of(self.whole.device())?.hollow(),
            |values| Ok(values.into_storage()),
        )?;
        swap_storage(&self.whole, storage).map(drop)
    }

    /// Sets the shard's elements from `start` on.
    pub fn fill(&self, start: usize, values: &Tensor) -> Result<()> {
        let (values, range) =
            (values.to_device(self.shard.device())?, start..start + values.elem_count());
        update(&self.shard, |shard| {
            candle_fsdp_kernels::copy(read(&values)?.input(), shard.narrow(range))
        })
    }

    pub(super) fn shares_memory_with(&self, tensor: &Tensor) -> bool {
        std::ptr::eq(&*self.whole.storage_and_layout().0, &*tensor.storage_and_layout().0)
    }
}
