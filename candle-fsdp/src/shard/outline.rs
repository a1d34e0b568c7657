//! A model's units, as a list.

use super::{Network, Sharded};

/// One unit of a sharded model.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UnitRecord {
    /// The prefix of its weights, or `root`.
    pub name: String,
    /// Elements in the weights that it gathers. Of split experts, that is this rank's part.
    pub parameters: usize,
    /// Bytes of those weights while it runs.
    pub gathered_bytes: usize,
    /// Whether it runs again in the backward pass.
    pub checkpointed: bool,
}

impl<M> Sharded<M> {
    /// A record for each unit. The root is first, and each is followed by those inside it.
    pub fn units(&self) -> Vec<UnitRecord> {
        let engine = self.handle().0;
        let records = engine.plan.units.iter().map(|unit| {
            let params = || unit.params.iter().map(|at| &engine.store.params[*at]);
            UnitRecord {
                name: unit.name.clone(),
                parameters: params().map(|param| param.unsharded.elem_count()).sum(),
                gathered_bytes: params().map(|param| param.unsharded_bytes()).sum(),
                checkpointed: unit.checkpointed,
            }
        });
        records.collect()
    }
}
