//! The settings of a training run.

use std::collections::HashSet;

use candle_nn::ParamsAdamW;

use super::Loss;
use super::step::{Accumulation, StepOptions};
use super::trainer::{Progress, Trainer};
use crate::data::{DataLoader, Dataset};
use crate::error::{Error, Result, refuse, some_of};
use crate::memory::Float;
use crate::optim::{Ema, LossScaler, OptimizerConfig, ParamGroup, Schedule, ShardedOptimizer};
use crate::shard::Sharded;

/// Joins a model, its data and its loss into a [`Trainer`], in the manner of ColossalAI's `Booster`.
///
/// ```
/// use candle_core::{Device, Module, Result, Tensor};
/// use candle_fsdp::data::{Dataset, Draw, LastBatch, DataLoader, Sampler};
/// use candle_fsdp::optim::Schedule;
/// use candle_fsdp::train::Booster;
/// use candle_fsdp::{FullyShard, Mesh, ShardConfig, ShardedVarBuilder, Sharder, World};
///
/// struct Line(candle_nn::Linear);
///
/// impl FullyShard for Line {
///     fn fully_shard(&self, _: &mut Sharder) -> Result<()> {
///         Ok(())
///     }
/// }
///
/// struct Points;
///
/// impl Dataset for Points {
///     type MicroBatch = Tensor;
///
///     fn samples(&self) -> usize {
///         10
///     }
///
///     fn load(&self, draws: &[Draw]) -> Result<Tensor> {
///         let xs = draws.iter().map(|draw| draw.sample as f32 / 5. - 1.);
///         Tensor::from_iter(xs, &Device::Cpu)?.unsqueeze(1)
///     }
/// }
///
/// World::threads(2, |world| {
///     let model = ShardedVarBuilder::from_seed(0, &Mesh::sharded(world)?, ShardConfig::new())
///         .build(|vb| candle_nn::linear(1, 1, vb).map(Line))?;
///     let loader = DataLoader::new(Points, Sampler::new(10, 3, LastBatch::Uneven)?.shuffle(0), world)?;
///     let mut trainer = Booster::new(candle_nn::ParamsAdamW { lr: 0.3, ..Default::default() })
///         .schedule(Schedule::cosine(60).warm_up(5))
///         .boost(model, loader, |model, x| {
///             (model.run(|line| line.0.forward(&x))? - (x * 2.)?)?.sqr()?.sum_all()
///         })?;
///     let steps = (0..60).map(|_| trainer.step()).collect::<candle_fsdp::Result<Vec<_>>>()?;
///     assert!(steps[59].loss < 0.05);
///     candle_fsdp::Result::Ok(())
/// })?;
/// # candle_fsdp::Result::Ok(())
/// ```
#[derive(Clone, Debug)]
pub struct Booster<C = ParamsAdamW> {
    optimizer: C,
    groups: Vec<ParamGroup>,
    schedule: Schedule,
    scaler: Option<LossScaler>,
    options: StepOptions,
}

impl<C: OptimizerConfig> Booster<C> {
    /// Trains at a constant rate, without clipping. `ParamsAdamW` chooses [`crate::optim::AdamW`], and an
    /// [`OptimizerConfig`] of your own chooses your optimizer.
    pub fn new(optimizer: C) -> Self {
        Self {
            optimizer,
            groups: Vec::new(),
            schedule: Schedule::constant(),
            scaler: None,
            options: StepOptions::default(),
        }
    }

    /// Adds a group of weights with their own rate or decay.
    pub fn group(mut self, group: ParamGroup) -> Self {
        self.groups.push(group);
        self
    }

