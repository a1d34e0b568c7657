//! One sharded weight: its shard, its gradients, and where its elements live.

mod file_tensor;
mod hollow;
mod layout;
mod region;
mod spec;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use candle_core::{DType, Device, Result, Tensor, Var};
use candle_fsdp_kernels::memory::ledger::{Purpose, Scope};
use candle_fsdp_kernels::{self as kernels, Code, Strided};
use candle_nn::Init;
pub(crate) use file_tensor::{FileTensor, INDEX, is_stack};
pub(crate) use hollow::{is_about_a_hollow_weight, storage_address};
pub(crate) use layout::Layout;
use layout::Listing;
pub(crate) use region::Region;
pub(crate) use spec::{ParamSpec, RowsOf};

use super::config::ResolvedPolicy;
use crate::autograd::{Edge, Registration, Switch, grad_hook};
use crate::comm::Fp8;
use crate::memory::{Accumulator, Buffer, Float, Place, dtype_of, read, swap_storage, update};

/// A weight of a sharded model. FSDP2 calls this an `FSDPParam`.
pub(crate) struct Param {
    pub name: String,
    /// What the model holds: the full shape in the compute dtype, with data only while it is in use.
    pub unsharded: Tensor,
    pub compute_dtype: Float,
    /// The dtype of the file that it came from.
    pub stored: Float,
    /// How the weight starts if nothing is loaded.
    pub init: Init,
    /// Whether it is added to the model, as an adapter is, so that the model's files need not have it.
    pub is_new: bool,
    /// Whether a linear layer with an adapter uses it as `[inputs, outputs]`.
    pub is_transposed: bool,
    pub(crate) rows_of: Option<RowsOf>,
    pub(crate) is_embedding: bool,
    pub(crate) is_adapted: bool,
    /// Whether it is frozen, but must be reached by a gradient.
    pub(crate) is_watched: bool,
    /// Whether its master started at random within the rounding of the stored value.
    pub dithered: AtomicBool,
    /// Whether its first values came from no file.
    pub drawn: AtomicBool,
    pub layout: Arc<Layout>,
    /// This rank's share of the master weight: f32 or, if it is frozen, the stored dtype or the base dtype. With a
    /// `code` it is that code's words, which only [`Self::values`] and a gather may read.
    pub shard: Var,
    pub code: Option<Code>,
    /// If the shard holds less than the file did, its term in the digest of the file's values.
    pub digest_of_file: Option<AtomicU64>,
    /// The policy of this weight's unit; for a tied weight, of the first unit.
    pub(crate) policy: ResolvedPolicy,
    /// `None` if the weight is frozen.
    pub(crate) gradient: Option<Gradients>,
    changed: AtomicBool,
    _listing: Listing,
}

/// A weight's gradient at each stage of its reduction, all in f32.
pub(crate) struct Gradients {
    /// This rank's own full gradient, from the backward of a unit until its reduce-scatter.
    pub unsharded: Arc<Accumulator>,
    /// This rank's share of the sum over its shard group, while the sum over replicas is deferred.
    pub partial: Arc<Accumulator>,
    /// This rank's share of the mean over ranks, summed over micro-batches.
    pub shard: Arc<Accumulator>,
    /// Lets the layers of `nn` write straight into `unsharded`.
    _edge: Registration,
}

