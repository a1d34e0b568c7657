//! What the trainer and the loss scaler need of an optimizer.

use candle_core::Var;
use candle_core::backprop::GradStore;

use super::clip::{clip_factor, grad_norm};
use super::group::ParamGroup;
use crate::checkpoint::{Loader, State};
use crate::error::{Result, refuse};
use crate::mesh::Mesh;
use crate::shard::CURE;

/// An optimizer of a model's shards, for [`crate::train::Booster`] and [`super::LossScaler`].
///
/// The caller clips, unscales, follows the schedule and skips steps that are not finite, so an
/// implementation holds only the update rule and its [`State`]. A rule that needs whole matrices gets
/// them from [`crate::WeightRecord`], as the example `muon` does.
pub trait ShardedOptimizer: State {
    /// The variables that it steps, whose gradients make up the norm that is clipped.
    fn vars(&self) -> &[Var];

    /// Takes one step, with every gradient multiplied by `gradient_scale`, which both clips it and undoes
    /// any loss scale.
    ///
    /// Every rank makes this call, with finite gradients and the same scale, so it may run collectives. A
    /// variable that no rank used has no gradient on any. The padding of a shard must stay zero.
    fn step_scaled(&mut self, gradients: &GradStore, gradient_scale: f64) -> Result<()>;

    /// Multiplies every learning rate by a [`super::Schedule`]'s factor, in place of the last factor.
    fn set_rate_factor(&mut self, factor: f64);

    /// The learning rate before that factor, which [`crate::train::Step::lr`] reports times the factor.
    fn base_rate(&self) -> f64;

    /// The bytes of the tensors that it saves for `var` on this rank. A [`crate::train::Rehearsal`] sizes
    /// the copy for an asynchronous checkpoint by them.
    fn state_bytes(&self, var: &Var) -> usize;

    /// Gives groups of weights their own rate or decay; see [`ParamGroup::assign`]. By default groups are refused.
    fn set_groups(&mut self, groups: Vec<ParamGroup>) -> Result<()> {
        if !groups.is_empty() {
            refuse!(
                "`{}` does not implement ShardedOptimizer::set_groups, so it cannot take a ParamGroup",
                std::any::type_name::<Self>()
            );
        }
        Ok(())
    }

    /// [`State::load`] for a trainer that resumes, whose rates and other settings stay those of this run.
    /// Only an optimizer that saves its settings need implement it.
    fn load_keeping_settings(&mut self, from: &mut Loader) -> Result<()> {
        self.load(from)
    }
}

/// The settings from which [`crate::train::Booster`] makes an optimizer, once it has the model.
/// `candle_nn::ParamsAdamW` makes an [`super::AdamW`].
pub trait OptimizerConfig {
    /// The optimizer that these settings are for.
    type Optimizer: ShardedOptimizer;

    /// An optimizer of all of `vars`, which are a model's [`vars`](crate::Sharded::vars).
    fn build(&self, vars: Vec<Var>) -> Result<Self::Optimizer>;
}

/// Clips and steps gradients that are `loss_scale` times too large, and returns their true norm. If that
/// norm is not finite, nothing is stepped on any rank.
pub(crate) fn step_if_finite(
    optimizer: &mut (impl ShardedOptimizer + ?Sized),
    gradients: &GradStore,
    mesh: &Mesh,
    max_norm: f64,
    loss_scale: f64,
) -> Result<f64> {
    let _span = mesh.all().span(|| "optimizer".into());
    let norm = grad_norm(gradients, optimizer.vars(), mesh)? / loss_scale;
    if norm.is_finite() {
        let gradient_scale = clip_factor(norm, max_norm)? / loss_scale;
        check_has_gradients(optimizer.vars(), gradients)?;
        // A step that fails midway ends the job: other ranks may be waiting in one of its collectives,
        // and weights that are half updated must not be saved.
        optimizer
            .step_scaled(gradients, gradient_scale)
            .inspect_err(|error| mesh.all().abort(error))?;
    }
    Ok(norm)
}

pub(super) fn check_has_gradients(vars: &[Var], gradients: &GradStore) -> Result<()> {
    if !vars.is_empty() && vars.iter().all(|var| gradients.get(var).is_none()) {
        refuse!(
            "none of the optimizer's variables has a gradient, so its step would train nothing. {CURE}"
        );
    }
    Ok(())
}
