//! Collecting what states want saved.

use std::collections::BTreeMap;
use std::sync::Arc;

use candle_core::Tensor;
use candle_fsdp_kernels::Code;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Provenance, Scope, State};
use crate::checkpoint::format::{NetworkInfo, TensorInfo, from_exact, to_exact};
use crate::comm::Group;
use crate::error::{Error, Result};
use crate::shard::{Layout, values_of};

/// Collects the tensors and values that a [`State`] consists of.
pub struct Saver<'a> {
    pub(super) scope: Scope,
    pub(super) contents: Contents,
    /// With this, frozen weights are saved only as digests. Without it they are stored like the others.
    pub(super) provenance: Option<&'a mut Provenance>,
    group: &'a Group,
}

/// All that one rank has to save, by key. The tensors are the live ones.
#[derive(Default)]
pub struct Contents {
    pub tensors: BTreeMap<String, Entry>,
    pub values: BTreeMap<String, Value>,
    pub networks: BTreeMap<String, NetworkInfo>,
}

pub struct Entry {
    pub tensor: Tensor,
    /// How the tensor is sharded; `None` if each rank has a full tensor of its own.
    pub(crate) layout: Option<Arc<Layout>>,
    /// The form of a frozen weight in eight bits. It is widened only when its turn comes.
    pub(crate) code: Option<Code>,
}

impl Entry {
    pub(crate) fn values(&self) -> Result<Tensor> {
        let Some(layout) = &self.layout else { return Ok(self.tensor.clone()) };
        Ok(values_of(&self.tensor, self.code, layout)?)
    }
}

impl Contents {
    pub fn of(
        group: &Group,
        provenance: Option<&mut Provenance>,
        save: impl FnOnce(&mut Saver) -> Result<()>,
    ) -> Result<Self> {
        // A collective that is aborted later leaves garbage in what it fed, and that must not be saved.
        group.flush()?;
        let mut saver =
            Saver { scope: Scope::default(), contents: Self::default(), provenance, group };
        save(&mut saver).map(|()| saver.contents)
    }

    pub fn tensor_infos(&self) -> BTreeMap<String, TensorInfo> {
        let info = |Entry { tensor, layout, .. }: &Entry| TensorInfo {
            dtype: tensor.dtype().into(),
            shape: layout.as_ref().map_or(tensor.dims(), |layout| layout.shape.dims()).into(),
            part_of_rank: Vec::new(),
        };
        self.tensors.iter().map(|(key, entry)| (key.clone(), info(entry))).collect()
    }
}

impl Saver<'_> {
    /// A tensor with an element for each of `var`'s, such as an optimizer's moment. It is saved as
    /// `<weight>.<slot>`, or under the weight's own name if `slot` is empty, and loads on any mesh.
    ///
    /// A variable that is no model's shard has no name. It is identified by the order in which such
    /// variables come up, and saved as by [`tensor`](Self::tensor).
    pub fn shard(&mut self, var: &Tensor, slot: &str, tensor: &Tensor) -> Result<()> {
        let (key, layout) = self.scope.key_for(var, slot);
        if tensor.shape() != var.shape() {
            return Err(Error::Invalid(format!(
                "`{key}` is {:?}, but its variable is {:?}",
                tensor.shape(),
                var.shape()
            )));
        }
        self.add(key, tensor, layout, None)
    }

    /// [`shard`](Self::shard) for a tensor that has a `layout` of its own.
    pub(crate) fn laid_out(
        &mut self,
        var: &Tensor,
        slot: &str,
        tensor: &Tensor,
        layout: Arc<Layout>,
    ) -> Result<()> {
        let (key, _) = self.scope.key_for(var, slot);
        self.add(key, tensor, Some(layout), None)
    }

    /// A whole tensor, which may differ by rank. Equal copies are stored once.
    pub fn tensor(&mut self, name: &str, tensor: &Tensor) -> Result<()> {
        self.add(self.scope.key(name), tensor, None, None)
    }

    /// A small value, which may differ by rank. Its floats must be finite, and come back to the last bit.
    pub fn value<T: Serialize + DeserializeOwned>(&mut self, name: &str, value: &T) -> Result<()> {
        self.add_value(self.scope.key(name), value)
    }

    /// A small value that belongs to `var`, such as its count of steps.
    pub fn value_for<T>(&mut self, var: &Tensor, slot: &str, value: &T) -> Result<()>
    where
        T: Serialize + DeserializeOwned,
    {
        let (key, _) = self.scope.key_for(var, slot);
        self.add_value(key, value)
    }

    /// Another state, inside this one.
    pub fn state(&mut self, name: &str, state: &dyn State) -> Result<()> {
        let inner = self.scope.inner(name)?;
        let outer = std::mem::replace(&mut self.scope, inner);
        let saved = state.save(self);
        self.scope = outer;
        saved
    }

    pub(super) fn add(
        &mut self,
        key: String,
        tensor: &Tensor,
        layout: Option<Arc<Layout>>,
        code: Option<Code>,
    ) -> Result<()> {
        let ranks = &self.group.members().ranks;
        if let Some(theirs) = layout.as_ref().map(|layout| &layout.mesh.all().members().ranks)
            && theirs != ranks
        {
            return Err(Error::Invalid(format!(
                "`{key}` is spread over ranks {theirs:?}, but is being saved by ranks {ranks:?}"
            )));
        }
        insert_new(&mut self.contents.tensors, key, Entry { tensor: tensor.detach(), layout, code })
    }

    fn add_value<T: Serialize + DeserializeOwned>(&mut self, key: String, value: &T) -> Result<()> {
        // JSON turns a float that is not finite into null, which only a resume would find out.
        match to_exact(value).and_then(|json| from_exact::<T>(&json).map(|_| json)) {
            Ok(json) => insert_new(&mut self.contents.values, key, json),
            Err(cause) => Err(Error::Invalid(format!(
                "`{key}` would not come back from JSON, which has only finite floats: {cause}"
            ))),
        }
    }
}

fn insert_new<T>(map: &mut BTreeMap<String, T>, key: String, value: T) -> Result<()> {
    if map.contains_key(&key) {
        return Err(Error::Invalid(format!(
            "`{key}` is saved twice; networks whose weights share names need a state each"
        )));
    }
    map.insert(key, value);
    Ok(())
}

impl std::fmt::Debug for Saver<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Saver").field(&self.scope.name()).finish()
    }
}
