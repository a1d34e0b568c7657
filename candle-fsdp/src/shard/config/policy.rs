//! The options that can differ from unit to unit.

use std::fmt::Debug;

use candle_core::{DType, Result};

use super::ShardConfig;
use crate::comm::{CpuOffload, Fp8, TransferOptions};
use crate::error::refuse;
use crate::memory::{Float, float_of};
use crate::mesh::Mesh;

/// What is sharded. On a hybrid mesh it is sharded within each copy of the model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Strategy {
    /// Weights, gradients and optimizer state, as in ZeRO-3.
    #[default]
    Full,
    /// Sharded as in `Full` between steps, but weights stay gathered from the forward to the backward pass, and between
    /// micro-batches under [`crate::no_sync`], as in ZeRO-2.
    GradOp,
    /// Nothing: every rank holds all, and gradients are all-reduced.
    None,
}

/// What becomes of a unit's weights between its forward and its backward pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reshard {
    /// The weights are freed, and gathered again.
    Always,
    /// The weights stay gathered.
    Never,
    /// Each run of this many ranks keeps one copy between them, so the second gather stays within it.
    /// It must divide the shard size, and be neither 1 nor that size. Split experts whose expert-FSDP
    /// size it does not divide in that way are freed.
    ToGroupOf(usize),
}

/// When, in the backward pass, the next unit's gather starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum BackwardPrefetch {
    /// Before this unit's gradients are computed: the most overlap.
    #[default]
    Before,
    /// After this unit's weights have been freed, which takes less memory.
    After,
    /// Only when the next unit needs its weights.
    Off,
}

/// Options of a unit. It holds only those that it is given, and leaves the rest as they were.
///
/// ```
/// use candle_fsdp::{Policy, Reshard, ShardConfig, Strategy};
///
/// let config = ShardConfig::new()
///     .policy(Policy::new().forward_prefetch(2))
///     .policy_for("blocks.29*", Policy::new().reshard_after_forward(Reshard::Never))
///     .policy_for("root", Policy::new().strategy(Strategy::None));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Policy {
    strategy: Option<Strategy>,
    reshard_after_forward: Option<Reshard>,
    reshard_after_backward: Option<bool>,
    pub(super) forward_prefetch: Option<usize>,
    pub(super) backward_prefetch: Option<BackwardPrefetch>,
    reduce_dtype: Option<DType>,
    gradient_divisor: Option<f64>,
    fp8: Option<Option<Fp8>>,
    cpu_offload: Option<Option<CpuOffload>>,
    input_dtype: Option<Option<DType>>,
    output_dtype: Option<Option<DType>>,
}

impl Policy {
    /// A policy that changes nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// [`Strategy::Full`] by default.
    pub fn strategy(self, strategy: Strategy) -> Self {
        Self { strategy: Some(strategy), ..self }
    }

    /// By default [`Reshard::Always`], but for the root, whose backward pass comes at once.
    pub fn reshard_after_forward(self, reshard: Reshard) -> Self {
        Self { reshard_after_forward: Some(reshard), ..self }
    }

    /// With `false`, the weights stay gathered after the backward pass of a micro-batch, for the next one. They
    /// are freed when the gradients are handed out, and their shards must not be changed before that.
    pub fn reshard_after_backward(self, enabled: bool) -> Self {
        Self { reshard_after_backward: Some(enabled), ..self }
    }

    /// How many of the units that came next on the last step are gathered while this one runs. By default
    /// it is one, and up to two more while they come to less than 4 MiB.
    pub fn forward_prefetch(self, units: usize) -> Self {
        Self { forward_prefetch: Some(units), ..self }
    }

    /// [`BackwardPrefetch::Before`] by default.
    pub fn backward_prefetch(self, prefetch: BackwardPrefetch) -> Self {
        Self { backward_prefetch: Some(prefetch), ..self }
    }

    /// The dtype that gradients travel in, in place of that of the [`crate::MixedPrecision`].
    pub fn reduce_dtype(self, dtype: DType) -> Self {
        Self { reduce_dtype: Some(dtype), ..self }
    }

