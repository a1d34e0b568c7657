//! The methods of a unit that holds experts.

use std::sync::{Arc, Weak};

use candle_core::{Result, Tensor};
use candle_fsdp_kernels::memory::ledger;
use candle_nn::VarBuilder;

use super::build::ModelSpec;
use super::experts::Experts;
use super::unit::Unit;
use crate::comm::check_counts;

impl<M: Experts> Unit<M> {
    /// [`Unit::new`] for experts, whose weights a [`crate::ParallelPlan`] may split over ranks.
    pub fn of_experts<'a>(
        vb: VarBuilder<'a>,
        build: impl FnOnce(VarBuilder<'a>) -> Result<M>,
    ) -> Result<Self> {
        let unit = Self::new(vb, build)?;
        // A rank with no data of its own runs the experts through this handle. It is weak, since the module
        // holds the engine.
        let experts: Weak<M> = Arc::downgrade(&unit.module);
        if let Some(place) = unit.place {
            ModelSpec::with_current(|spec| spec.modules.all[place].experts = Some(experts));
        }
        Ok(unit)
    }

    /// [`Experts::forward`] for rows that are sorted by expert, with a count for every expert of the layer.
    /// Where the experts are split over ranks, each row goes to its expert's rank and its result comes back.
    /// None is dropped, and a rank that skips the model still computes for the others.
    pub fn dispatch(&self, rows: &Tensor, counts: &[usize]) -> Result<Tensor> {
        rows.dims2()?;
        check_counts(rows, counts)?;
        let counts: Arc<[usize]> = if ledger::is_kept() { evened(counts) } else { counts.into() };
        let Some(binding) = self.binding.get().filter(|binding| binding.plan().experts.is_some())
        else {
            return self.call_replayable(rows.clone(), move |experts, rows| {
                experts.forward(&rows, &counts)
            });
        };
        let (engine, unit) = (&binding.engine, binding.unit);
        let (body, replay) = engine.expert_bodies(unit, Some(counts));
        let mut outputs = engine.call(unit, vec![rows.clone()], body, Some(replay))?;
        outputs.pop().ok_or(candle_core::Error::UnwrapNone)
    }
}

/// Spreads the rows equally over the experts. A rehearsal's router sees only zeros, and would send every token to the first experts.
fn evened(counts: &[usize]) -> Arc<[usize]> {
    let (rows, experts) = (counts.iter().sum::<usize>(), counts.len());
    (0..experts).map(|at| rows * (at + 1) / experts - rows * at / experts).collect()
}
