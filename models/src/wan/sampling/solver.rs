//! Following the flow from one noise level to the next.
//!
//! UniPC (Zhao et al., 2023) works on estimates of the clean latents, m = x − σ·flow, as a function of
//! λ = ln((1 − σ) / σ). It predicts the next x from the last two estimates, and corrects that x once the model
//! has given an estimate there.

use candle_core::{Result, Tensor};

use super::scheduler::{Level, Method};

pub(super) struct Solver {
    method: Method,
    levels: Vec<Level>,
    /// The steps that have been made.
    step: usize,
    latents: Tensor,
    /// UniPC's last step, which it is still to correct.
    last: Option<Step>,
}

/// A step of UniPC from the level `from` to the level `to`.
struct Step {
    from: f64,
    to: f64,
    /// The corrected latents and the estimate at `from`.
    latents: Tensor,
    estimate: Tensor,
    /// After the first step: how far back the level before `from` is, as a negative number r of this step's
    /// lengths in λ, and the change of the estimate over that distance, divided by r.
    slope: Option<(f64, Tensor)>,
}

fn lambda(sigma: f64) -> f64 {
    ((1. - sigma) / sigma).ln()
}

impl Solver {
    pub fn new(method: Method, levels: Vec<Level>, noise: Tensor) -> Self {
        Self { method, levels, step: 0, latents: noise, last: None }
    }

    pub fn latents(&self) -> &Tensor {
        &self.latents
    }

    /// The timestep at which the next flow is wanted; `None` after the last step.
    pub fn timestep(&self) -> Option<f32> {
        self.levels.get(self.step).map(|level| level.timestep)
    }

    pub fn step(&mut self, flow: &Tensor) -> Result<()> {
        let from = self.levels[self.step].sigma;
        self.step += 1;
        let to = self.levels.get(self.step).map_or(0., |level| level.sigma);
        // At the level 0, either method arrives at the estimate.
        if self.method == Method::Euler || to == 0. {
            self.latents = (&self.latents + (flow * (to - from))?)?;
            return Ok(());
        }
        let estimate = (&self.latents - (flow * from)?)?;
        let mut step = Step { from, to, latents: self.latents.clone(), estimate, slope: None };
        if let Some(last) = self.last.take() {
            let r = (lambda(last.from) - lambda(from)) / step.length();
            step.latents = last.correct(&step.estimate)?;
            step.slope = Some((r, ((last.estimate - &step.estimate)? / r)?));
        }
        self.latents = self.last.insert(step).predict()?;
        Ok(())
    }
}

impl Step {
    fn length(&self) -> f64 {
        lambda(self.to) - lambda(self.from)
    }

    /// The latents at `to`, if the estimate were this one all the way.
    fn arrive(&self, estimate: &Tensor) -> Result<Tensor> {
        (&self.latents * (self.to / self.from))?
            - estimate * ((1. - self.to) * (-self.length()).exp_m1())
    }

    fn predict(&self) -> Result<Tensor> {
        match &self.slope {
            Some((_, slope)) => self.arrive(&(&self.estimate + slope * 0.5)?),
            None => self.arrive(&self.estimate),
        }
    }

    /// `next` is the estimate at the latents that were predicted.
    fn correct(&self, next: &Tensor) -> Result<Tensor> {
        let change = (next - &self.estimate)?;
        let Some((r, slope)) = &self.slope else {
            return self.arrive(&(&self.estimate + change * 0.5)?);
        };
        let (h, e) = (self.length(), (-self.length()).exp_m1());
        let q = -e / h - 1.;
        let of_slope = (q + 2. * q / h + 1.) / (e * (1. - r));
        self.arrive(&((&self.estimate + slope * of_slope)? + change * (q / e - of_slope))?)
    }
}
