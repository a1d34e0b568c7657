//! AdamW in one pass over each shard.

use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor, Var};
use candle_fsdp_kernels::{self as kernels, AdamWStep};
use candle_nn::{Optimizer, ParamsAdamW};

use super::clip::{clip_factor, grad_norm};
use super::group::{ParamGroup, assign};
use crate::error::{Result, refuse};
use crate::memory::{has_kernels, read, update};
use crate::mesh::Mesh;
use crate::shard::CURE;

/// PyTorch's AdamW, fused, on f32 variables such as a model's shards.
///
/// Each variable counts its own steps: one without a gradient is left alone, decay included. A step in
/// which none has one is an error.
#[derive(Debug)]
pub struct AdamW {
    pub(super) vars: Vec<Var>,
    pub(super) states: Vec<State>,
    pub(super) params: ParamsAdamW,
    pub(super) groups: Vec<ParamGroup>,
    pub(super) rate_factor: f64,
}

#[derive(Debug)]
pub(super) struct State {
    group: Option<usize>,
    pub steps: u64,
    pub first: Tensor,
    pub second: Tensor,
}

impl State {
    fn apply(&mut self, step: AdamWStep, var: &Var, gradient: &Tensor) -> candle_core::Result<()> {
        if has_kernels(var.device()) {
            let gradient = gradient.contiguous()?;
            return update(var, |weights| {
                update(&self.first, |first| {
                    update(&self.second, |second| {
                        kernels::adamw(step, read(&gradient)?.input(), weights, first, second)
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
    /// An optimizer whose `groups` of weights have their own rate or decay. A weight is in the first
    /// group that matches it, and a group that gets no weight is an error.
    pub fn with_groups(
        vars: Vec<Var>,
        params: ParamsAdamW,
        groups: Vec<ParamGroup>,
    ) -> Result<Self> {
        if let Some(var) = vars.iter().find(|var| var.dtype() != DType::F32) {
            refuse!("this AdamW steps f32 variables, not {}", var.dtype().as_str());
        }
        let state = |var: &Var| {
            Ok(State { group: None, steps: 0, first: var.zeros_like()?, second: var.zeros_like()? })
        };
        let states = vars.iter().map(state).collect::<Result<_>>()?;
        let mut optimizer =
            Self { vars, states, params: params.clone(), groups: Vec::new(), rate_factor: 1. };
        optimizer.configure(params, groups).map(|()| optimizer)
    }

    pub(super) fn configure(&mut self, params: ParamsAdamW, groups: Vec<ParamGroup>) -> Result<()> {
        check(&params)?;
        groups.iter().try_for_each(|group| check(&group.over(&params)))?;
        for (state, group) in self.states.iter_mut().zip(assign(&self.vars, &groups)?) {
            state.group = group;
        }
        (self.params, self.groups) = (params, groups);
        Ok(())
    }

    /// From now on every group's learning rate is multiplied by this: a [`super::Schedule`]'s factor.
    pub fn set_rate_factor(&mut self, factor: f64) {
        self.rate_factor = factor;
    }

    /// [`super::clip_grad_norm`] and a step, without a pass over the gradients to scale them.
    /// Returns the norm before clipping.
    pub fn step_clipped(
        &mut self,
        gradients: &GradStore,
        mesh: &Mesh,
        max_norm: f64,
    ) -> Result<f64> {
        let _span = mesh.all().span(|| "optimizer".into());
        let norm = grad_norm(gradients, &self.vars, mesh)?;
        self.step_scaled(gradients, clip_factor(norm, max_norm)?)?;
        Ok(norm)
    }

    /// The same for gradients that are `loss_scale` times too large. A norm that is not finite is
    /// returned, not an error, and nothing is stepped.
    pub(crate) fn step_if_finite(
        &mut self,
        gradients: &GradStore,
        mesh: &Mesh,
        max_norm: f64,
        loss_scale: f64,
    ) -> Result<f64> {
        let _span = mesh.all().span(|| "optimizer".into());
        let norm = grad_norm(gradients, &self.vars, mesh)? / loss_scale;
        if norm.is_finite() {
            self.step_scaled(gradients, clip_factor(norm, max_norm)? / loss_scale)?;
        }
        Ok(norm)
    }

    fn step_scaled(
        &mut self,
        gradients: &GradStore,
        gradient_scale: f64,
    ) -> candle_core::Result<()> {
        if !self.vars.is_empty() && self.vars.iter().all(|var| gradients.get(var).is_none()) {
            refuse!(
                "none of the optimizer's variables has a gradient, so its step would train nothing. {CURE}"
            );
        }
        for (var, state) in self.vars.iter().zip(&mut self.states) {
            let Some(gradient) = gradients.get(var) else { continue };
            if gradient.shape() != var.shape() {
                refuse!(
                    "a variable of shape {:?} has a gradient of shape {:?}",
                    var.shape(),
                    gradient.shape()
                );
            }
            let ParamsAdamW { lr, beta1, beta2, eps, weight_decay } = state
                .group
                .map_or(self.params.clone(), |group| self.groups[group].over(&self.params));
            state.steps += 1;
            let step = AdamWStep {
                number: state.steps,
                lr: lr * self.rate_factor,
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

fn check(params: &ParamsAdamW) -> Result<()> {
    let ParamsAdamW { lr, beta1, beta2, eps, weight_decay } = *params;
    let in_range = [lr, weight_decay].iter().all(|value| (0. ..f64::INFINITY).contains(value))
        && [beta1, beta2].iter().all(|beta| (0. ..1.).contains(beta));
    // With an eps of zero, an element that has had no gradient, as padding has not, becomes NaN.
    if !in_range || !(eps as f32).is_normal() || eps < 0. {
        refuse!(
            "AdamW needs a rate and a decay of at least 0, betas in [0, 1) and a positive eps, not {params:?}"
        );
    }
    Ok(())
}

/// The learning rate is that of the weights whose group sets none, before the rate factor.
impl Optimizer for AdamW {
    type Config = ParamsAdamW;

    fn new(vars: Vec<Var>, params: ParamsAdamW) -> candle_core::Result<Self> {
        Ok(Self::with_groups(vars, params, Vec::new())?)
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
