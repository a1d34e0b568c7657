//! Which weights and inputs a gradient reached, on any rank. This is how a cut graph is noticed.

use std::sync::Arc;

use candle_core::Result;

use super::fingerprint::{Comparison, first_difference};
use super::kept_attention;
use super::plan::ModelPlan;
use super::store::ParamStore;
use super::unused_rows::{UnusedShare, has_unused_rows};
use crate::error::{refuse, some_of};
use crate::pattern::Patterns;
use crate::shard::param::Param;

pub(crate) const CURE: &str = "candle_nn's RmsNorm, LayerNorm, rms_norm, layer_norm, softmax_last_dim and rope \
    functions cut gradients: use those of the same names in candle_fsdp::nn";

/// Which of a unit's first 64 inputs needed a gradient, and which of those led to an output.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Reach {
    tracked: u64,
    reached: u64,
}

impl Reach {
    /// Each of `inputs` is `None` if it needs no gradient, or else whether it led to an output.
    pub fn of(inputs: impl Iterator<Item = Option<bool>>) -> Self {
        let mut reach = Self::default();
        for (at, input) in inputs.enumerate().filter(|(at, _)| *at < 64) {
            reach.tracked |= u64::from(input.is_some()) << at;
            reach.reached |= u64::from(input == Some(true)) << at;
        }
        reach
    }

    pub fn cut_off(self) -> Self {
        Self { reached: 0, ..self }
    }
}

/// What a rank has seen of a weight, as bits.
const GOT_GRADIENT: u8 = 1;
const ROWS_LEFT_OUT: u8 = 2;

#[derive(Clone, Copy, Default)]
struct WeightState {
    /// What this rank has seen in this backward.
    seen: u8,
    possibly_unused: bool,
    /// Whether every rank has skipped the weight's unit since the last backward.
    excused: bool,
    /// Whether any rank has had a gradient for the weight since one was last handed out.
    used: bool,
    /// Whether the weight has been seen to get a gradient, or need not get one.
    cleared: bool,
}

