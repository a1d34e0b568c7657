//! Dynamic loss scaling, which keeps small gradients from vanishing in f16.

use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor};

use super::optimizer::{ShardedOptimizer, step_if_finite};
use crate::error::{Error, Result};
use crate::mesh::Mesh;

/// The smallest scale. Gradients that overflow even at this scale are not finite for some other reason.
const MIN_SCALE: f64 = 1. / 65536.;

/// PyTorch's `GradScaler`. The loss is multiplied by a scale, which halves when the gradients overflow
/// and doubles after a run of steps in which they did not. All ranks decide alike.
#[derive(Clone, Debug, PartialEq)]
pub struct LossScaler {
    pub(super) scale: f64,
    growth_interval: u64,
    /// Steps without an overflow since the scale last changed.
    pub(super) good_steps: u64,
}

impl Default for LossScaler {
    /// Starts at 65,536, and doubles after 2,000 steps.
    fn default() -> Self {
        Self { scale: 65536., growth_interval: 2000, good_steps: 0 }
    }
}

impl LossScaler {
    /// Starts at `scale`, which is best a power of two.
    pub fn starting_at(scale: f64) -> Result<Self> {
        if !(MIN_SCALE..=f32::MAX.into()).contains(&scale) {
            return Err(Error::Invalid(format!(
                "a loss scale must be at least 2^-16 and fit an f32, unlike {scale}"
            )));
        }
        Ok(Self { scale, ..Self::default() })
    }

    /// The scale doubles after this many steps in a row without an overflow.
    pub fn growth_interval(self, steps: u64) -> Self {
        Self { growth_interval: steps, ..self }
    }

    /// What the next loss is multiplied by.
    pub fn factor(&self) -> f64 {
        self.scale
    }

    /// The loss to run backward from, in f32.
    pub fn scale(&self, loss: &Tensor) -> Result<Tensor> {
        Ok((loss.to_dtype(DType::F32)? * self.scale)?)
    }

    /// Steps the optimizer on the gradients of scaled losses, which its own pass unscales and clips to
    /// `max_norm`. Returns their true norm. If that is not finite, no rank has taken the step.
    ///
    /// An overflow at a scale of 2^-16 is an error.
    pub fn step(
        &mut self,
        optimizer: &mut (impl ShardedOptimizer + ?Sized),
        gradients: &GradStore,
        mesh: &Mesh,
        max_norm: f64,
    ) -> Result<f64> {
        let norm = step_if_finite(optimizer, gradients, mesh, max_norm, self.scale)?;
        if norm.is_finite() {
            self.note_good_step();
        } else if self.scale > MIN_SCALE {
            (self.scale, self.good_steps) = (self.scale / 2., 0);
        } else {
            return Err(Error::Invalid(format!(
                "the gradient norm is {norm} even at a loss scale of {:e}, so the weights were left as they were",
                self.scale
            )));
        }
        Ok(norm)
    }

    fn note_good_step(&mut self) {
        self.good_steps += 1;
        if self.good_steps >= self.growth_interval {
            self.good_steps = 0;
            if self.scale * 2. <= f32::MAX.into() {
                self.scale *= 2.;
            }
        }
    }
}