    /// What the sum of the ranks' gradients is divided by; by default their number.
    pub fn gradient_divisor(self, divisor: f64) -> Self {
        Self { gradient_divisor: Some(divisor), ..self }
    }

    /// Sends weights and gradients in eight bits. `None`, the default, turns that off.
    pub fn fp8(self, fp8: impl Into<Option<Fp8>>) -> Self {
        Self { fp8: Some(fp8.into()), ..self }
    }

    /// Keeps the shards and their gradients on the host. `None`, the default, turns that off.
    pub fn cpu_offload(self, offload: impl Into<Option<CpuOffload>>) -> Self {
        Self { cpu_offload: Some(offload.into()), ..self }
    }

    /// Casts the float inputs of each call. None are by default: it would round timesteps and rotary tables.
    pub fn input_dtype(self, dtype: impl Into<Option<DType>>) -> Self {
        Self { input_dtype: Some(dtype.into()), ..self }
    }

    /// Casts the float outputs of each call. None are by default.
    pub fn output_dtype(self, dtype: impl Into<Option<DType>>) -> Self {
        Self { output_dtype: Some(dtype.into()), ..self }
    }

    pub(super) fn overlaid(self, top: Self) -> Self {
        Self {
            strategy: top.strategy.or(self.strategy),
            reshard_after_forward: top.reshard_after_forward.or(self.reshard_after_forward),
            reshard_after_backward: top.reshard_after_backward.or(self.reshard_after_backward),
            forward_prefetch: top.forward_prefetch.or(self.forward_prefetch),
            backward_prefetch: top.backward_prefetch.or(self.backward_prefetch),
            reduce_dtype: top.reduce_dtype.or(self.reduce_dtype),
            gradient_divisor: top.gradient_divisor.or(self.gradient_divisor),
            fp8: top.fp8.or(self.fp8),
            cpu_offload: top.cpu_offload.or(self.cpu_offload),
            input_dtype: top.input_dtype.or(self.input_dtype),
            output_dtype: top.output_dtype.or(self.output_dtype),
        }
    }

    /// As [`Self::overlaid`], but a unit that is given another strategy takes that strategy's resharding.
    fn narrowed(self, top: Self) -> Self {
        match top.strategy.is_some_and(|strategy| strategy != self.strategy.unwrap_or_default()) {
            true => Self { reshard_after_forward: None, reshard_after_backward: None, ..self },
            false => self,
        }
        .overlaid(top)
    }
}

/// When a unit's weights stay gathered after its backward pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KeepAfterBackward {
    Never,
    WithoutSync,
    WhileAccumulating,
}

/// A unit's policy, checked and with nothing left open.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ResolvedPolicy {
    pub replicated: bool,
    pub after_forward: Reshard,
    pub after_backward: KeepAfterBackward,
    /// How many units are gathered ahead. With `None`, their sizes decide.
    pub forward_prefetch: Option<usize>,
    pub backward_prefetch: BackwardPrefetch,
    pub reduce_dtype: Float,
    pub divisor: f64,
    pub fp8: Option<Fp8>,
    pub cpu_offload: Option<CpuOffload>,
    pub input_dtype: Option<DType>,
    pub output_dtype: Option<DType>,
}

