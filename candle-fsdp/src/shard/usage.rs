//! Which weights and inputs a gradient reached, on any rank. This is how a cut graph is noticed.

use candle_core::Result;

use super::plan::UnitPlan;
use super::{Param, ShardConfig};
use crate::error::{refuse, some_of};

pub(crate) const CURE: &str = "candle_nn's RmsNorm, LayerNorm, rms_norm, layer_norm, softmax_last_dim and rope \
    functions cut gradients: use those of the same names in candle_fsdp::nn";

/// Which of a unit's first 64 inputs needed a gradient, and which of those led to an output.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct Reach {
    tracked: u64,
    reached: u64,
}

impl Reach {
    /// For each input: `None` if it needs no gradient, or else whether it led to an output.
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
    /// On this rank, in this backward.
    seen: u8,
    possibly_unused: bool,
    /// Every rank skipped its unit since the last backward.
    excused: bool,
    /// On any rank, since its gradient was last handed out.
    used: bool,
    /// It has been seen to get a gradient, or need not.
    cleared: bool,
}

pub(super) struct Usage {
    weights: Vec<WeightState>,
    reaches: Vec<Reach>,
    units_cleared: Vec<bool>,
    units_run: Vec<bool>,
}

impl Usage {
    pub fn new(params: &[Param], units: &[UnitPlan], config: &ShardConfig) -> Self {
        let state = |param: &Param| WeightState {
            possibly_unused: config.possibly_unused.matches(&param.name),
            cleared: !(param.is_trainable() || param.is_watched) || param.whole.elem_count() == 0,
            ..WeightState::default()
        };
        Self {
            weights: params.iter().map(state).collect(),
            reaches: vec![Reach::default(); units.len()],
            units_run: vec![false; units.len()],
            units_cleared: units.iter().map(|unit| unit.may_ignore_inputs).collect(),
        }
    }

    pub fn note_gradient(&mut self, param: usize) {
        self.weights[param].seen |= GOT_GRADIENT;
    }

    pub fn note_rows_left_out(&mut self, param: usize) {
        self.weights[param].seen |= ROWS_LEFT_OUT;
    }

    pub fn note_call(&mut self, unit: usize, reach: Reach) {
        self.units_run[unit] = true;
        self.reaches[unit].tracked |= reach.tracked;
        self.reaches[unit].reached |= reach.reached;
    }

    pub fn has_run_backward(&self, unit: usize) -> bool {
        self.units_run[unit]
    }

    pub fn excuse(&mut self, unit: &UnitPlan) {
        unit.subtree.iter().for_each(|param| self.weights[*param].excused = true);
    }

    pub fn take_used(&mut self, param: usize) -> bool {
        std::mem::take(&mut self.weights[param].used)
    }

    /// What this rank saw in this backward, as bytes that can be OR-ed with those of other ranks.
    pub fn take_report(&mut self) -> Vec<u8> {
        let mut report: Vec<u8> =
            self.weights.iter_mut().map(|state| std::mem::take(&mut state.seen)).collect();
        report.extend(bytemuck::cast_slice(&self.reaches));
        self.reaches.fill(Reach::default());
        report
    }

    /// Takes in every rank's report, and fails if a gradient was cut. Each weight and unit is judged
    /// once, by the first backward that could have reached it.
    pub fn settle(&mut self, reports: &[u8], params: &[Param], units: &[UnitPlan]) -> Result<()> {
        let mut joint = vec![0; params.len() + units.len() * size_of::<Reach>()];
        for report in reports.chunks_exact(joint.len()) {
            joint.iter_mut().zip(report).for_each(|(joint, byte)| *joint |= byte);
        }
        let (seen, reaches) = joint.split_at(params.len());
        let reaches: Vec<Reach> = bytemuck::pod_collect_to_vec(reaches);
        let (needed, mut cut) = (self.frozen_norms_needed(params, units, &reaches), Vec::new());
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
    fn frozen_norms_needed(
        &self,
        params: &[Param],
        units: &[UnitPlan],
        reaches: &[Reach],
    ) -> Vec<bool> {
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
