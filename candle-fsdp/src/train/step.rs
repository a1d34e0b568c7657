//! The two halves of a step, which a trainer and a rehearsal share: the backward passes, then the update.

use candle_core::Tensor;
use candle_core::backprop::GradStore;
use candle_fsdp_kernels::memory::ledger;

use crate::error::Result;
use crate::mesh::Mesh;
use crate::optim::{LossScaler, ShardedOptimizer, step_if_finite};
use crate::shard::{GradientScope, Network, Sharded, defer_all_reduce, no_sync};

/// The settings of a step that belong to neither the optimizer, the schedule nor the loss scaler.
#[derive(Clone, Copy, Debug)]
pub(super) struct StepOptions {
    pub max_grad_norm: f64,
    /// How many steps in a row may be skipped because they are not finite.
    pub max_skipped: u64,
    pub seed: u64,
    pub accumulation: Accumulation,
    pub ema_decay: Option<f64>,
}

impl Default for StepOptions {
    fn default() -> Self {
        Self {
            max_grad_norm: f64::INFINITY,
            max_skipped: 0,
            seed: 0,
            accumulation: Accumulation::default(),
            ema_decay: None,
        }
    }
}

/// Where the gradients of a step's micro-batches are added up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Accumulation {
    /// Each micro-batch's gradients are reduced at once, which takes the least memory.
    #[default]
    IntoShards,
    /// They are summed on each rank under [`no_sync`], which takes the least traffic.
    NoSync,
    /// They are summed within each replica under [`defer_all_reduce`], on a hybrid mesh.
    DeferAllReduce,
}

impl Accumulation {
    /// The guard that all micro-batches but the last run under.
    pub(super) fn scope(self, model: &dyn Network) -> Result<Option<GradientScope>> {
        match self {
            Self::IntoShards => Ok(None),
            Self::NoSync => Ok(Some(no_sync(&[model]))),
            Self::DeferAllReduce => defer_all_reduce(&[model]).map(Some),
        }
    }
}

/// Whether a step changed the weights, or why not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The optimizer changed the weights.
    Applied,
    /// The scaled gradients overflowed, and the next step has a smaller loss scale.
    Overflow,
    /// The loss or the gradient was not finite, which [`super::Booster::skip_non_finite`] allowed.
    NotFinite,
}

impl StepOptions {
    /// Runs backward from the `loss` of each micro-batch, and leaves the sum of the gradients in the model.
    pub fn accumulate<M, B>(
        &self,
        model: &Sharded<M>,
        mut micro_batches: impl ExactSizeIterator<Item = B>,
        mut loss: impl FnMut(B) -> Result<Tensor>,
    ) -> Result<()> {
        while let Some(micro_batch) = micro_batches.next() {
            let is_last = micro_batches.len() == 0;
            let _scope = (!is_last).then(|| self.accumulation.scope(model)).transpose()?;
            model.accumulate(&loss(micro_batch)?)?;
            // Outside a rehearsal there is no ledger, and this does nothing.
            ledger::end_reduction();
        }
        Ok(())
    }

    /// Clips the gradients and steps the optimizer, unless their norm is not finite. Returns that norm.
    pub fn update(
        &self,
        optimizer: &mut impl ShardedOptimizer,
        scaler: Option<&mut LossScaler>,
        gradients: &GradStore,
        mesh: &Mesh,
    ) -> Result<(f64, Outcome)> {
        let max_norm = self.max_grad_norm;
        let (norm, if_not_finite) = match scaler {
            Some(scaler) => (scaler.step(optimizer, gradients, mesh, max_norm)?, Outcome::Overflow),
            None => (step_if_finite(optimizer, gradients, mesh, max_norm, 1.)?, Outcome::NotFinite),
        };
        Ok((norm, if norm.is_finite() { Outcome::Applied } else { if_not_finite }))
    }
}