impl ResolvedPolicy {
    /// Merges the policies that apply to a unit. They come in order, the weakest first.
    pub fn new(
        policies: impl Iterator<Item = Policy>,
        is_root: bool,
        config: &ShardConfig,
        mesh: &Mesh,
    ) -> Result<Self> {
        let policy = policies.fold(Policy::new(), Policy::narrowed);
        let usual = if config.is_average() { Strategy::None } else { Strategy::Full };
        let strategy = policy.strategy.unwrap_or(usual);
        check_resharding(&policy, strategy, mesh.shard_group().size())?;
        let asks_for_prefetch = policy.forward_prefetch.is_some_and(|units| units > 0)
            || policy.backward_prefetch.is_some_and(|when| when != BackwardPrefetch::Off);
        if config.unfused && asks_for_prefetch {
            refuse!("it asks for prefetch, but ShardConfig::fusion_and_overlap is off");
        }
        let divisor = policy.gradient_divisor.unwrap_or(mesh.all().size() as f64);
        if !(divisor as f32).is_normal() || divisor < 0. {
            refuse!("its gradient divisor must be a positive number, not {divisor}");
        }
        let (input_dtype, output_dtype) =
            (policy.input_dtype.flatten(), policy.output_dtype.flatten());
        for dtype in input_dtype.into_iter().chain(output_dtype) {
            float_of(dtype).map_err(|error| error.context("its input or output dtype"))?;
        }
        let fp8 = policy.fp8.flatten();
        fp8.map_or(Ok(()), Fp8::check)?;
        if strategy == Strategy::None && fp8.is_some_and(|fp8| !fp8.gradients) {
            refuse!("its strategy is None, so it has no gathers for fp8 to apply to");
        }
        let stays = is_root || strategy == Strategy::GradOp;
        Ok(Self {
            replicated: strategy == Strategy::None,
            after_forward: policy.reshard_after_forward.unwrap_or(if stays {
                Reshard::Never
            } else {
                Reshard::Always
            }),
            after_backward: match (policy.reshard_after_backward, strategy) {
                (Some(false), _) => KeepAfterBackward::WhileAccumulating,
                (None, Strategy::GradOp) => KeepAfterBackward::WithoutSync,
                _ => KeepAfterBackward::Never,
            },
            forward_prefetch: if config.unfused { Some(0) } else { policy.forward_prefetch },
            backward_prefetch: if config.unfused {
                BackwardPrefetch::Off
            } else {
                policy.backward_prefetch.unwrap_or_default()
            },
            reduce_dtype: float_of(policy.reduce_dtype.unwrap_or(config.precision.reduce))
                .map_err(|error| error.context("the reduce dtype"))?,
            divisor,
            fp8,
            cpu_offload: policy.cpu_offload.flatten(),
            input_dtype,
            output_dtype,
        })
    }

    /// The name and value of each option, for the ranks to compare.
    pub fn options(&self) -> [(&'static str, &dyn Debug); 11] {
        // The pattern has no `..`, so a new field cannot be forgotten here.
        let Self {
            replicated,
            after_forward,
            after_backward,
            forward_prefetch,
            backward_prefetch,
            reduce_dtype,
            divisor,
            fp8,
            cpu_offload,
            input_dtype,
            output_dtype,
        } = self;
        [
            ("replicated", replicated),
            ("after_forward", after_forward),
            ("after_backward", after_backward),
            ("forward_prefetch", forward_prefetch),
            ("backward_prefetch", backward_prefetch),
            ("reduce_dtype", reduce_dtype),
            ("divisor", divisor),
            ("fp8", fp8),
            ("cpu_offload", cpu_offload),
            ("input_dtype", input_dtype),
            ("output_dtype", output_dtype),
        ]
    }

    pub fn transfer_options(&self) -> TransferOptions {
        TransferOptions { fp8: self.fp8, offload: self.cpu_offload }
    }
}

fn check_resharding(policy: &Policy, strategy: Strategy, shards: usize) -> Result<()> {
    match (strategy, policy.reshard_after_forward) {
        (Strategy::None, reshard)
            if reshard.is_some() || policy.reshard_after_backward.is_some() =>
        {
            refuse!("its strategy is None, so it has nothing to reshard")
        }
        (Strategy::GradOp, Some(reshard)) if reshard != Reshard::Never => {
            refuse!(
                "the strategy GradOp keeps weights after the forward pass, but it asks for {reshard:?}; use Strategy::Full"
            )
        }
        (_, Some(Reshard::ToGroupOf(size))) => {
            let sizes: Vec<usize> =
                (2..shards).filter(|size| shards.is_multiple_of(*size)).collect();
            if !sizes.contains(&size) {
                refuse!(
                    "it cannot reshard to groups of {size} ranks within a shard size of {shards}; the sizes that it can are {sizes:?}"
                );
            }
            Ok(())
        }
        _ => Ok(()),
    }
}
