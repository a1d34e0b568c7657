//! How the learning rate changes over a run.

use std::f64::consts::PI;

/// A factor for the learning rates at each step, as transformers' `get_*_schedule_with_warmup`.
///
/// ```
/// let mut schedule = candle_fsdp::optim::Schedule::linear(6).warm_up(2);
/// let factors = [(); 7].map(|()| (schedule.factor(), schedule.advance()).0);
/// assert_eq!(factors, [0., 0.5, 1., 0.75, 0.5, 0.25, 0.]);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Schedule {
    decay: Decay,
    warm_up: u64,
    pub(super) taken: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Decay {
    #[default]
    Constant,
    Linear {
        steps: u64,
    },
    Cosine {
        steps: u64,
    },
}

impl Schedule {
    /// A factor that stays at 1.
    pub fn constant() -> Self {
        Self::default()
    }

    /// Falls in a straight line, and is 0 from `steps` on. `steps` includes the warm-up.
    pub fn linear(steps: u64) -> Self {
        Self { decay: Decay::Linear { steps }, ..Self::default() }
    }

    /// Falls along half a cosine wave, and is 0 from `steps` on. `steps` includes the warm-up.
    pub fn cosine(steps: u64) -> Self {
        Self { decay: Decay::Cosine { steps }, ..Self::default() }
    }

    /// First rises from 0 in a straight line, for `steps`.
    pub fn warm_up(self, steps: u64) -> Self {
        Self { warm_up: steps, ..self }
    }

    /// The factor of the next step, for [`super::ShardedOptimizer::set_rate_factor`].
    pub fn factor(&self) -> f64 {
        let Self { decay, warm_up, taken } = *self;
        let progress = |steps: u64| (taken - warm_up) as f64 / (steps - warm_up) as f64;
        match decay {
            _ if taken < warm_up => taken as f64 / warm_up as f64,
            Decay::Constant => 1.,
            Decay::Linear { steps } | Decay::Cosine { steps } if taken >= steps => 0.,
            Decay::Linear { steps } => 1. - progress(steps),
            Decay::Cosine { steps } => 0.5 * (1. + (PI * progress(steps)).cos()),
        }
    }

    /// Moves on by one step. Call it after each step that changed the weights.
    pub fn advance(&mut self) {
        self.taken += 1;
    }
}