impl Param {
    /// `wanted` is on while its network's weights are to get gradients.
    pub(crate) fn new(
        spec: ParamSpec,
        layout: Layout,
        policy: ResolvedPolicy,
        wanted: &Switch,
    ) -> Result<Self> {
        let ParamSpec {
            name,
            unsharded,
            compute_dtype,
            stored,
            master,
            init,
            is_new,
            rows_of,
            is_embedding,
            ..
        } = spec;
        let ParamSpec { trainable, is_watched, is_adapted, is_transposed, code, .. } = spec;
        let policy = if is_embedding {
            ResolvedPolicy { fp8: policy.fp8.map(Fp8::for_embedding), ..policy }
        } else {
            policy
        };
        let (layout, place) = (Arc::new(layout), Place::of(unsharded.device())?);
        let home = policy.transfer_options().home(&place);
        let gradient = trainable.then(|| {
            let [sum, partial, shard] = [
                (&place, unsharded.elem_count()),
                (&home, layout.shard_len()),
                (&home, layout.shard_len()),
            ]
            .map(|(place, len)| Arc::new(Accumulator::new(place, Float::F32, len)));
            let edge = Edge { token: grad_hook(&unsharded, || Ok(None))?, sum: sum.clone() };
            Result::Ok(Gradients {
                unsharded: sum,
                partial,
                shard,
                _edge: edge.register(&unsharded, Some(wanted)),
            })
        });
        let _scope = Scope::of(Purpose::Weights);
        let words = code.map(|_| Code::words(layout.shard_len()).into());
        let shard = home.zeros(words.as_ref().unwrap_or(&layout.shard_shape), dtype_of(master))?;
        let is_rounded = code.is_some() || master.size() < stored.size();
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
            unsharded,
            compute_dtype,
            stored,
            init,
            is_new,
            rows_of,
            layout,
            shard,
            code,
            digest_of_file: is_rounded.then(AtomicU64::default),
            policy,
        })
    }

    pub fn is_trainable(&self) -> bool {
        self.gradient.is_some()
    }

    pub fn is_dithered(&self) -> bool {
        self.dithered.load(Ordering::Relaxed)
    }

    /// Whether the weight can differ from what the model was built with, so that a checkpoint must store it.
    pub fn is_state(&self) -> bool {
        self.is_trainable() || self.changed.load(Ordering::Relaxed)
    }

    /// Every rank must call this when it writes a frozen shard of a model that has been built.
    pub fn mark_changed(&self) {
        self.changed.store(true, Ordering::Relaxed);
    }

    pub(crate) fn unsharded_bytes(&self) -> usize {
        self.unsharded.elem_count() * self.compute_dtype.size()
    }

    /// Whether the shard is the whole weight as the model needs it, so that it can be lent, not copied.
    pub(crate) fn can_be_lent(&self) -> bool {
        let shards = self.layout.local().mesh.shard_group();
        let is_away = self.policy.cpu_offload.is_some() && shards.place().gpu().is_some();
        let is_as_needed = self.shard.dtype() == self.unsharded.dtype() && self.code.is_none();
        shards.size() == 1 && is_as_needed && !is_away
    }

    /// Gives the hollow weight its data. Every view of the weight, and every edge of a graph that holds it, sees the data.
    pub(crate) fn put_in(&self, values: Buffer) -> Result<()> {
        swap_storage(&self.unsharded, values.into_storage()).map(drop)
    }

    /// Takes the data out, and leaves the weight hollow.
    pub(crate) fn take_out(&self) -> Result<Buffer> {
        Buffer::take_from(&self.unsharded)
    }

    /// Sets the shard's elements from `start` on.
    pub fn fill(&self, start: usize, values: &Tensor) -> Result<()> {
        self.fill_with_scales(start, values, |_| None)
    }

    /// [`Self::fill`], where `scale_at` may give the scale for the block of codes that starts at an element of
    /// the weight. A weight in codes is filled in whole blocks, but for its very end.
    pub fn fill_with_scales(
        &self,
        mut start: usize,
        values: &Tensor,
        scale_at: impl Fn(usize) -> Option<f32> + Sync,
    ) -> Result<()> {
        let mut values = values.clone();
        if let Some(code) = self.code {
            let mut wide =
                values.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.to_vec1::<f32>()?;
            wide.resize(wide.len().next_multiple_of(Code::BLOCK), 0.);
            let own = self.layout.own_region().runs().next().map_or(0..0, |(_, run)| run);
            let scale_of = |block: usize| {
                Some(own.start + start + block * Code::BLOCK)
                    .filter(|at| own.contains(at))
                    .and_then(&scale_at)
            };
            let words = kernels::cpu::quantize(code, &wide, scale_of);
            (start, values) = (Code::words(start), Tensor::new(words, &Device::Cpu)?);
        }
        let (values, len) = (values.to_device(self.shard.device())?, values.elem_count());
        update(&self.shard, |shard| {
            kernels::copy_strided(
                Strided::whole(len),
                read(&values)?.input(),
                shard.narrow(start..start + len),
            )
        })
    }

    /// This rank's share of the weight's values.
    pub fn values(&self) -> Result<Tensor> {
        values_of(&self.shard, self.code, &self.layout)
    }

    /// The whole weight, in f32. Every rank of its shard group must ask for it.
    pub fn gather(&self) -> crate::error::Result<Tensor> {
        self.layout.gather(&self.values()?, Float::F32)
    }

    pub(crate) fn shares_memory_with(&self, tensor: &Tensor) -> bool {
        storage_address(&self.unsharded) == storage_address(tensor)
    }
}

/// The values in a shard, which are widened to f32 if it is the words of a `code`.
pub(crate) fn values_of(shard: &Tensor, code: Option<Code>, layout: &Layout) -> Result<Tensor> {
    let Some(code) = code else { return Ok(shard.detach()) };
    let widen = |out: kernels::Output| kernels::dequantize(code, read(shard)?.input(), out);
    Ok(Buffer::like(shard, layout.shard_len(), widen)?.into_tensor(&layout.shard_shape))
}
