//! The choices that are made before a model is built.

mod lora;
mod parallel;
mod placement;
mod policy;
mod precision;
mod wrap;

use std::sync::Arc;

use candle_core::{DType, Shape};
pub use lora::Lora;
pub use parallel::ParallelPlan;
pub use placement::Placement;
pub use policy::{BackwardPrefetch, Policy, Reshard, Strategy};
pub(crate) use policy::{KeepAfterBackward, ResolvedPolicy};
pub use precision::{BaseDtype, MixedPrecision};
pub use wrap::{AutoWrap, ModuleInfo};
pub(super) use wrap::{Choice, ModuleTest};

use crate::pattern::{Patterns, covers};

/// How a model is sharded.
///
/// A pattern covers the whole of a name, and `*` in it stands for any run of characters, dots included.
/// Of two that match, the later wins. A pattern that matches nothing, or never wins, is an error.
#[derive(Clone, Debug, Default)]
pub struct ShardConfig {
    pub(super) name: Option<String>,
    pub(super) precision: MixedPrecision,
    pub(super) compute_dtypes: Vec<(String, DType)>,
    pub(super) policy: Policy,
    pub(super) unit_policies: Vec<(String, Policy)>,
    pub(super) placement: Option<Callback<PlacementOf>>,
    pub(super) parallel_plan: ParallelPlan,
    /// The units that are blocks. With `None` they are found.
    pub(super) blocks: Option<Patterns>,
    pub(super) recompute: Option<Recompute>,
    pub(super) keeps_attention: bool,
    pub(super) offloads_activations: bool,
    pub(super) token_tiles: Option<usize>,
    pub(super) base_dtype: Option<BaseDtype>,
    pub(super) unfused: bool,
    pub(super) gathered_budget: usize,
    pub(super) lora: Option<Lora>,
    pub(super) frozen: Patterns,
    pub(super) ignored: Patterns,
    pub(super) buffers: Patterns,
    pub(super) possibly_unused: Patterns,
}

type PlacementOf = dyn Fn(&str, &Shape) -> Placement + Send + Sync;

/// Which units are checkpointed.
#[derive(Clone, Debug)]
pub(super) struct Recompute {
    /// The test that picks the units. Without one, the blocks are picked.
    pub when: Option<Callback<ModuleTest>>,
    pub every: usize,
}

impl Default for Recompute {
    fn default() -> Self {
        Self { when: None, every: 1 }
    }
}

/// A user's closure, in a setting that is cloned and printed.
pub(super) struct Callback<F: ?Sized>(pub Arc<F>);

impl<F: ?Sized> Clone for Callback<F> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<F: ?Sized> std::fmt::Debug for Callback<F> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a callback")
    }
}

impl ShardConfig {
    /// Everything fully sharded, in f32 and trainable, and nothing recomputed.
    pub fn new() -> Self {
        Self::default()
    }

