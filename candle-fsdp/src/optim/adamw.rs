//! AdamW in one pass over each shard.

use candle_core::backprop::GradStore;
use candle_core::{DType, Shape, Var};
use candle_fsdp_kernels::AdamWStep;
use candle_nn::{Optimizer, ParamsAdamW};
use serde::{Deserialize, Serialize};

use super::clip::{clip_factor, grad_norm};
use super::group::ParamGroup;
use super::moments::{Moments, placement_for_8_bits};
use super::optimizer::{OptimizerConfig, ShardedOptimizer, check_has_gradients};
use crate::checkpoint::{Loader, Saver, State};
use crate::error::{Result, refuse};
use crate::mesh::Mesh;
use crate::shard::Placement;

/// PyTorch's AdamW, fused, on f32 variables such as a model's shards.
///
/// Each variable counts its own steps: one without a gradient is left alone, decay included. A step in
/// which none has one is an error.
#[derive(Debug)]
pub struct AdamW {
    vars: Vec<Var>,
    states: Vec<VarState>,
    params: ParamsAdamW,
    groups: Vec<ParamGroup>,
    rate_factor: f64,
}

/// The state of one variable.
#[derive(Debug)]
struct VarState {
    /// The index of the variable's [`ParamGroup`].
    group: Option<usize>,
    steps: u64,
    moments: Moments,
}

/// The settings of an [`AdamW`] whose moments take two bytes for each element, not eight.
///
/// Each block of 256 elements of a weight has its own scales, so the result does not depend on the mesh. For
/// that, the model must be built with [`placement`](Self::placement). Weights of under 4,096 elements, and those
/// that are cut along a dimension, keep f32 moments.
#[derive(Clone, Debug, Default)]
pub struct ParamsAdamW8bit(pub ParamsAdamW);

impl ParamsAdamW8bit {
    /// For [`crate::ShardConfig::placement`]: cuts each weight between the blocks of its moments.
    pub fn placement(_name: &str, shape: &Shape) -> Placement {
        placement_for_8_bits(shape)
    }
}

impl OptimizerConfig for ParamsAdamW8bit {
    type Optimizer = AdamW;

    fn build(&self, vars: Vec<Var>) -> Result<AdamW> {
        AdamW::start(vars, self.0.clone(), Vec::new(), true)
    }
}

impl AdamW {
    /// An optimizer with this learning rate, and candle's other defaults.
    pub fn new_lr(vars: Vec<Var>, lr: f64) -> candle_core::Result<Self> {
        Self::new(vars, ParamsAdamW { lr, ..ParamsAdamW::default() })
    }

    /// An optimizer whose `groups` of weights have their own rate or decay. A weight is in the first
    /// group that matches it, and a group that gets no weight is an error.
    pub fn with_groups(
        vars: Vec<Var>,
        params: ParamsAdamW,
        groups: Vec<ParamGroup>,
    ) -> Result<Self> {
        Self::start(vars, params, groups, false)
    }

    fn start(
        vars: Vec<Var>,
        params: ParamsAdamW,
        groups: Vec<ParamGroup>,
        in_8_bits: bool,
    ) -> Result<Self> {
        if let Some(var) = vars.iter().find(|var| var.dtype() != DType::F32) {
            refuse!("this AdamW steps f32 variables, not {}", var.dtype().as_str());
        }
        let state = |var: &Var| {
            Ok(VarState { group: None, steps: 0, moments: Moments::zeros(var, in_8_bits)? })
        };
        let states = vars.iter().map(state).collect::<Result<_>>()?;
        let mut optimizer =
            Self { vars, states, params: params.clone(), groups: Vec::new(), rate_factor: 1. };
        optimizer.configure(params, groups).map(|()| optimizer)
    }

