//! Guards that change what a backward pass does with a network's gradients.

use std::marker::PhantomData;
use std::sync::Arc;

use super::Network;
use super::runtime::{Engine, GuardCounts};
use crate::error::{Error, Result};

/// While the guard lives, backward passes reduce nothing: each rank adds up its own whole f32 gradients,
/// in every unit of these networks. The first backward pass after it, or `take_gradients`, reduces the sum.
///
/// It trades memory for traffic. Without it, accumulation is into shards. Frozen networks are passed over.
pub fn no_sync(networks: &[&dyn Network]) -> GradientScope {
    GradientScope::enter(networks, |guards| &mut guards.no_sync)
}

/// [`no_sync`] for only the all-reduce between the replicas of a hybrid mesh. Each micro-batch is still
/// reduce-scattered within its shard group, so the sum takes only a shard's memory.
pub fn defer_all_reduce(networks: &[&dyn Network]) -> Result<GradientScope> {
    if let Some(network) = networks
        .iter()
        .map(|network| network.handle())
        .find(|network| network.mesh().replicate_group().size() == 1)
    {
        return Err(Error::Invalid(format!(
            "the mesh of `{}` has no replicas, so there is no all-reduce to defer; see no_sync",
            network.name()
        )));
    }
    Ok(GradientScope::enter(networks, |guards| &mut guards.defer_all_reduce))
}

/// Calls that are made while the guard lives treat these networks as frozen: gradients pass through to
/// their inputs, but none is computed or reduced for their weights. This is for a critic in its generator's step.
pub fn frozen(networks: &[&dyn Network]) -> GradientScope {
    GradientScope::enter(networks, |guards| &mut guards.frozen)
}

/// The guard of [`no_sync`], [`defer_all_reduce`] or [`frozen`]. Every rank must hold it for the same calls.
#[must_use = "it applies only while the guard lives"]
pub struct GradientScope {
    engines: Vec<Arc<Engine>>,
    count: fn(&mut GuardCounts) -> &mut u32,
    this_thread: PhantomData<*const ()>,
}

impl GradientScope {
    fn enter(networks: &[&dyn Network], count: fn(&mut GuardCounts) -> &mut u32) -> Self {
        let engines: Vec<_> = networks.iter().map(|network| network.handle().0).collect();
        engines.iter().for_each(|engine| *count(&mut engine.state().reducer.guards) += 1);
        Self { engines, count, this_thread: PhantomData }
    }
}

impl Drop for GradientScope {
    fn drop(&mut self) {
        self.engines
            .iter()
            .for_each(|engine| *(self.count)(&mut engine.state().reducer.guards) -= 1);
    }
}

impl std::fmt::Debug for GradientScope {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let names: Vec<&str> = self.engines.iter().map(|engine| &*engine.plan.name).collect();
        f.debug_tuple("GradientScope").field(&names).finish()
    }
}