    /// Names the network in errors and checkpoints; `model` by default.
    ///
    /// A network called `ema`, or such as `ema_2`, is taken for a moving average of another. It is left unsharded
    /// unless a policy names a [`Strategy`], and the weights that [`freeze`](Self::freeze) names keep f32 masters.
    pub fn named(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Sets the dtypes of computation and of gradient traffic.
    pub fn mixed_precision(self, precision: MixedPrecision) -> Self {
        Self { precision, ..self }
    }

    /// These weights are gathered as `dtype`, whatever the constructor asks for.
    pub fn compute_dtype(mut self, pattern: impl Into<String>, dtype: DType) -> Self {
        self.compute_dtypes.push((pattern.into(), dtype));
        self
    }

    /// These weights are gathered as f32 under mixed precision. A constructor can ask for the same
    /// with `vb.to_dtype(DType::F32)`.
    pub fn keep_f32(self, pattern: impl Into<String>) -> Self {
        self.compute_dtype(pattern, DType::F32)
    }

    /// Sets, for every unit, the options that `policy` names.
    pub fn policy(self, policy: Policy) -> Self {
        Self { policy: self.policy.overlaid(policy), ..self }
    }

    /// Sets options for the sharded units of these names, over those of [`policy`](Self::policy). The unit
    /// that is the whole model is called `root`.
    pub fn policy_for(mut self, pattern: impl Into<String>, policy: Policy) -> Self {
        self.unit_policies.push((pattern.into(), policy));
        self
    }

    /// Chooses how each weight is cut, from its name and shape. It must choose alike on every rank.
    pub fn placement(
        self,
        choose: impl Fn(&str, &Shape) -> Placement + Send + Sync + 'static,
    ) -> Self {
        Self { placement: Some(Callback(Arc::new(choose))), ..self }
    }

    /// Splits experts over the mesh's expert axis.
    pub fn parallel_plan(self, plan: ParallelPlan) -> Self {
        Self { parallel_plan: plan, ..self }
    }

    /// Declares the model's blocks: the units with this name or type name, such as `encoder.layer.*` or
    /// `BertLayer`. It can be called again for more. Activation checkpointing, LoRA and a base dtype apply to blocks.
    ///
    /// If none is declared, a block is a unit whose type has `Block` in its name. So is a numbered unit, such
    /// as `layers.3`, unless it holds such a type, lies in a block, or is a single layer. If that finds none,
    /// the blocks are the outermost units of several layers that have a sibling of their own type.
    pub fn blocks(mut self, pattern: impl Into<String>) -> Self {
        self.blocks.get_or_insert_default().push(pattern);
        self
    }

    /// Keeps only the inputs of each [block](Self::blocks), and runs it again in the backward pass.
    pub fn activation_checkpointing(self, enabled: bool) -> Self {
        Self { recompute: enabled.then(|| self.recompute.unwrap_or_default()), ..self }
    }

    /// Turns activation checkpointing on, for the units that pass `test` in place of the blocks.
    pub fn activation_checkpointing_when(
        mut self,
        test: impl Fn(&ModuleInfo) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.recompute.get_or_insert_default().when = Some(Callback(Arc::new(test)));
        self
    }

    /// Turns activation checkpointing on, for the first of those units and each `k`-th after it.
    pub fn activation_checkpointing_every(mut self, k: usize) -> Self {
        self.recompute.get_or_insert_default().every = k;
        self
    }

    /// Checkpointed units also keep the output and log-sums of each [`crate::nn::Attention`], and do not
    /// compute those again. The results are the same to the bit.
    pub fn keep_attention(self, enabled: bool) -> Self {
        Self { keeps_attention: enabled, ..self }
    }

    /// What checkpointed units keep waits in pinned host memory, and is fetched one unit ahead of its backward
    /// pass. On CPU ranks that is where it is anyway.
    pub fn offload_activations(self, enabled: bool) -> Self {
        Self { offloads_activations: enabled, ..self }
    }

    /// The model's calls of [`crate::nn::in_tiles`] work on at most this many tokens at a time. That costs
    /// those layers one more forward pass.
    pub fn token_tiles(self, tokens: usize) -> Self {
        Self { token_tiles: Some(tokens), ..self }
    }

    /// The form in which the frozen matrices of the blocks are held and gathered. They are widened to the
    /// compute dtype while their unit runs. Without it a weight keeps the form of its file, fp8 included.
    pub fn base_dtype(self, dtype: BaseDtype) -> Self {
        Self { base_dtype: Some(dtype), ..self }
    }

    /// With `false`, no unit is gathered before it is needed, in either pass. A [`Policy`] has finer settings.
    pub fn prefetch(mut self, enabled: bool) -> Self {
        let Policy { forward_prefetch: forward, backward_prefetch: backward, .. } =
            &mut self.policy;
        (*forward, *backward) = match enabled {
            true => (
                forward.filter(|units| *units > 0),
                backward.filter(|when| *when != BackwardPrefetch::Off),
            ),
            false => (Some(0), Some(BackwardPrefetch::Off)),
        };
        self
    }

    /// By default a unit's weights travel in one collective, beside the computation. With `false` each
    /// weight has its own, and the rank waits for it at once: slower, but plain to read in a profile.
    pub fn fusion_and_overlap(self, enabled: bool) -> Self {
        Self { unfused: !enabled, ..self }
    }

    /// Up to this many bytes of whole weights stay gathered, frozen ones first, whatever their policy.
    /// Frozen weights are then gathered only once. Trainable ones stay from a forward pass until their
    /// gradients are handed out.
    pub fn gathered_budget(self, bytes: usize) -> Self {
        Self { gathered_budget: bytes, ..self }
    }

    /// Freezes the model, and trains low-rank adapters on its linear layers.
    pub fn lora(self, lora: Lora) -> Self {
        Self { lora: Some(lora), ..self }
    }

    /// These weights get no gradient and are not among the model's variables. They are sharded in the
    /// dtype that they are stored in.
    pub fn freeze(mut self, pattern: impl Into<String>) -> Self {
        self.frozen.push(pattern);
        self
    }

    /// These weights are left alone: every rank holds them whole and in f32, and their gradients are
    /// its own. They are in [`crate::Sharded::ignored_vars`]. `encoder.*` ignores a whole module.
    pub fn ignore(mut self, pattern: impl Into<String>) -> Self {
        self.ignored.push(pattern);
        self
    }

    /// These tensors are not weights: every rank loads them whole and at once, so a constructor may
    /// compute with them. Integer tensors and those called `running_*` always are buffers.
    pub fn buffer(mut self, pattern: impl Into<String>) -> Self {
        self.buffers.push(pattern);
        self
    }

    /// These weights, or some of their rows, may be reached by no gradient in the first backward pass, and
    /// units of these names may ignore an input. Otherwise that is an error, as it is how a cut gradient shows.
    pub fn possibly_unused(mut self, pattern: impl Into<String>) -> Self {
        self.possibly_unused.push(pattern);
        self
    }

    pub(super) fn is_average(&self) -> bool {
        self.name.as_ref().is_some_and(|name| {
            name.strip_prefix("ema").is_some_and(|rest| !rest.starts_with(char::is_alphabetic))
        })
    }

    pub(super) fn compute_dtype_of(&self, name: &str) -> Option<DType> {
        self.compute_dtypes
            .iter()
            .rfind(|(pattern, _)| covers(pattern, name))
            .map(|(_, dtype)| *dtype)
    }

    /// The policies that apply to a unit, the weakest first.
    pub(super) fn policies_of(&self, unit: &str) -> impl Iterator<Item = Policy> {
        let own = self.unit_policies.iter().filter(move |(pattern, _)| covers(pattern, unit));
        [self.policy].into_iter().chain(own.map(|(_, policy)| *policy))
    }
}
