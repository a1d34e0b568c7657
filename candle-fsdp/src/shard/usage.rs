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

#[derive(Clone, Copy, Default)]
struct WeightState {
    /// On this rank, in this backward.
    got_gradient: bool,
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
            cleared: !param.is_trainable()
                || param.whole.elem_count() == 0
                || config.possibly_unused.matches(&param.name),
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
        self.weights[param].got_gradient = true;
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
        let mut report: Vec<u8> = self
            .weights
            .iter_mut()
            .map(|state| std::mem::take(&mut state.got_gradient).into())
            .collect();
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
        let (got_gradient, reaches) = joint.split_at(params.len());
        let mut cut = Vec::new();
        for ((state, param), &got_gradient) in self.weights.iter_mut().zip(params).zip(got_gradient)
        {
            state.used |= got_gradient != 0;
            state.cleared |= got_gradient != 0;
            if !std::mem::take(&mut state.excused) && !state.cleared {
                cut.push(format!("`{}`", param.name));
            }
        }
        for ((cleared, unit), reach) in
            self.units_cleared.iter_mut().zip(units).zip(reaches.chunks_exact(size_of::<Reach>()))
        {
            let Reach { tracked, reached } = bytemuck::pod_read_unaligned(reach);
            let lost = (0..64).filter(|at| !*cleared && (tracked & !reached) >> at & 1 == 1);
            cut.extend(lost.map(|at| format!("input {at} of unit `{}`", unit.name)));
            *cleared |= tracked != 0;
        }
        if !cut.is_empty() {
            refuse!(
                "no gradient reached {}. {CURE}. If these are meant to go unused, name them in \
                 ShardConfig::possibly_unused or ShardConfig::freeze",
                some_of(&cut)
            );
        }
        Ok(())
    }
}
