//! The settings of a training run.

use candle_core::Tensor;
use candle_nn::ParamsAdamW;

use super::Trainer;
use super::trainer::Progress;
use crate::data::{DataLoader, Dataset};
use crate::error::{Error, Result};
use crate::memory::Float;
use crate::optim::{AdamW, Ema, LossScaler, ParamGroup, Schedule};
use crate::shard::{GradientScope, Network, Sharded, defer_all_reduce, no_sync};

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
pub struct Booster {
    params: ParamsAdamW,
    groups: Vec<ParamGroup>,
    schedule: Schedule,
    scaler: Option<LossScaler>,
    rules: Rules,
}

/// The settings that belong to none of the trainer's parts.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rules {
    pub max_grad_norm: f64,
    pub most_skipped: u64,
    pub seed: u64,
    pub accumulation: Accumulation,
    pub ema_decay: Option<f64>,
}

/// Where the gradients of a step's micro-batches are added up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Accumulation {
    /// Each is reduced at once, which takes the least memory.
    #[default]
    IntoShards,
    /// Under [`no_sync`], which takes the least traffic.
    NoSync,
    /// Under [`defer_all_reduce`], on a hybrid mesh.
    DeferAllReduce,
}

impl Accumulation {
    /// What all micro-batches but the last run under.
    pub(super) fn scope(self, model: &dyn Network) -> Result<Option<GradientScope>> {
        match self {
            Self::IntoShards => Ok(None),
            Self::NoSync => Ok(Some(no_sync(&[model]))),
            Self::DeferAllReduce => defer_all_reduce(&[model]).map(Some),
        }
    }
}

impl Booster {
    /// [`AdamW`] at a constant rate, without clipping.
    pub fn new(params: ParamsAdamW) -> Self {
        Self {
            params,
            groups: Vec::new(),
            schedule: Schedule::constant(),
            scaler: None,
            rules: Rules {
                max_grad_norm: f64::INFINITY,
                most_skipped: 0,
                seed: 0,
                accumulation: Accumulation::default(),
                ema_decay: None,
            },
        }
    }

    /// Adds a group of weights with their own rate or decay.
    pub fn group(mut self, group: ParamGroup) -> Self {
        self.groups.push(group);
        self
    }

    /// How the rates change. It stands still in a step that is skipped.
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule, ..self }
    }

    /// Clips the whole model's gradient to this norm.
    pub fn max_grad_norm(mut self, norm: f64) -> Self {
        self.rules.max_grad_norm = norm;
        self
    }

    /// Scales the loss. A model with weights that compute in f16 gets the default scaler without this.
    pub fn loss_scaler(self, scaler: LossScaler) -> Self {
        Self { scaler: Some(scaler), ..self }
    }

    /// Skips up to this many steps in a row whose loss or gradient is not finite. One more is an
    /// error, as the first is by default. A loss scaler's overflows do not count.
    pub fn skip_non_finite(mut self, steps: u64) -> Self {
        self.rules.most_skipped = steps;
        self
    }

    /// Trades memory for traffic, where a rank has several micro-batches a step.
    pub fn accumulation(mut self, accumulation: Accumulation) -> Self {
        self.rules.accumulation = accumulation;
        self
    }

    /// Keeps an [`Ema`] of the weights, for [`Trainer::with_average`].
    pub fn ema(mut self, decay: f64) -> Self {
        self.rules.ema_decay = Some(decay);
        self
    }

    /// Each step starts from a [`crate::RandomState`] of this seed and its own number.
    pub fn seed(mut self, seed: u64) -> Self {
        self.rules.seed = seed;
        self
    }

    /// `loss_sum` gives the sum of a micro-batch's [terms](Dataset::terms), as a scalar. The trainer
    /// divides by the terms of the whole batch, so the result does not depend on how that is split.
    pub fn boost<M, D: Dataset>(
        self,
        model: Sharded<M>,
        loader: DataLoader<D>,
        loss_sum: impl Fn(&Sharded<M>, D::MicroBatch) -> candle_core::Result<Tensor> + 'static,
    ) -> Result<Trainer<M, D>> {
        let Self { params, groups, schedule, scaler, rules } = self;
        if rules.max_grad_norm.is_nan() || rules.max_grad_norm <= 0. {
            return Err(Error::Invalid(format!(
                "the largest gradient norm must be positive, not {}",
                rules.max_grad_norm
            )));
        }
        if model.vars().is_empty() {
            return Err(Error::Invalid("the model has no weight to train".into()));
        }
        if !model.ignored_vars().is_empty() {
            return Err(Error::Invalid("the trainer would not step the model's ignored weights, whose gradients differ by rank; freeze them, or train them with Placement::Replicated".into()));
        }
        loader.check_is_for(model.mesh().all())?;
        // Refused now, if it cannot apply.
        drop(rules.accumulation.scope(&model)?);
        let computes_in_f16 = model.params().iter().any(|param| param.compute_dtype == Float::F16);
        Ok(Trainer {
            optimizer: AdamW::with_groups(model.vars(), params, groups)?,
            scaler: scaler.or(computes_in_f16.then(LossScaler::default)),
            ema: rules.ema_decay.map(|decay| Ema::new(&model, decay)).transpose()?,
            loss_sum: Box::new(loss_sum),
            progress: Progress::default(),
            before_failure: None,
            model,
            loader,
            schedule,
            rules,
        })
    }
}