    /// Sets how the learning rates change. The schedule stands still in a step that is skipped.
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule, ..self }
    }

    /// Clips the whole model's gradient to this norm.
    pub fn max_grad_norm(mut self, norm: f64) -> Self {
        self.options.max_grad_norm = norm;
        self
    }

    /// Scales the loss. A model with weights that compute in f16 gets the default scaler without this.
    pub fn loss_scaler(self, scaler: LossScaler) -> Self {
        Self { scaler: Some(scaler), ..self }
    }

    /// Skips up to this many steps in a row whose loss or gradient is not finite. One more is an
    /// error, as the first is by default. A loss scaler's overflows do not count.
    pub fn skip_non_finite(mut self, steps: u64) -> Self {
        self.options.max_skipped = steps;
        self
    }

    /// Trades memory for traffic, where a rank has several micro-batches a step.
    pub fn accumulation(mut self, accumulation: Accumulation) -> Self {
        self.options.accumulation = accumulation;
        self
    }

    /// Keeps an [`Ema`] of the weights, for [`Trainer::with_average`].
    pub fn ema(mut self, decay: f64) -> Self {
        self.options.ema_decay = Some(decay);
        self
    }

    /// Each step starts from a [`crate::RandomState`] of this seed and its own number.
    pub fn seed(mut self, seed: u64) -> Self {
        self.options.seed = seed;
        self
    }

    /// `loss_sum` gives the sum of a micro-batch's [terms](Dataset::terms), as a scalar. The trainer
    /// divides by the terms of the whole batch, so the result does not depend on how that is split. It may
    /// return a [`Loss`] with metrics in place of the tensor.
    pub fn boost<M, D: Dataset, L: Into<Loss>>(
        self,
        model: Sharded<M>,
        loader: DataLoader<D>,
        loss_sum: impl Fn(&Sharded<M>, D::MicroBatch) -> candle_core::Result<L> + 'static,
    ) -> Result<Trainer<M, D, C::Optimizer>> {
        let Self { optimizer, groups, schedule, scaler, options } = self;
        if options.max_grad_norm.is_nan() || options.max_grad_norm <= 0. {
            return Err(Error::Invalid(format!(
                "the largest gradient norm must be positive, not {}",
                options.max_grad_norm
            )));
        }
        if model.vars().is_empty() {
            return Err(Error::Invalid("the model has no weight to train".into()));
        }
        if !model.ignored_vars().is_empty() {
            return Err(Error::Invalid("the trainer would not step the model's ignored weights, whose gradients differ by rank; freeze them, or train them with Placement::Replicated".into()));
        }
        loader.check_is_for(&model.mesh().data_group())?;
        // An accumulation that cannot apply is refused now, not in the first step.
        drop(options.accumulation.scope(&model)?);
        let computes_in_f16 = model.params().iter().any(|param| param.compute_dtype == Float::F16);
        Ok(Trainer {
            optimizer: build_optimizer(&optimizer, groups, &model)?,
            scaler: scaler.or(computes_in_f16.then(LossScaler::default)),
            ema: options.ema_decay.map(|decay| Ema::new(&model, decay)).transpose()?,
            loss_sum: Box::new(move |model, data| loss_sum(model, data).map(L::into)),
            metrics: Default::default(),
            progress: Progress::default(),
            before_failure: None,
            model,
            loader,
            schedule,
            options,
        })
    }
}

/// Refuses an optimizer that does not list each trainable weight exactly once, since clipping goes by its list.
fn build_optimizer<M, C: OptimizerConfig>(
    config: &C,
    groups: Vec<ParamGroup>,
    model: &Sharded<M>,
) -> Result<C::Optimizer> {
    let (mut optimizer, name) =
        (config.build(model.vars())?, std::any::type_name::<C::Optimizer>());
    let listed: HashSet<_> = optimizer.vars().iter().map(|var| var.id()).collect();
    let trainable = || model.params().iter().filter(|param| param.is_trainable());
    let left_out = trainable().filter(|param| !listed.contains(&param.shard.id()));
    let left_out: Vec<String> = left_out.map(|param| format!("`{}`", param.name)).collect();
    if !left_out.is_empty() {
        refuse!(
            "`{name}` leaves {} out of its variables; freeze the weights that are not to train",
            some_of(&left_out)
        );
    }
    if optimizer.vars().len() != trainable().count() {
        refuse!(
            "`{name}` lists {} variables, but the model has {} trainable weight(s)",
            optimizer.vars().len(),
            trainable().count()
        );
    }
    optimizer.set_groups(groups)?;
    Ok(optimizer)
}
