//! The `State` trait, through which a model, an optimizer or anything else joins a checkpoint.

mod assets;
mod changes;
mod loader;
mod network;
mod random;
mod saver;

use std::sync::Arc;

use candle_core::{Tensor, TensorId};

pub(super) use assets::{ForeignTensor, ModelAssets, other_models};
pub use changes::Change;
pub(super) use changes::{changes, config_changes};
pub use loader::Loader;
pub(super) use loader::SavedState;
pub(super) use network::{Provenance, overwrite};
pub use saver::Saver;
pub(super) use saver::{Contents, Entry};

use crate::error::{Error, Result};
use crate::shard::Layout;

/// What a run needs in order to go on where it stopped: a model, an optimizer, a position in the data.
///
/// Every rank makes the same calls, with tensors of the same shapes. Neither method may start a
/// collective. `candle_nn::AdamW` cannot implement this, since its moments are private.
///
/// ```
/// use candle_core::{Tensor, Var};
/// use candle_fsdp::Result;
/// use candle_fsdp::checkpoint::{Loader, Saver, State};
///
/// struct Momentum {
///     lr: f64,
///     velocities: Vec<(Var, Tensor)>,
/// }
///
/// impl State for Momentum {
///     fn save(&self, to: &mut Saver) -> Result<()> {
///         for (var, velocity) in &self.velocities {
///             to.shard(var, "velocity", velocity)?;
///         }
///         to.value("lr", &self.lr)
///     }
///
///     fn load(&mut self, from: &mut Loader) -> Result<()> {
///         for (var, velocity) in &mut self.velocities {
///             *velocity = from.shard(var, "velocity")?;
///         }
///         self.lr = from.value("lr")?;
///         Ok(())
///     }
/// }
/// ```
pub trait State {
    /// Names all that is to be saved. No tensor is copied yet.
    fn save(&self, to: &mut Saver) -> Result<()>;

    /// Replaces all that `save` names. If the checkpoint turns out to be damaged, `load` is called
    /// again with an older one.
    fn load(&mut self, from: &mut Loader) -> Result<()>;
}

/// Makes the keys of one state, which are the names of the states around it and then its own.
#[derive(Default)]
struct Scope {
    /// The start of every key, which is empty or ends in a slash.
    prefix: String,
    /// Variables of no sharded model, in the order in which they came up.
    nameless: Vec<TensorId>,
}

impl Scope {
    fn inner(&self, name: &str) -> Result<Self> {
        if name.is_empty() || name.contains('/') {
            return Err(Error::Invalid(format!(
                "a state's name must not be empty or contain a slash, as `{name}` is or does"
            )));
        }
        Ok(Self { prefix: format!("{}{name}/", self.prefix), nameless: Vec::new() })
    }

    fn name(&self) -> &str {
        self.prefix.trim_end_matches('/')
    }

    fn key(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    fn key_for(&mut self, var: &Tensor, slot: &str) -> (String, Option<Arc<Layout>>) {
        let layout = Layout::of(var);
        let owner = layout.as_ref().map_or_else(|| self.number(var), |layout| layout.name.clone());
        (self.key(&if slot.is_empty() { owner } else { format!("{owner}.{slot}") }), layout)
    }

    fn number(&mut self, var: &Tensor) -> String {
        let known = self.nameless.iter().position(|id| *id == var.id());
        let at = known.unwrap_or_else(|| {
            self.nameless.push(var.id());
            self.nameless.len() - 1
        });
        format!("#{at}")
    }
}
