//! Handing states what was saved, cut for this rank.

use std::collections::BTreeSet;

use candle_core::{DType, Device, Tensor};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Provenance, Scope, State};
use crate::checkpoint::format::{NetworkInfo, from_exact};
use crate::comm::Group;
use crate::error::{Error, Result, some_of};
use crate::shard::Layout;

/// Saved state, as one rank sees it.
pub(crate) trait SavedState {
    /// What messages call the checkpoint or export.
    fn name(&self) -> String;

    /// The keys of all saved tensors and values.
    fn keys(&self) -> Vec<&String>;

    /// The dtype and the unsharded shape of a saved tensor.
    fn tensor(&self, key: &str) -> Option<(DType, Vec<usize>)>;

    fn value(&self, key: &str) -> Option<&Value>;

    /// Reads this rank's shard of a tensor or, without a `layout`, all of it. Padding in `out` is
    /// left as it is.
    fn read(&self, key: &str, layout: Option<&Layout>, out: &mut [u8]) -> Result<()>;

    fn network(&self, _name: &str) -> Option<&NetworkInfo> {
        None
    }
}

/// Gives a [`State`] back what it saved. Each method is the counterpart of the [`super::Saver`]'s of
/// that name.
///
/// Where the ranks saved different copies, rank r gets the copy of rank r modulo the number of
/// ranks that saved.
pub struct Loader<'a> {
    pub(super) scope: Scope,
    pub(super) stored: &'a dyn SavedState,
    pub(super) provenance: &'a mut Provenance,
    pub(super) group: &'a Group,
    used: BTreeSet<String>,
    pub(super) warnings: Vec<String>,
    /// The first read that failed. Loading goes on with zeros, which keeps the ranks in step.
    failed_read: Option<Error>,
}

/// How loading went on one rank.
pub struct Loaded {
    pub outcome: Result<()>,
    pub failed_read: Option<Error>,
    pub warnings: Vec<String>,
}

impl<'a> Loader<'a> {
    pub(crate) fn run(
        stored: &'a dyn SavedState,
        provenance: &'a mut Provenance,
        group: &'a Group,
        load: impl FnOnce(&mut Loader) -> Result<()>,
    ) -> Loaded {
        let (scope, used, warnings) = Default::default();
        let mut loader =
            Self { scope, stored, provenance, group, used, warnings, failed_read: None };
        let outcome = load(&mut loader);
        let Self { used, mut warnings, failed_read, .. } = loader;
        let unused: Vec<_> = stored.keys().into_iter().filter(|key| !used.contains(*key)).collect();
        if !unused.is_empty() {
            warnings.push(format!(
                "{} has state that was not loaded: {}",
                stored.name(),
                some_of(&unused)
            ));
        }
        Loaded { outcome, failed_read, warnings }
    }

    /// A new tensor of `var`'s shape and on its device, in the dtype that was saved.
    pub fn shard(&mut self, var: &Tensor, slot: &str) -> Result<Tensor> {
        let (key, layout) = self.scope.key_for(var, slot);
        let whole = layout.as_ref().map_or(var.dims(), |layout| layout.shape.dims());
        Ok(self.read(key, layout.as_deref(), Some(whole))?.to_device(var.device())?)
    }

    /// [`shard`](Self::shard) for a tensor that has a `layout` of its own. It stays on the CPU.
    pub(crate) fn laid_out(&mut self, var: &Tensor, slot: &str, layout: &Layout) -> Result<Tensor> {
        let (key, _) = self.scope.key_for(var, slot);
        self.read(key, Some(layout), Some(layout.shape.dims()))
    }

    /// A whole tensor, on this rank's device.
    pub fn tensor(&mut self, name: &str) -> Result<Tensor> {
        Ok(self.read(self.scope.key(name), None, None)?.to_device(&self.group.device())?)
    }

    /// A small value.
    pub fn value<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.parse(self.scope.key(name))
    }

    /// A small value that belongs to `var`.
    pub fn value_for<T: DeserializeOwned>(&mut self, var: &Tensor, slot: &str) -> Result<T> {
        let (key, _) = self.scope.key_for(var, slot);
        self.parse(key)
    }

    /// Another state, inside this one.
    pub fn state(&mut self, name: &str, state: &mut dyn State) -> Result<()> {
        let inner = self.scope.inner(name)?;
        let outer = std::mem::replace(&mut self.scope, inner);
        let loaded = state.load(self);
        self.scope = outer;
        loaded
    }

    /// Whether a tensor, a value or a state of this name was saved.
    pub fn has(&self, name: &str) -> bool {
        let wanted = self.scope.key(name);
        let is_or_is_in_it = |key: &&String| {
            key.strip_prefix(&wanted).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        self.stored.network(&wanted).is_some() || self.stored.keys().iter().any(is_or_is_in_it)
    }

    /// Whether a tensor or a value was saved for `var` in this slot.
    pub fn has_for(&mut self, var: &Tensor, slot: &str) -> bool {
        let (key, _) = self.scope.key_for(var, slot);
        self.stored.tensor(&key).is_some() || self.stored.value(&key).is_some()
    }

    /// Marks `key` as used, so that leaving it unread is no warning.
    pub(super) fn mark_used(&mut self, key: String) {
        self.used.insert(key);
    }

    /// Reads a tensor, or this rank's shard of it, to the CPU. `whole` is the shape that it must
    /// have been saved with.
    pub(super) fn read(
        &mut self,
        key: String,
        layout: Option<&Layout>,
        whole: Option<&[usize]>,
    ) -> Result<Tensor> {
        let (dtype, saved) = self.stored.tensor(&key).ok_or_else(|| self.lacks(&key))?;
        if let Some(whole) = whole.filter(|whole| **whole != saved) {
            return Err(Error::Checkpoint(format!(
                "`{key}` is {saved:?} in {}, but {whole:?} in this run",
                self.stored.name()
            )));
        }
        let dims = layout.map_or(&saved[..], |layout| layout.shard_shape.dims());
        let mut bytes = vec![0; dims.iter().product::<usize>() * dtype.size_in_bytes()];
        if self.failed_read.is_none() {
            self.failed_read = self.stored.read(&key, layout, &mut bytes).err();
        }
        self.used.insert(key);
        Ok(Tensor::from_raw_buffer(&bytes, dtype, dims, &Device::Cpu)?)
    }

    fn parse<T: DeserializeOwned>(&mut self, key: String) -> Result<T> {
        let json = self.stored.value(&key).ok_or_else(|| self.lacks(&key))?;
        let value = from_exact(json).map_err(|cause| {
            Error::Checkpoint(format!("`{key}` in {}: {cause}", self.stored.name()))
        });
        self.used.insert(key);
        value
    }

    pub(super) fn lacks(&self, key: &str) -> Error {
        Error::Checkpoint(format!("{} has no `{key}`", self.stored.name()))
    }
}

impl std::fmt::Debug for Loader<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Loader").field(&self.stored.name()).field(&self.scope.name()).finish()
    }
}
