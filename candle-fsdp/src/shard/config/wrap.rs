//! Choosing units by a rule, in place of a `FullyShard`.

use std::sync::Arc;

use super::Callback;

pub(in crate::shard) type ModuleTest = dyn Fn(&ModuleInfo) -> bool + Send + Sync;

/// A [`crate::Unit`], or one of [`crate::nn`]'s linear and embedding layers, as a rule sees it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ModuleInfo<'a> {
    /// The prefix of its weights, such as `blocks.3.attn1`.
    pub name: &'a str,
    /// The name of its Rust type without path or parameters, such as `Block` or `Linear`.
    pub type_name: &'a str,
    /// The elements of the weights that are in none of the units and layers inside it.
    pub own_parameters: usize,
    /// `own_parameters`, plus the elements of the units and layers inside it that are not sharded.
    pub unclaimed_parameters: usize,
}

/// A rule that picks what to shard among a model's [`crate::Unit`]s and its [`crate::nn`] linear and
/// embedding layers. Children are asked first, and the root takes the rest.
///
/// The default is [`by_size`](Self::by_size) at 10 million parameters.
#[derive(Clone, Debug)]
pub struct AutoWrap(pub(in crate::shard) Choice);

#[derive(Clone, Debug)]
pub(in crate::shard) enum Choice {
    Unclaimed(usize),
    Own(usize),
    When(Callback<ModuleTest>),
}

impl AutoWrap {
    /// Picks the modules with at least this many parameters that no child has claimed.
    pub fn by_size(parameters: usize) -> Self {
        Self(Choice::Unclaimed(parameters))
    }

    /// Picks the modules with at least this many parameters of their own, which leaves out those of any child.
    pub fn by_own_size(parameters: usize) -> Self {
        Self(Choice::Own(parameters))
    }

    /// Picks the modules that pass `test`. It is an error if none does.
    pub fn when(test: impl Fn(&ModuleInfo) -> bool + Send + Sync + 'static) -> Self {
        Self(Choice::When(Callback(Arc::new(test))))
    }

    pub(in crate::shard) fn picks(&self, module: &ModuleInfo) -> bool {
        match &self.0 {
            Choice::Unclaimed(least) => module.unclaimed_parameters >= (*least).max(1),
            Choice::Own(least) => module.own_parameters >= (*least).max(1),
            Choice::When(test) => test.0(module),
        }
    }
}

impl Default for AutoWrap {
    fn default() -> Self {
        Self::by_size(10_000_000)
    }
}
