//! One sharded weight.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::{DType, Result, Shape, Tensor, Var};
use candle_fsdp_kernels::memory::ledger::{Purpose, Scope};
use candle_nn::Init;

use super::config::Rules;
use super::layout::{Layout, Listing};
use crate::autograd::{Edge, Registration, Switch, tap};
use crate::comm::Fp8;
use crate::memory::{
    Accumulator, Buffer, Float, Place, dtype_of, leaf, read, swap_storage, update,
};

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

/// The same for a tensor and its views, and for no other tensor that is alive.
pub(super) fn storage_address(tensor: &Tensor) -> usize {
    std::ptr::from_ref(&*tensor.storage_and_layout().0).addr()
}

/// A weight that a constructor has asked for. It has no shard until its unit's policy is known.
pub(super) struct ParamSpec {
    pub name: String,
    pub whole: Tensor,
    pub trainable: bool,
    /// Whether it is a frozen weight that candle tracks all the same, to show if its norm cuts the graph.
    pub is_watched: bool,
    pub float: Float,
    pub stored: Float,
    /// The dtype of its shard.
    pub master: Float,
    pub init: Init,
    pub is_new: bool,
    pub is_embedding: bool,
    pub is_adapted: bool,
    /// Whether a linear layer with an adapter uses it as `[inputs, outputs]`.
    pub is_transposed: bool,
    /// That of all of it. `whole` is less if it is split over the expert axis, along `expert_dim`.
    pub shape: Shape,
    pub expert_dim: Option<usize>,
}

impl ParamSpec {
    pub fn new(
        name: &str,
        shape: &Shape,
        float: Float,
        init: Init,
        trainable: bool,
        place: &Place,
    ) -> Result<Self> {
        // A tensor takes its dtype from its first storage, and keeps it.
        let whole = leaf(Buffer::unfilled(place, float, 0)?.into_storage(), shape, trainable);
        swap_storage(&whole, place.hollow()?)?;
        let (stored, master) = (Float::F32, Float::F32);
        Ok(Self {
            name: name.into(),
            whole,
            float,
            stored,
            master,
            init,
            is_new: false,
            is_embedding: false,
            is_adapted: false,
            is_transposed: false,
            trainable,
            is_watched: false,
            shape: shape.clone(),
            expert_dim: None,
        })
    }
}

pub(crate) struct Param {
    pub name: String,
    /// What the model holds: the full shape in the compute dtype, with data only while it is in use.
    pub whole: Tensor,
    pub compute_dtype: Float,
    /// The dtype of the file that it came from.
    pub stored: Float,
    /// How it starts if nothing is loaded.
    pub init: Init,
    /// Whether it is added to the model, as an adapter is, so that the model's files need not have it.
    pub is_new: bool,
    /// Whether a linear layer with an adapter uses it as `[inputs, outputs]`.
    pub is_transposed: bool,
    pub(super) is_embedding: bool,
    pub(super) is_adapted: bool,
    /// Whether it is frozen, but must be reached by a gradient.
    pub(super) is_watched: bool,
    /// Whether its master started at random within the rounding of the stored value.
    pub dithered: AtomicBool,
    /// Whether its first values came from no file.
    pub drawn: AtomicBool,
    pub layout: Arc<Layout>,
    /// This rank's share of the master weight: f32, or the stored dtype if it is frozen.
    pub shard: Var,
    /// Those of the first unit that has it.
    pub(super) rules: Rules,
    /// `None` if frozen.
    pub(super) gradient: Option<Gradients>,
    changed: AtomicBool,
    _listing: Listing,
}

/// All in f32.
pub(super) struct Gradients {
    /// This rank's own, from the backward of a unit until its reduce-scatter.
    pub whole: Arc<Accumulator>,
    /// This rank's share of the sum over its shard group, while the sum over replicas is deferred.
    pub partial: Arc<Accumulator>,
    /// This rank's share of the mean over ranks, summed over micro-batches.
    pub shard: Arc<Accumulator>,
    /// Lets the layers of `nn` write straight into `whole`.
    _edge: Registration,
}

impl Param {
    /// `wanted` is on while its network's weights are to get gradients.
    pub(super) fn new(
        draft: ParamSpec,
        layout: Layout,
        rules: Rules,
        wanted: &Switch,
    ) -> Result<Self> {
        let ParamSpec { name, whole, float, stored, master, init, is_new, is_embedding, .. } =
            draft;
        let ParamSpec { trainable, is_watched, is_adapted, is_transposed, .. } = draft;
        let rules = if is_embedding {
            Rules { fp8: rules.fp8.map(Fp8::for_embedding), ..rules }
        } else {
            rules
        };
        let (layout, place) = (Arc::new(layout), Place::of(whole.device())?);
        let home = rules.transfer_options().home(&place);
        let gradient = trainable.then(|| {
            let [sum, partial, shard] = [
                (&place, whole.elem_count()),
                (&home, layout.shard_len()),
                (&home, layout.shard_len()),
            ]
            .map(|(place, len)| Arc::new(Accumulator::new(place, Float::F32, len)));
            let edge = Edge { core: tap(&whole, || Ok(None))?, sum: sum.clone() };
            Result::Ok(Gradients {
                whole: sum,
                partial,
                shard,
                _edge: edge.register(&whole, Some(wanted)),
            })
        });
        let _scope = Scope::of(Purpose::Weights);
        let shard = home.zeros(&layout.shard_shape, dtype_of(master))?;
        Ok(Self {
            gradient: gradient.transpose()?,
            changed: AtomicBool::new(false),
            dithered: AtomicBool::new(false),
            drawn: AtomicBool::new(false),
            is_transposed,
            is_embedding,
            is_adapted,
            is_watched,
            _listing: layout.list(&shard),
            name,
            whole,
            compute_dtype: float,
            stored,
            init,
            is_new,
            layout,
            shard,
            rules,
        })
    }

    pub fn is_trainable(&self) -> bool {
        self.gradient.is_some()
    }

    pub fn is_dithered(&self) -> bool {
        self.dithered.load(Ordering::Relaxed)
    }

    /// Whether it can differ from what the model was built with.
    pub fn is_state(&self) -> bool {
        self.is_trainable() || self.changed.load(Ordering::Relaxed)
    }

    /// Every rank must call it when it writes a frozen shard of a model that has been built.
    pub fn mark_changed(&self) {
        self.changed.store(true, Ordering::Relaxed);
    }

    pub(super) fn whole_bytes(&self) -> usize {
        self.whole.elem_count() * self.compute_dtype.size()
    }

    /// Whether the shard is the whole weight as the model needs it, so that it can be lent, not copied.
    pub(super) fn can_be_lent(&self) -> bool {
        let shards = self.layout.local().mesh.shard_group();
        let is_away = self.rules.cpu_offload.is_some() && shards.place().gpu().is_some();
        shards.size() == 1 && self.shard.dtype() == self.whole.dtype() && !is_away
    }

    /// Every view of the weight, and every edge of a graph that holds it, sees the data.
    pub(super) fn put_in(&self, values: Buffer) -> Result<()> {
        swap_storage(&self.whole, values.into_storage()).map(drop)
    }

    /// Leaves the weight hollow.
    pub(super) fn take_out(&self) -> Result<Buffer> {
        Buffer::take_from(&self.whole)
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
        storage_address(&self.whole) == storage_address(tensor)
    }
}