pub(crate) struct GradAudit {
    plan: Arc<ModelPlan>,
    store: Arc<ParamStore>,
    weights: Vec<WeightState>,
    /// For each unit, what its inputs reached in this backward on this rank.
    reaches: Vec<Reach>,
    /// For each unit, whether its inputs have been judged, or need not be.
    units_cleared: Vec<bool>,
    units_run: Vec<bool>,
    /// The digests of this backward's recomputations, each with its unit and what a difference would mean.
    comparisons: Vec<((usize, &'static str), Comparison)>,
}

impl GradAudit {
    pub fn new(plan: Arc<ModelPlan>, store: Arc<ParamStore>, possibly_unused: &Patterns) -> Self {
        let state = |param: &Param| WeightState {
            possibly_unused: possibly_unused.matches(&param.name),
            cleared: !(param.is_trainable() || param.is_watched)
                || param.unsharded.elem_count() == 0,
            ..WeightState::default()
        };
        Self {
            weights: store.params.iter().map(state).collect(),
            reaches: vec![Reach::default(); plan.units.len()],
            units_run: vec![false; plan.units.len()],
            units_cleared: plan.units.iter().map(|unit| unit.may_ignore_inputs).collect(),
            comparisons: Vec::new(),
            plan,
            store,
        }
    }

    /// Notes that a unit's backward begins, and which of the `watched` frozen weights its graph has.
    pub fn note_call(&mut self, unit: usize, reach: Reach, watched: &[usize]) {
        watched.iter().for_each(|at| self.weights[*at].seen |= GOT_GRADIENT);
        self.units_run[unit] = true;
        self.reaches[unit].tracked |= reach.tracked;
        self.reaches[unit].reached |= reach.reached;
    }

    /// Notes which of a unit's weights have a gradient, and which lack it in one of the `unused` shares of their
    /// rows. This must come before the reduction takes the gradients away.
    pub fn note_gradients(&mut self, unit: usize, unused: &[UnusedShare]) -> Result<()> {
        let (plan, params) = (&self.plan.units[unit], &self.store.params);
        for &at in plan.subtree.iter().filter(|_| !unused.is_empty()) {
            if has_unused_rows(&params[at], unused)? {
                self.weights[at].seen |= ROWS_LEFT_OUT;
            }
        }
        for &at in &plan.params {
            if params[at].gradient.as_ref().is_some_and(|sums| sums.unsharded.bytes() > 0) {
                self.weights[at].seen |= GOT_GRADIENT;
            }
        }
        Ok(())
    }

    /// Keeps digests from a unit's two runs for [`Self::check_recomputations`], which says `fault` if they differ.
    pub fn compare_later(&mut self, unit: usize, fault: &'static str, digests: Vec<Comparison>) {
        self.comparisons.extend(digests.into_iter().map(|pair| ((unit, fault), pair)));
    }

    /// Reads all the digests at once, so that the host waits for a GPU only once.
    pub fn check_recomputations(&mut self) -> Result<()> {
        let difference = first_difference(std::mem::take(&mut self.comparisons))?;
        difference.map_or(Ok(()), |(unit, fault)| self.refuse_recomputation(unit, fault))
    }

    pub fn refuse_recomputation<T>(&self, unit: usize, fault: &str) -> Result<T> {
        let (name, cure) = (&self.plan.units[unit].name, kept_attention::CURE);
        refuse!("in checkpointed unit `{name}`, {fault}, {cure}");
    }

    pub fn has_run_backward(&self, unit: usize) -> bool {
        self.units_run[unit]
    }

    /// Notes that every rank has skipped a unit, so that its weights need no gradient in this backward.
    pub fn excuse(&mut self, unit: usize) {
        self.plan.units[unit].subtree.iter().for_each(|param| self.weights[*param].excused = true);
    }

    /// Whether any rank has had a gradient for the weight since this was last asked.
    pub fn take_used(&mut self, param: usize) -> bool {
        std::mem::take(&mut self.weights[param].used)
    }

    /// What this rank saw in this backward, as bytes that can be OR-ed with the reports of other ranks.
    pub fn take_report(&mut self) -> Vec<u8> {
        let mut report: Vec<u8> =
            self.weights.iter_mut().map(|state| std::mem::take(&mut state.seen)).collect();
        report.extend(bytemuck::cast_slice(&self.reaches));
        self.reaches.fill(Reach::default());
        report
    }

    /// Takes in every rank's report, and fails if a gradient was cut. Each weight and unit is judged
    /// once, by the first backward that could have reached it.
    pub fn settle(&mut self, reports: &[u8]) -> Result<()> {
        let (params, units) = (&self.store.params, &self.plan.units);
        let mut joint = vec![0; params.len() + units.len() * size_of::<Reach>()];
        for report in reports.chunks_exact(joint.len()) {
            joint.iter_mut().zip(report).for_each(|(joint, byte)| *joint |= byte);
        }
        let (seen, reaches) = joint.split_at(params.len());
        let reaches: Vec<Reach> = bytemuck::pod_collect_to_vec(reaches);
        let (needed, mut cut) = (self.frozen_norms_needed(&reaches), Vec::new());
        for (at, (state, param)) in self.weights.iter_mut().zip(params).enumerate() {
            state.used |= seen[at] & GOT_GRADIENT != 0;
            state.cleared |= state.used;
            let is_excused = std::mem::take(&mut state.excused) || state.possibly_unused;
            if !is_excused && !state.cleared && (param.is_trainable() || needed[at]) {
                cut.push(format!("`{}`", param.name));
            } else if !state.possibly_unused && seen[at] & ROWS_LEFT_OUT != 0 {
                cut.push(format!("a block of the rows of `{}`", param.name));
            }
        }
        for ((cleared, unit), Reach { tracked, reached }) in
            self.units_cleared.iter_mut().zip(units).zip(reaches)
        {
            let lost = (0..64).filter(|at| !*cleared && (tracked & !reached) >> at & 1 == 1);
            cut.extend(lost.map(|at| format!("input {at} of unit `{}`", unit.name)));
            *cleared |= tracked != 0;
        }
        if !cut.is_empty() {
            refuse!(
                "no gradient reached {}. {CURE}. If these are meant to go unused, name them in \
                 ShardConfig::possibly_unused",
                some_of(&cut)
            );
        }
        Ok(())
    }

    /// For each weight, whether a gradient must pass it on the way to something that trains: its unit has
    /// an input that needs one, or has run and has a later weight that trains.
    fn frozen_norms_needed(&self, reaches: &[Reach]) -> Vec<bool> {
        let (params, units) = (&self.store.params, &self.plan.units);
        let mut needed = vec![false; params.len()];
        for (at, unit) in units.iter().enumerate().filter(|(at, _)| self.units_run[*at]) {
            let trains = |at: &&usize| {
                params[**at].is_adapted || params[**at].is_trainable() && !params[**at].is_new
            };
            let last = unit.subtree.iter().filter(trains).max();
            for weight in &unit.params {
                needed[*weight] |= reaches[at].tracked != 0 || Some(weight) < last;
            }
        }
        needed
    }
}
