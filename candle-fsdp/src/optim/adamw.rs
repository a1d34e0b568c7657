//! AdamW in one pass over each shard.

use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor, Var};
use candle_fsdp_kernels::{self as kernels, AdamWStep};
use candle_nn::{Optimizer, ParamsAdamW};

use super::clip::{clip_factor, grad_norm};
use crate::error::refuse;
use crate::memory::{has_kernels, read, update};
use crate::{Mesh, Result};

/// PyTorch's AdamW, fused, on f32 variables such as a model's shards.
///
/// Each variable counts its own steps: one without a gradient is left alone, decay included.
#[derive(Debug)]
pub struct AdamW {
    vars: Vec<Var>,
    states: Vec<State>,
    params: ParamsAdamW,
}

#[derive(Debug)]
struct State {
    steps: u64,
    first: Tensor,
    second: Tensor,
}

impl State {
    fn apply(&mut self, step: AdamWStep, var: &Var, gradient: &Tensor) -> candle_core::Result<()> {
        if has_kernels(var.device()) {
            let gradient = gradient.contiguous()?;
            let gradient = read(&gradient)?;
            return update(var, |weights| {
                update(&self.first, |first| {
                    update(&self.second, |second| {
                        kernels::adamw(step, gradient.input(), weights, first, second)
                    })
                })
            });
        }
        let [keep, rate, unbias, new1, beta2, new2, eps, scale] = step.coefficients();
        let gradient = (gradient.detach().to_dtype(DType::F32)? * scale)?;
        self.first = (&self.first + ((&gradient - &self.first)? * new1)?)?;
        self.second = ((&self.second * beta2)? + (gradient.sqr()? * new2)?)?;
        var.set(
            &((var.detach() * keep)?
                - ((&self.first * rate)? / self.second.sqrt()?.affine(unbias, eps)?)?)?,
        )
    }
}

impl AdamW {
    /// [`super::clip_grad_norm`] and a step, without a pass over the gradients to scale them.
    /// Returns the norm before clipping.
    pub fn step_clipped(
        &mut self,
        gradients: &GradStore,
        mesh: &Mesh,
        max_norm: f64,
    ) -> Result<f64> {
        let norm = grad_norm(gradients, &self.vars, mesh)?;
        self.step_scaled(gradients, clip_factor(norm, max_norm)?)?;
        Ok(norm)
    }

    fn step_scaled(
        &mut self,
        gradients: &GradStore,
        gradient_scale: f64,
    ) -> candle_core::Result<()> {
        let ParamsAdamW { lr, beta1, beta2, eps, weight_decay } = self.params;
        for (var, state) in self.vars.iter().zip(&mut self.states) {
            let Some(gradient) = gradients.get(var) else { continue };
            if gradient.shape() != var.shape() {
                refuse!(
                    "a variable of shape {:?} has a gradient of shape {:?}",
                    var.shape(),
                    gradient.shape()
                );
            }
            state.steps += 1;
            let step = AdamWStep {
                number: state.steps,
                lr,
                beta1,
                beta2,
                eps,
                weight_decay,
                gradient_scale,
            };
            state.apply(step, var, gradient)?;
        }
        Ok(())
    }
}

impl Optimizer for AdamW {
    type Config = ParamsAdamW;

    fn new(vars: Vec<Var>, params: ParamsAdamW) -> candle_core::Result<Self> {
        let ParamsAdamW { lr, beta1, beta2, eps, weight_decay } = params;
        let in_range = [lr, weight_decay].iter().all(|value| (0. ..f64::INFINITY).contains(value))
            && [beta1, beta2].iter().all(|beta| (0. ..1.).contains(beta));
        // With an eps of zero, an element that has had no gradient, as padding has not, becomes NaN.
        if !in_range || !(eps as f32).is_normal() || eps < 0. {
            refuse!(
                "AdamW needs a rate and a decay of at least 0, betas in [0, 1) and a positive eps, not {params:?}"
            );
        }
        if let Some(var) = vars.iter().find(|var| var.dtype() != DType::F32) {
            refuse!("this AdamW steps f32 variables, not {}", var.dtype().as_str());
        }
        let state =
            |var: &Var| Ok(State { steps: 0, first: var.zeros_like()?, second: var.zeros_like()? });
        Ok(Self {
            states: vars.iter().map(state).collect::<candle_core::Result<_>>()?,
            vars,
            params,
        })
    }

    fn step(&mut self, gradients: &GradStore) -> candle_core::Result<()> {
        self.step_scaled(gradients, 1.)
    }

    fn learning_rate(&self) -> f64 {
        self.params.lr
    }

    fn set_learning_rate(&mut self, lr: f64) {
        self.params.lr = lr;
    }
}