    fn configure(&mut self, params: ParamsAdamW, groups: Vec<ParamGroup>) -> Result<()> {
        check(&params)?;
        groups.iter().try_for_each(|group| check(&group.over(&params)))?;
        for (state, group) in self.states.iter_mut().zip(ParamGroup::assign(&groups, &self.vars)?) {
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
}

impl OptimizerConfig for ParamsAdamW {
    type Optimizer = AdamW;

    fn build(&self, vars: Vec<Var>) -> Result<AdamW> {
        AdamW::with_groups(vars, self.clone(), Vec::new())
    }
}

impl ShardedOptimizer for AdamW {
    fn vars(&self) -> &[Var] {
        &self.vars
    }

    fn step_scaled(&mut self, gradients: &GradStore, gradient_scale: f64) -> Result<()> {
        check_has_gradients(&self.vars, gradients)?;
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
            state.moments.apply(step, var, gradient)?;
        }
        Ok(())
    }

    fn set_rate_factor(&mut self, factor: f64) {
        self.rate_factor = factor;
    }

    fn base_rate(&self) -> f64 {
        self.params.lr
    }

    fn state_bytes(&self, var: &Var) -> usize {
        let own = self.vars.iter().position(|own| own.id() == var.id());
        own.map_or(0, |at| self.states[at].moments.bytes())
    }

    fn set_groups(&mut self, groups: Vec<ParamGroup>) -> Result<()> {
        self.configure(self.params.clone(), groups)
    }

    fn load_keeping_settings(&mut self, from: &mut Loader) -> Result<()> {
        let settings = self.settings();
        self.load(from)?;
        self.set_settings(settings)
    }
}

fn check(params: &ParamsAdamW) -> Result<()> {
    let ParamsAdamW { lr, beta1, beta2, eps, weight_decay } = *params;
    let in_range = [lr, weight_decay].iter().all(|value| (0. ..f64::INFINITY).contains(value))
        && [beta1, beta2].iter().all(|beta| (0. ..1.).contains(beta));
    // With an eps of zero, an element that never had a gradient, such as padding, becomes NaN.
    if !in_range || !(eps as f32).is_normal() || eps < 0. {
        refuse!(
            "AdamW needs a rate and a decay of at least 0, betas in [0, 1) and a positive eps, not {params:?}"
        );
    }
    Ok(())
}

/// The learning rate here is the base rate: it applies to weights whose group sets none, before the rate factor.
impl Optimizer for AdamW {
    type Config = ParamsAdamW;

    fn new(vars: Vec<Var>, params: ParamsAdamW) -> candle_core::Result<Self> {
        Ok(Self::with_groups(vars, params, Vec::new())?)
    }

    fn step(&mut self, gradients: &GradStore) -> candle_core::Result<()> {
        Ok(self.step_scaled(gradients, 1.)?)
    }

    fn learning_rate(&self) -> f64 {
        self.params.lr
    }

    fn set_learning_rate(&mut self, lr: f64) {
        self.params.lr = lr;
    }
}

/// What a checkpoint holds of an [`AdamW`] besides its moments.
#[derive(Serialize, Deserialize)]
struct Settings {
    #[serde(flatten, with = "Params")]
    params: ParamsAdamW,
    groups: Vec<ParamGroup>,
    rate_factor: f64,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ParamsAdamW")]
struct Params {
    lr: f64,
    beta1: f64,
    beta2: f64,
    eps: f64,
    weight_decay: f64,
}

impl AdamW {
    fn settings(&self) -> Settings {
        Settings {
            params: self.params.clone(),
            groups: self.groups.clone(),
            rate_factor: self.rate_factor,
        }
    }

    fn set_settings(&mut self, settings: Settings) -> Result<()> {
        self.set_rate_factor(settings.rate_factor);
        self.configure(settings.params, settings.groups)
    }
}

/// Each weight's moments and steps are saved under PyTorch's names. As in PyTorch, loading also brings back
/// the rates and groups that were saved.
impl State for AdamW {
    fn save(&self, to: &mut Saver) -> Result<()> {
        for (var, state) in self.vars.iter().zip(&self.states) {
            state.moments.save(var, to)?;
            to.value_for(var, "step", &state.steps)?;
        }
        to.value("settings", &self.settings())
    }

    fn load(&mut self, from: &mut Loader) -> Result<()> {
        for (var, state) in self.vars.iter().zip(&mut self.states) {
            state.moments.load(var, from)?;
            state.steps = from.value_for(var, "step")?;
        }
        self.set_settings(from.value("settings")?)
    }
}
