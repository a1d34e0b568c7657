//! What to do where a checkpoint and a model differ.

use candle_core::{Result, Shape, Tensor};
use candle_nn::Init;

use crate::pattern::Patterns;

/// How closely the names in a checkpoint must match the model's. A tensor of the wrong shape is
/// an error, unless [`super::ShardedVarBuilder::ignore_mismatched_sizes`] names it. A missing one is never an error if [`super::ShardedVarBuilder::init`] provides
/// for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Strictness {
    /// A missing tensor is an error, and so is one that the model does not ask for.
    Strict,
    /// A missing tensor is an error. One that the model does not ask for is a warning.
    #[default]
    AllowUnexpected,
    /// Both are warnings, and a missing weight is drawn as the constructor's hint says. A missing
    /// buffer is still an error, and so is a checkpoint that has none of the weights.
    NonStrict,
}

/// How to initialise a tensor that is not loaded: the answer of
/// [`super::ShardedVarBuilder::init`]'s callback.
#[non_exhaustive]
pub enum Initial {
    /// Drawn from the seed, as the constructor's hint says.
    Hinted,
    /// Drawn from the seed, as this `Init` says.
    Drawn(Init),
    /// Copied from the checkpoint's tensor of this name.
    CopyOf(String),
    /// See [`Initial::computed`].
    #[non_exhaustive]
    Computed(Compute),
}

pub(super) type Compute = Box<dyn FnOnce(&Shape) -> Result<Tensor>>;

impl Initial {
    /// Takes the unsharded tensor that `compute` makes for its shape. Rank 0 alone runs `compute`,
    /// when that tensor's turn comes, so it may draw random numbers.
    pub fn computed(compute: impl FnOnce(&Shape) -> Result<Tensor> + 'static) -> Self {
        Self::Computed(Box::new(compute))
    }
}

impl std::fmt::Debug for Initial {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Hinted => f.write_str("Hinted"),
            Self::Drawn(init) => f.debug_tuple("Drawn").field(init).finish(),
            Self::CopyOf(name) => f.debug_tuple("CopyOf").field(name).finish(),
            Self::Computed(_) => f.write_str("Computed(..)"),
        }
    }
}

type Callback = dyn Fn(&str, &Shape) -> Option<Initial> + Send + Sync;

#[derive(Default)]
pub(super) struct Options {
    pub seed: u64,
    pub shared_disk: bool,
    /// `None` dithers the weights that can be dithered, and allows there to be none.
    pub dither: Option<bool>,
    pub leftovers: Patterns,
    /// The weights that start afresh unless the checkpoint has them in their shape.
    pub may_mismatch: Patterns,
    pub prefix: String,
    pub strictness: Strictness,
    pub init: Option<Box<Callback>>,
}

/// Ranks compare this text before they load.
impl std::fmt::Debug for Options {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { seed, shared_disk, dither, prefix, strictness, may_mismatch, .. } = self;
        write!(
            f,
            "seed {seed}, prefix {prefix:?}, {strictness:?}, shared disk {shared_disk}, dither {dither:?}, other sizes for {may_mismatch:?}"
        )
    }
}
