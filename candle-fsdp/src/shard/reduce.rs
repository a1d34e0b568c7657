//! From a rank's whole gradients to shards of their mean.

use candle_core::Result;
use candle_fsdp_kernels as kernels;
use candle_fsdp_kernels::memory::ledger::{self, Purpose, Scope};

use super::backward::Sync;
use super::engine::Engine;
use super::param::{Gradients, Param};
use crate::comm::Gradient;
use crate::memory::Buffer;

impl Engine {
    /// After a unit's backward: starts as much of its reduction as is not deferred.
    pub fn reduce(&self, unit: usize) -> Result<()> {
        let mut trainable = Vec::new();
        for &at in &self.units[unit].params {
            let Some(sums) = &self.params[at].gradient else { continue };
            if sums.whole.bytes() > 0 {
                self.usage.lock().note_gradient(at);
            }
            trainable.push(at);
        }
        let sync = self.progress.lock().sync();
        self.start_reductions(unit, trainable, sync)
    }

    /// Completes what was deferred, for the units that have had no backward since. Returns whether there was any.
    pub fn reduce_deferred(&self) -> Result<bool> {
        let any = !self.progress.lock().deferred.is_empty();
        for (unit, plan) in self.units.iter().enumerate().filter(|_| any) {
            let deferred =
                plan.params.iter().copied().filter(|at| self.progress.lock().deferred.contains(at));
            self.start_reductions(unit, deferred.collect(), Sync::Full)?;
        }
        Ok(any)
    }

    /// Each of `params` takes part whether or not this rank used it, so the layout is the same on every rank.
    fn start_reductions(&self, unit: usize, params: Vec<usize>, sync: Sync) -> Result<()> {
        let _scope = Scope::of_reduction();
        for at in &params {
            let deferred = &mut self.progress.lock().deferred;
            if sync == Sync::Full {
                deferred.remove(at)
            } else {
                deferred.insert(*at)
            };
        }
        if sync == Sync::None {
            return Ok(());
        }
        let (rules, mesh_of) =
            (&self.units[unit].rules, |at: usize| &self.params[at].layout.local().mesh);
        let ranks = |at: &usize| {
            [mesh_of(*at).shard_group(), mesh_of(*at).all()]
                .map(|group| group.members().ranks.clone())
        };
        for batch in self.fused(params.into_iter(), ranks) {
            let gradients = batch.iter().filter_map(|at| {
                let param = &self.params[*at];
                param.gradient.as_ref().map(|sums| term(param, sums, sync))
            });
            let (mesh, divisor) = match sync {
                Sync::Full => (mesh_of(batch[0]).clone(), rules.divisor),
                _ => (mesh_of(batch[0]).without_replicas(), 1.),
            };
            mesh.start_reduce(
                &self.describe(unit, batch[0]),
                rules.wire,
                divisor,
                gradients.collect::<Result<_>>()?,
            )?;
            self.progress.lock().reductions += usize::from(mesh.all().size() > 1);
            if self.unfused {
                mesh.all().finish_reductions()?;
            }
        }
        Ok(())
    }
}

/// This rank's term of a reduction, and where its share of the sum goes.
fn term(param: &Param, sums: &Gradients, sync: Sync) -> Result<Gradient> {
    let whole =
        sums.whole.take()?.inspect(|whole| ledger::rebook(whole.input(), Purpose::Gradients));
    let mut whole = whole.map(|whole| param.layout.local().joined_from(whole)).transpose()?;
    let transfer_options = param.rules.transfer_options();
    if sync != Sync::Full {
        return Ok(Gradient { whole, shard: sums.partial.clone(), transfer_options });
    }
    // What the shard group has summed so far rides along in this rank's own part of its term.
    if let Some(partial) = sums.partial.take()? {
        let partial = partial.uploaded_to(sums.whole.place())?;
        let (len, member) =
            (param.layout.local().joined_len(), param.layout.local().mesh.shard_group().rank());
        let own = len.min(member * partial.len())..len.min((member + 1) * partial.len());
        let mut joined = whole.map_or_else(|| Buffer::zeros(partial.place(), len), Ok)?;
        kernels::copy(partial.input().slice(0..own.len()), joined.output(true).narrow(own))?;
        whole = Some(joined);
    }
    Ok(Gradient { whole, shard: sums.shard.clone(), transfer_options })
}
