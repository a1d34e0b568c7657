//! How much noise a training sample gets.

use std::f64::consts::SQRT_2;
use std::ops::Range;

use candle_core::Result;
use candle_core::cpu::erf::{erfc_f64, erfc_inv};

use crate::limits::invalid;

/// A range with less of the distribution than this is lost in rounding.
const LEAST_SHARE: f64 = 1e-9;

/// A distribution of the noise level σ, from 0 (clean) to 1 (pure noise). The model's timestep is 1000·σ.
///
/// A draw s from the base is shifted to k·s / (1 + (k − 1)·s). A range then cuts the result off, and keeps
/// the shape of what is left, as drawing again until a value falls within it would.
#[derive(Clone, Debug, PartialEq)]
pub struct Timesteps {
    base: Base,
    shift: f64,
    range: Range<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Base {
    Uniform,
    LogitNormal { mean: f64, std: f64 },
}

impl Timesteps {
    /// Every level is as likely as any other.
    pub fn uniform() -> Self {
        Self { base: Base::Uniform, shift: 1., range: 0.0..1. }
    }

    /// The sigmoid of a normal variable.
    pub fn logit_normal(mean: f64, std: f64) -> Result<Self> {
        if !(mean.is_finite() && std.is_finite() && std > 0.) {
            return invalid(format!(
                "logit-normal timesteps need a finite mean and a positive deviation, not {mean} and {std}"
            ));
        }
        Ok(Self { base: Base::LogitNormal { mean, std }, ..Self::uniform() })
    }

    /// Shifts the distribution. A shift above 1 means more noise.
    pub fn shift(self, shift: f64) -> Result<Self> {
        if !(shift.is_finite() && shift > 0.) {
            return invalid(format!("the shift of the timesteps must be positive, not {shift}"));
        }
        Self { shift, ..self }.checked()
    }

    /// Keeps the levels that are in `range` after the shift.
    pub fn within(self, range: Range<f64>) -> Result<Self> {
        if !(0. <= range.start && range.start < range.end && range.end <= 1.) {
            return invalid(format!("{range:?} is not a range of noise levels within 0..1"));
        }
        Self { range, ..self }.checked()
    }

    /// The levels that can be drawn.
    pub fn range(&self) -> Range<f64> {
        self.range.clone()
    }

    /// The level that this share of all draws is below. A uniform `share` from 0 to 1 makes it a draw.
    pub fn quantile(&self, share: f64) -> f64 {
        let Range { start, end } = self.shares();
        let share = start + share * (end - start);
        let drawn = match self.base {
            Base::Uniform => share,
            Base::LogitNormal { mean, std } => {
                1. / (1. + (std * SQRT_2 * erfc_inv(2. * share) - mean).exp())
            }
        };
        shifted(drawn, self.shift).clamp(self.range.start, self.range.end)
    }

    /// How much of the whole distribution is below each end of the range.
    fn shares(&self) -> Range<f64> {
        let below = |level: f64| {
            let drawn = shifted(level, self.shift.recip());
            match self.base {
                Base::Uniform => drawn,
                Base::LogitNormal { mean, std } => {
                    erfc_f64((mean - (drawn / (1. - drawn)).ln()) / (std * SQRT_2)) / 2.
                }
            }
        };
        below(self.range.start)..below(self.range.end)
    }

    fn checked(self) -> Result<Self> {
        let Range { start, end } = self.shares();
        if end - start >= LEAST_SHARE {
            return Ok(self);
        }
        invalid(format!(
            "next to none of the timesteps of this distribution are in {:?}",
            self.range
        ))
    }
}

/// Applies the shift, in a form that leaves 0 and 1 exact.
fn shifted(level: f64, shift: f64) -> f64 {
    shift * level / (shift * level + (1. - level))
}
